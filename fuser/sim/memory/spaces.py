"""Sends each access to the memory that it addresses, checking and counting it on the way."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..counters import Counters
from ..errors import Misaligned
from ..values import Array
from .access import Access
from .device import GlobalMemory
from .onchip import WINDOW_BITS, WINDOWS, ConstantMemory, LocalMemory, SharedMemory
from .ordering import Ordering
from .region import Region
from .traffic import GlobalTraffic, count_shared

# Which accesses (None for all), the memory they go to, and their offsets in it.
Part = tuple[Array | None, Region | LocalMemory | ConstantMemory, Access]

_GENERIC = {WINDOWS["shared"]: "shared::cluster", WINDOWS["local"]: "local", WINDOWS["const"]: "const"}


@dataclass
class Spaces:
    ordering: Ordering
    counters: Counters
    traffic: GlobalTraffic
    device: GlobalMemory
    constant: ConstantMemory
    shared: SharedMemory
    local: LocalMemory
    changes: int = 0  # counts the instructions that may have altered any of them

    def check_alignment(self, access: Access, alignment: int) -> None:
        if np.bitwise_or.reduce(access.addresses) & alignment - 1:
            index = (access.addresses & alignment - 1).argmax()
            raise Misaligned(
                f"{self.ordering.name(access.lanes[index])} {access.verb} {access.width} bytes at "
                f"{access.addresses[index]:#x}, which is not a multiple of {alignment}"
            )

    def route(self, space: str, access: Access, counted: bool = True) -> Iterator[Part]:
        """`space` is "" for a generic address, and "frame" for the arguments of a call."""
        if not space:
            yield from self._route_generic(access, counted)
            return
        self.check_alignment(access, access.width)
        if space == "global":
            for chosen, buffer, part in self.device.split(access):
                if counted:
                    self.traffic.count(buffer, part)
                yield chosen, buffer, part
        elif space.startswith("shared"):
            part = self.shared.locate(access, in_cluster=space == "shared::cluster")
            if counted:
                count_shared(self.counters, part)
            yield None, self.shared, part
        elif space in ("local", "frame"):
            self.counters.local_bytes += len(access.lanes) * access.width * (counted and space == "local")
            yield None, self.local, self.local.locate(access)
        else:
            yield None, self.constant, self.constant.locate(access)

    def _route_generic(self, access: Access, counted: bool) -> Iterator[Part]:
        windows = access.addresses >> WINDOW_BITS
        if not windows.any():
            yield from self.route("global", access, counted)
            return
        for window in np.unique(windows).tolist():
            members = np.flatnonzero(windows == window)
            part = access.subset(members)
            if window in _GENERIC:
                part = part.at(part.addresses - (window << WINDOW_BITS))
            for chosen, memory, located in self.route(_GENERIC.get(window, "global"), part, counted):
                yield members if chosen is None else members[chosen], memory, located

    def load(self, space: str, access: Access, counted: bool = True) -> Array:
        """A row of bytes for each access."""
        rows = np.empty((len(access.lanes), access.width), np.uint8)
        for chosen, memory, part in self.route(space, access, counted):
            if chosen is None:
                return memory.load(part)
            rows[chosen] = memory.load(part)
        return rows

    def store(self, space: str, access: Access, rows: Array, counted: bool = True) -> None:
        self.changes += 1
        for chosen, memory, part in self.route(space, access, counted):
            memory.store(part, rows if chosen is None else rows[chosen])
