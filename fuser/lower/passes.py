"""Lowering: the emitter, and then a target's list of passes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from fuser.debug.trace import scope
from fuser.ir.index import product
from fuser.lower import phases
from fuser.lower.builder import Builder
from fuser.lower.emit import Emitter
from fuser.lower.indexing import Indexer
from fuser.lower.kernel_ir import Buffer, LoweredKernel
from fuser.lower.verify import verify
from fuser.schedule.grid import finish_in_last_block, grid_reductions
from fuser.schedule.schedule import Schedule
from fuser.schedule.stage import THREADS, Stage

Pass = Callable[[Builder], None]


def lower(
    schedule: Schedule,
    label: str,
    index_dtype: torch.dtype,
    passes: Sequence[Pass],
    warp: int | None,
) -> list[LoweredKernel]:
    """A kernel for each launch. They share the buffers of their global scratch.

    `warp` threads run in lockstep. None says that a whole block does, as one vector.
    """
    if grid_reductions(schedule):
        schedule = schedule.copy()
        for stage in grid_reductions(schedule):
            finish_in_last_block(schedule, stage)
    launches = phases.launches(schedule.flow, as_vectors=warp is None)
    indexer = Indexer(schedule.flow, launches)
    buffers: dict[Stage, list[Buffer]] = {}
    kernels: list[LoweredKernel] = []
    for launch in launches:
        in_lockstep = warp or product(launch.dimensions[name].extent for name in THREADS).constant
        name = f"{label}_finish" if kernels else label
        b = Builder(LoweredKernel(name, launch.dimensions, index_dtype, in_lockstep))
        with scope("emit"):
            b.kernel.body = b.collect(Emitter(b, indexer, launch, buffers).emit)
        for run in (*passes, verify):
            with scope(run.__name__):
                run(b)
        kernels.append(b.kernel)
    return kernels
