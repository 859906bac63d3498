"""One instruction's accesses to memory, and moving their bytes."""

from dataclasses import dataclass, replace

import numpy as np

from ..values import UNSIGNED, Array


@dataclass(slots=True)
class Access:
    lanes: Array  # ascending
    addresses: Array  # int64, one for each of `lanes`
    width: int  # in bytes
    verb: str  # for messages: "reads", "writes" or "updates"
    strong: bool = False  # atomic or relaxed, so that it can't race with its like; or by the TMA unit
    uncached: bool = False  # it goes past L1, so it sees published data without a fence of its own
    read_only: bool = False  # through the cache that writes don't update (ld.global.nc)
    in_flight: bool = False  # an asynchronous write, as it starts

    def at(self, addresses: Array) -> "Access":
        return replace(self, addresses=addresses)

    def subset(self, chosen: Array) -> "Access":
        return replace(self, lanes=self.lanes[chosen], addresses=self.addresses[chosen])


def _word(width: int) -> np.dtype:
    return UNSIGNED.get(width) or np.dtype(f"V{width}")


def gather(memory: Array, offsets: Array, width: int) -> Array:
    """A row of `width` bytes from each aligned offset."""
    words = memory.view(_word(width)).take(offsets >> width.bit_length() - 1)
    return words.view(np.uint8).reshape(*offsets.shape, width)


def scatter(memory: Array, offsets: Array, rows: Array) -> None:
    width = rows.shape[1]
    memory.view(_word(width)).put(offsets >> width.bit_length() - 1, rows.view(_word(width)))


def ascending(values: Array) -> bool:
    return bool((values[1:] > values[:-1]).all())


def run_starts(ordered: Array) -> Array:
    """True at the first element of each run of equal ones."""
    starts = np.ones(len(ordered), bool)
    np.not_equal(ordered[1:], ordered[:-1], out=starts[1:])
    return starts


def distinct(values: Array) -> Array:
    """`np.unique`, several times faster on the nearly sorted addresses that kernels produce."""
    values = values[run_starts(values)]
    if not ascending(values):
        values.sort()
        values = values[run_starts(values)]
    return values
