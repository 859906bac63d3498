"""Calls that Dynamo's guards let through, though the compiled graph would answer them wrongly."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from itertools import combinations
from typing import Any

import torch
from torch._C import _storage_id  # type: ignore[attr-defined]
from torch.autograd import forward_ad

from fuser.errors import FallbackError
from fuser.profile import Fallback, record_fallback


def guarded(
    run: Callable[[list], Any], eager: Callable[..., Any], overlaps: Overlaps | None, fallback: bool
) -> Callable[..., Any]:
    def in_eager(args: Sequence[Any], reason: str) -> Any:
        if not fallback:
            raise FallbackError(f"the graph would run in eager, and fallback is off: {reason}")
        record_fallback(Fallback("the whole graph", reason))
        return eager(*args)

    def call(*args: Any) -> Any:
        if forward_ad._current_level >= 0 and _have_tangents(args):
            return in_eager(args, "its inputs have forward-mode tangents")
        if overlaps and overlaps.are_new(args):
            return in_eager(args, "it updates an input that overlaps another, and didn't when it was traced")
        return run([*args])

    return call


def _have_tangents(args: Sequence[Any]) -> bool:
    return any(isinstance(x, torch.Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in args)


class Overlaps:
    """A graph that updates its inputs is right only for the overlaps among them that tracing saw."""

    def __init__(self, examples: Sequence[Any], written: Collection[int]) -> None:
        self._written = set(written)
        self._positions = [
            k
            for k, x in enumerate(examples)
            if type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout == torch.strided
        ]
        self._traced_storages = dict(zip(self._positions, self._storages(examples)))
        self._traced_pattern = _pattern(list(self._traced_storages.values()))

    def are_new(self, args: Sequence[Any]) -> bool:
        storages = self._storages(args)
        if len(set(storages)) == len(storages) or _pattern(storages) == self._traced_pattern:
            return False
        sharing = defaultdict(list)
        for position, storage in zip(self._positions, storages):
            sharing[storage].append(position)
        spans = {position: _addresses(args[position]) for position in self._positions}
        return any(
            not self._written.isdisjoint((a, b))
            and self._traced_storages[a] != self._traced_storages[b]
            and max(spans[a].start, spans[b].start) < min(spans[a].stop, spans[b].stop)
            for positions in sharing.values()
            for a, b in combinations(positions, 2)
        )

    def _storages(self, args: Sequence[Any]) -> list[int]:
        return [_storage_id(args[position]) for position in self._positions]


def _pattern(storages: list[int]) -> list[int]:
    first: dict[int, int] = {}
    return [first.setdefault(storage, k) for k, storage in enumerate(storages)]


def _addresses(x: torch.Tensor) -> range:
    elements = 1 + sum((n - 1) * step for n, step in zip(x.shape, x.stride())) if x.numel() else 0
    return range(x.data_ptr(), x.data_ptr() + elements * x.itemsize)
