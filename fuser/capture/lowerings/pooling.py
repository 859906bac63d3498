"""Pooling over any number of trailing dimensions. Gradients gather from windows, and need no atomics."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from fuser.capture.registry import Site, aten, lowers, widen
from fuser.ir.graph import IndexMap, Piece, Relayout, Tensor, apply, full, iota, reduce, where
from fuser.ir.index import ZERO, Expr, IntLike, as_expr, ceil_div, maximum, minimum, product
from fuser.ir.layout import Indices, as_indices, flatten, identity
from fuser.ir.mask import Mask, all_of, below, between
from fuser.ir.ops import Number

MAX_UNROLLED = 27  # a larger window is a reduction


@dataclass(frozen=True)
class Windows:
    """Along one dimension, `count` windows of up to `length` elements, `step` apart, slide over `extent`.

    Window w spans `start(w)` to `end(w)`. Element i lies in no others than `overlap` from `first(i)` on.
    """

    extent: Expr
    count: Expr
    length: IntLike
    overlap: IntLike
    start: Callable[[Expr], Expr]
    end: Callable[[Expr], Expr]
    first: Callable[[Expr], Expr]
    step: int = 1
    padding: int = 0

    def element(self, window: Expr, k: Expr) -> tuple[Expr, Mask]:
        index = self.start(window) + k * self.step
        return index, between(0, index, self.extent) & below(index, self.end(window))

    def window(self, element: Expr, k: Expr) -> tuple[Expr, Mask]:
        index = self.first(element) + k
        return index, between(0, index, self.count) & between(self.start(index), element, self.end(index))


def _regular(extent: Expr, count: Expr, length: int, stride: int, padding: int, step: int) -> Windows:
    span = (length - 1) * step + 1
    overlap = -(-span // stride)
    return Windows(
        *(extent, count, length, overlap),
        start=lambda w: w * stride - padding,
        end=lambda w: w * stride - padding + span,
        first=lambda i: (i + padding) // stride - (overlap - 1),
        step=step,
        padding=padding,
    )


def _adaptive(extent: Expr, count: Expr) -> Windows:
    is_even = extent % count == ZERO
    return Windows(
        *(extent, count, ceil_div(extent, count) + (not is_even), ceil_div(count, extent) + (not is_even)),
        start=lambda w: w * extent // count,
        end=lambda w: ceil_div((w + 1) * extent, count),
        first=lambda i: i * count // extent,
    )


def _sliding(
    rank: int, big: Indices, small: Indices, size: Any, stride: Any = (), padding: Any = 0, step: Any = 1
) -> list[Windows]:
    """Each setting has one value, or one for each dimension."""
    settings = ([s] if isinstance(s, int) else list(s) for s in (size, stride or size, padding, step))
    return list(map(_regular, big[-rank:], small[-rank:], *(s * (rank // len(s)) for s in settings)))


class _Taps:
    """For each element of `shape`, a box of `lengths` that `locate` places in another tensor.

    A small box is a list of tensors. A large one is one tensor with more dimensions.
    """

    def __init__(self, shape: Indices, lengths: Sequence[IntLike], locate: Sequence[Callable]) -> None:
        self.rank, self.locate, box = len(shape), locate, as_indices(lengths)
        self.shape, self.box = shape, box
        if (product(box).value or math.inf) <= MAX_UNROLLED:
            self.offsets = [as_indices(k) for k in itertools.product(*(range(n.constant) for n in box))]
        else:
            self.shape = shape + box
            self.offsets = [identity(self.shape)[self.rank :]]
        self.own = identity(self.shape)[: self.rank]

    def read(self, source: Tensor, outside: Number) -> list[Tensor]:
        leading, filler = self.rank - len(self.box), full((), outside, source.dtype)
        taps: list[Tensor] = []
        for offset in self.offsets:
            indices, masks = zip(*(f(i, k) for f, i, k in zip(self.locate, self.own[leading:], offset)))
            pieces = (Piece(IndexMap(self.own[:leading] + indices, all_of(masks))), Piece(IndexMap(())))
            taps.append(Relayout(self.shape, source.dtype, (source, filler), pieces))
        return taps

    def sum(self, taps: list[Tensor]) -> Tensor:
        if len(self.shape) > self.rank:
            return reduce("sum", taps[0], range(self.rank, len(self.shape)))[0]
        return sum(taps[1:], taps[0])

    def argmax(self, taps: list[Tensor]) -> tuple[Tensor, ...]:
        if len(self.shape) > self.rank:
            return reduce("argmax", taps[0], range(self.rank, len(self.shape)))
        best, position = taps[0], full(self.shape, 0, torch.int32)
        for k, tap in enumerate(taps[1:], 1):
            wins = (tap > best) | apply("ne", tap, tap)
            best, position = where(wins, tap, best), where(wins, k, position)
        return best, position


def _elements(shape: Indices, windows: list[Windows]) -> _Taps:
    return _Taps(shape, [w.length for w in windows], [w.element for w in windows])


def _covering(shape: Indices, windows: list[Windows]) -> _Taps:
    return _Taps(shape, [w.overlap for w in windows], [w.window for w in windows])


def _maximum(site: Site, x: Tensor, windows: list[Windows]) -> tuple[Tensor, Tensor]:
    x, taps = widen(x), _elements(site.shape, windows)
    lowest = -math.inf if x.dtype.is_floating_point else torch.iinfo(x.dtype).min
    best, position = taps.argmax(taps.read(x, lowest))
    index, pitch = full((), 0, torch.int64), as_expr(1)
    for w, own in zip(reversed(windows), reversed(identity(site.shape))):
        k, position = (apply(op, position, w.length) for op in ("remainder", "quotient"))
        start = w.start(own)
        # Where nothing beat the padding, eager gives the window's first real element.
        first = iota(site.shape, maximum(start, start % w.step))
        found = where(apply("eq", best, lowest), first, iota(site.shape, start) + k.to(torch.int64) * w.step)
        index, pitch = index + found * pitch, pitch * w.extent
    return best, index


def _maximum_backward(site: Site, grad: Tensor, indices: Tensor, windows: list[Windows]) -> Tensor:
    taps, rank = _covering(site.shape, windows), len(windows)
    own = iota(taps.shape, flatten(taps.own[-rank:], site.shape[-rank:]))
    pairs = zip(taps.read(indices, -1), taps.read(widen(grad), 0))
    return taps.sum([where(apply("eq", index, own), share, 0) for index, share in pairs])


def _divided(x: Tensor, windows: list[Windows], counts_padding: bool, divisor: int | None) -> Tensor:
    sizes = []
    for w, own in zip(windows, identity(x.shape)[-len(windows) :]):
        margin = w.padding * counts_padding
        sizes.append(minimum(w.end(own), w.extent + margin) - maximum(w.start(own), -margin))
    by = full(x.shape, divisor or product(sizes), x.dtype)
    return x / by if x.dtype.is_floating_point else apply("quotient", x, by)


def _average(site: Site, x: Tensor, windows: list[Windows], padded: bool = True, by: Any = None) -> Tensor:
    taps = _elements(site.shape, windows)
    return _divided(taps.sum(taps.read(widen(x), 0)), windows, padded, by)


def _average_backward(
    site: Site, grad: Tensor, windows: list[Windows], padded: bool = True, by: Any = None
) -> Tensor:
    taps = _covering(site.shape, windows)
    return taps.sum(taps.read(_divided(widen(grad), windows, padded, by), 0))


def max_pool(rank: int, site: Site, x: Tensor, *settings: Any) -> Any:
    return _maximum(site, x, _sliding(rank, x.shape, site.shape, *settings[:4]))


def max_pool_backward(rank: int, site: Site, grad: Tensor, x: Tensor, *rest: Any) -> Tensor:
    return _maximum_backward(site, grad, rest[-1], _sliding(rank, x.shape, grad.shape, *rest[:4]))


def avg_pool(rank: int, site: Site, x: Tensor, *settings: Any) -> Tensor:
    return _average(site, x, _sliding(rank, x.shape, site.shape, *settings[:3]), *settings[4:])


def avg_pool_backward(rank: int, site: Site, grad: Tensor, x: Tensor, *settings: Any) -> Tensor:
    return _average_backward(site, grad, _sliding(rank, x.shape, grad.shape, *settings[:3]), *settings[4:])


def _fitted(rank: int, big: Indices, small: Indices) -> list[Windows]:
    return list(map(_adaptive, big[-rank:], small[-rank:]))


def adaptive_max_pool(rank: int, site: Site, x: Tensor, size: Any) -> Any:
    return _maximum(site, x, _fitted(rank, x.shape, site.shape))


def adaptive_max_pool_backward(rank: int, site: Site, grad: Tensor, x: Tensor, indices: Tensor) -> Tensor:
    return _maximum_backward(site, grad, indices, _fitted(rank, x.shape, grad.shape))


def adaptive_avg_pool(rank: int, site: Site, x: Tensor, size: Any) -> Tensor:
    return _average(site, x, _fitted(rank, x.shape, site.shape))


def adaptive_avg_pool_backward(rank: int, site: Site, grad: Tensor, x: Tensor) -> Tensor:
    return _average_backward(site, grad, _fitted(rank, x.shape, grad.shape))


_POOLS: dict[str, Any] = {
    "max_pool{}d_with_indices": (max_pool, max_pool_backward),
    "avg_pool{}d": (avg_pool, avg_pool_backward),
    "adaptive_max_pool{}d": (adaptive_max_pool, adaptive_max_pool_backward),
    "_adaptive_avg_pool{}d": (adaptive_avg_pool, adaptive_avg_pool_backward),
}
for (_name, _passes), _rank in itertools.product(_POOLS.items(), (2, 3)):
    for _suffix, _lowering in zip(("", "_backward"), _passes):
        lowers(getattr(aten, _name.format(_rank) + _suffix))(partial(_lowering, _rank))
