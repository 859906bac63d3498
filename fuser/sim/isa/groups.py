"""Commit groups: how threads wait for their own asynchronous operations.

The data moves when an operation is issued, but the operation *completes* only when a wait covers it. Until
then any conflicting access is a fault, so a wait that is too lax can't pass by luck.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..batch import Batch
from ..memory.access import Access
from ..memory.region import Region
from ..values import Array
from .rules import Action


@dataclass
class _Operation:
    access: Access
    complete: Callable[[Access], None]
    groups: Array  # for each of its lanes


class Groups:
    """One kind of group, for all threads."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._committed = np.zeros(batch.size, np.int64)
        self._operations: list[_Operation] = []

    def add(self, access: Access, complete: Callable[[Access], None]) -> None:
        self._operations.append(_Operation(access, complete, self._committed[access.lanes]))

    def add_write(self, memory: Region, access: Access) -> None:
        self.add(access, memory.land)

    def add_read(self, memory: Region, access: Access) -> None:
        issued = self._batch.ordering.tick()
        self.add(access, lambda part: memory.finish_read(part, issued))

    def commit(self, mask: Array) -> None:
        self._committed[self._batch.lanes(mask)] += 1

    def wait(self, mask: Array, newest: int) -> None:
        """Complete all but the `newest` committed groups of these threads."""
        limits = (self._committed - newest) * self._batch.full(mask).reshape(-1)
        self._operations = [rest for operation in self._operations if (rest := _complete(operation, limits))]

    def waiter(self, mask: Array) -> Callable[[], None]:
        """A function that completes what these threads have issued so far, committed or not."""
        issued, limits = list(self._operations), np.iinfo(np.int64).max * self._batch.full(mask).reshape(-1)

        def wait() -> None:
            for operation in issued:
                _complete(operation, limits)
            self._operations = [operation for operation in self._operations if len(operation.groups)]

        return wait


def _complete(operation: _Operation, limits: Array) -> _Operation | None:
    """Complete the part of an operation whose groups are below their thread's limit. Returns the rest."""
    due = operation.groups < limits[operation.access.lanes]
    if due.any():
        operation.complete(operation.access if due.all() else operation.access.subset(due))
        operation.access, operation.groups = operation.access.subset(~due), operation.groups[~due]
    return operation if len(operation.groups) else None


def _all_groups(batch: Batch) -> dict[str, Groups]:
    return defaultdict(lambda: Groups(batch))


def groups(batch: Batch, kind: str) -> Groups:
    return batch.state(_all_groups)[kind]


def commit_action(*kinds: str) -> Action:
    def run(batch: Batch, mask: Array) -> None:
        for kind in kinds:
            groups(batch, kind).commit(mask)

    return Action(run, [], writes=False, stateful=True)


def wait_action(*kinds: str) -> Action:
    def run(batch: Batch, mask: Array, newest: Array) -> None:
        for kind in kinds:
            groups(batch, kind).wait(mask, newest.item())

    return Action(run, ["#u32"], writes=False, stateful=True)
