"""The arithmetic of each kind of reduction, on its state of one or more scalars."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from fuser.ir.ops import Number
from fuser.lower.builder import Builder
from fuser.lower.kernel_ir import Scalar

State = Sequence[Scalar]


def _extreme(dtype: torch.dtype, largest: bool) -> Number:
    if dtype == torch.bool:
        return largest
    if dtype.is_floating_point:
        return math.inf if largest else -math.inf
    return torch.iinfo(dtype).max if largest else torch.iinfo(dtype).min


def identity(b: Builder, kind: str, dtypes: Sequence[torch.dtype]) -> State:
    values: Sequence[Number] = {"sum": [0], "dot": [0], "prod": [1], "welford": [0, 0, 0]}.get(kind, ())
    if not values:
        position = _extreme(dtypes[-1], True) if kind.startswith("arg") else 0
        values = [_extreme(dtypes[0], kind.endswith("min")), position]
    return [b.literal(value, dtype) for value, dtype in zip(values, dtypes)]


def update(b: Builder, kind: str, state: State, element: State) -> State:
    """The state with one more element."""
    x = element[0]
    if kind == "dot":
        wide = [e if e.dtype == torch.float32 else b.call("cast", e, dtype=torch.float32) for e in element]
        return [b.call("fma", *wide, state[0])]
    if kind == "sum" and len(element) == 2:  # the factors of its term
        return [b.call("multiply_add", *element, state[0])]
    if kind == "welford":
        mean, squares, count = state
        count = b.let("count", b.call("add", count, 1))
        delta = b.let("delta", b.call("sub", x, mean))
        mean = b.let("mean", b.call("fma", delta, b.call("approximate_reciprocal", count), mean))
        return mean, b.call("fma", delta, b.call("sub", x, mean), squares), count
    return combine(b, kind, state, (x, b.literal(1, x.dtype)) if kind == "softmax" else element)


def combine(b: Builder, kind: str, left: State, right: State) -> State:
    """Each part of the result reads only its own part of `left`, so the parts can be assigned in turn."""
    if kind == "welford":
        return _welford(b, left, right)
    if kind == "softmax":
        return _softmax(b, left, right)
    if kind in ("argmin", "argmax"):
        return _first_extreme(b, "lt" if kind == "argmin" else "gt", left, right)
    return [
        b.call(
            {"sum": "add", "dot": "add", "prod": "mul", "min": "minimum", "max": "maximum"}[kind],
            left[0],
            right[0],
        )
    ]


def _welford(b: Builder, left: State, right: State) -> State:
    count = b.let("count", b.call("add", left[2], right[2]))
    share = b.let(
        "share", b.call("mul", right[2], b.call("approximate_reciprocal", b.call("maximum", count, 1)))
    )
    delta = b.let("delta", b.call("sub", right[0], left[0]))
    step = b.let("step", b.call("mul", delta, share))
    within = b.call("add", left[1], right[1])
    squares = b.let("squares", b.call("multiply_add", step, b.call("mul", delta, left[2]), within))
    return b.call("multiply_add", delta, share, left[0]), squares, count


def _softmax(b: Builder, left: State, right: State) -> State:
    """Only the side with the smaller maximum is rescaled, which takes one exponential."""
    gap = b.call("neg", b.call("abs", b.call("sub", left[0], right[0])))
    scale = b.let(
        "scale", b.call("where", b.call("eq", left[0], right[0]), 1, b.call("approximate_exp", gap))
    )
    rises = b.let("rises", b.call("gt", right[0], left[0]))
    small, large = b.call("where", rises, left[1], right[1]), b.call("where", rises, right[1], left[1])
    return b.call("maximum", left[0], right[0]), b.call("fma", small, scale, large)


def _first_extreme(b: Builder, beats: str, left: State, right: State) -> State:
    """NaN beats every number, and of two equals the earlier wins, as in eager."""
    earlier = b.call("lt", right[1], left[1])
    wins = b.call(
        "or", b.call(beats, right[0], left[0]), b.call("and", b.call("eq", right[0], left[0]), earlier)
    )
    if left[0].dtype.is_floating_point:
        over_nan = b.call("or", b.call("eq", left[0], left[0]), earlier)
        wins = b.call("or", wins, b.call("and", b.call("ne", right[0], right[0]), over_nan))
    wins = b.let("wins", wins)
    return [b.call("where", wins, new, old) for old, new in zip(left, right)]
