"""A block's shared memory exists only while it runs, which its neighbors in a cluster must make sure of."""

import numpy as np

from ..errors import Race
from ..values import WARP, Array
from .access import Access
from .ordering import Ordering


class Neighbors:
    def __init__(self, ordering: Ordering, blocks: int) -> None:
        self._ordering, self._size = ordering, ordering.geometry.cluster_size
        warps = len(ordering.clocks)
        self._warps_per_block = warps // blocks
        self._started = np.zeros(warps, bool)  # it knows that all blocks of its cluster have
        self._arrivals = np.zeros(warps, np.int64)  # when it last arrived at the cluster's barrier
        # For each block, and each warp of its cluster: that warp's last access from outside.
        self._visits = np.zeros((blocks, ordering.team), np.int64)

    def arrive(self, warps: Array) -> None:
        self._arrivals[warps] = self._ordering.tick()

    def meet(self, warps: Array) -> None:
        """Even a relaxed barrier tells these warps that all blocks run, and are done with earlier visits."""
        self._started[warps] = True
        blocks = np.unique(warps // self._warps_per_block)
        arrivals = self._arrivals.reshape(-1, self._ordering.team)[blocks // self._size]
        self._visits[blocks] *= self._visits[blocks] > arrivals

    def visit(self, access: Access, blocks: Array) -> None:
        warps = access.lanes // WARP
        foreign = blocks != warps // self._warps_per_block
        if (early := foreign & ~self._started[warps]).any():
            raise Race(
                f"{self._ordering.name(access.lanes[early.argmax()])} {access.verb} the shared memory of a "
                "block that may not have started: no cluster barrier came first"
            )
        if foreign.any():
            stamps = self._ordering.stamps(access.subset(foreign), self._ordering.tick())
            self._visits[blocks[foreign], warps[foreign] % self._ordering.team] = stamps

    def check_exits(self) -> None:
        """Called when all threads have exited, so their clocks say what came before that."""
        if self._size > 1:
            seen = self._ordering.seen.reshape(len(self._visits), self._warps_per_block, -1).max(1)
            late = self._visits[(self._visits > 0) & (self._visits >= seen)]
            if len(late):
                raise Race(
                    f"{self._ordering.recall(int(late[0]))} accesses the shared memory of a block that may "
                    "have exited: no cluster barrier follows"
                )
