"""Thread-block clusters: their barrier, and addresses in one another's shared memory."""

import numpy as np

from ..batch import Batch
from ..memory.onchip import RANK_BITS
from ..values import Array
from .barrier import CountingBarrier
from .rules import Action, Opcode, rule
from .warp import whole_warps

_RANK_FIELD = 0xFF


def _cluster_barrier(batch: Batch) -> CountingBarrier:
    return CountingBarrier(batch, batch.geometry.cluster_size)


@rule("barrier.cluster.arrive")
def _arrive(op: Opcode) -> Action:
    relaxed = op.take("release", "relaxed") == "relaxed"
    op.take("aligned")

    def run(batch: Batch, mask: Array) -> None:
        batch.memory.shared.neighbors.arrive(batch.warps(mask))
        batch.state(_cluster_barrier).arrive(mask, np.zeros((1, 1), int), will_wait=True, relaxed=relaxed)

    return Action(run, [], writes=False, stateful=True, gate=whole_warps)


@rule("barrier.cluster.wait")
def _wait(op: Opcode) -> Action:
    op.take("acquire")
    op.take("aligned")

    def run(batch: Batch, mask: Array) -> None:
        batch.memory.shared.neighbors.meet(batch.warps(mask))

    def gate(batch: Batch, mask: Array) -> Array:
        return batch.state(_cluster_barrier).leave(mask)

    return Action(run, [], writes=False, stateful=True, gate=gate)


@rule("fence.mbarrier_init.release.cluster")
def _fence_initialization(op: Opcode) -> Action:
    def run(batch: Batch, mask: Array) -> None:
        batch.ordering.fence(batch.warps(mask), "cluster", acquires=False)

    return Action(run, [], writes=False, stateful=True)


@rule("mapa", types=["u32", "u64"])
def _map_address(op: Opcode) -> Action:
    op.take("shared::cluster")

    def run(address: Array, rank: Array) -> Array:
        # Only an access is wrong, so a rank beyond the cluster gives an address that is out of bounds.
        field = np.minimum(rank, _RANK_FIELD - 1).astype(address.dtype) + 1
        return address & ~address.dtype.type(_RANK_FIELD << RANK_BITS) | field << RANK_BITS

    return Action(run, [op.type, "u32"])


@rule("getctarank", types=["u32", "u64"])
def _rank_of_address(op: Opcode) -> Action:
    op.take("shared::cluster")

    def run(batch: Batch, mask: Array, address: Array) -> Array:
        field = (address >> RANK_BITS & _RANK_FIELD).astype(np.uint32)
        own = np.arange(batch.shape[0], dtype=np.uint32)[:, None] % batch.geometry.cluster_size
        return np.where(field == 0, own, field - 1)

    return Action(run, [op.type], stateful=True)
