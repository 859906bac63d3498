"""Algebraic rewrites of a fusion, as rules for `Schedule.rewrite`. Each keeps the results, up to rounding."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from fuser.ir import ops
from fuser.ir.fusion import Apply, Constant, Fusion, Index, Part, Reduction, Value, ValueBuilder
from fuser.ir.index import Axis, product

# Sees a value as it was and on its rewritten operands, and gives what replaces it, if anything does.
Rule = Callable[[ValueBuilder, Value, Value], Value | None]


def _is(value: Value, *names: str) -> bool:
    return isinstance(value, Apply) and value.op in names


def _reduction_of(value: Value, kind: str) -> Reduction | None:
    source = value.operands[0] if isinstance(value, Part) else None
    return source if isinstance(source, Reduction) and source.kind == kind else None


def two_pass_variance_rule(fusion: Fusion, along: Axis | None) -> Rule:
    def rule(b: ValueBuilder, _: Value, value: Value) -> Value | None:
        if not (welford := _reduction_of(value, "welford")) or (along and along not in welford.over):
            return None
        assert isinstance(value, Part)
        x, over = welford.operands[0], welford.over
        length = product(a.extent for a in over)
        known = length.value
        whole = Index(torch.int64, (), length) if known is None else Constant(torch.int64, (), known)
        count = b.apply("cast", b.add(whole), dtype=x.dtype)
        mean = b.apply("div", b.reduce("sum", over, x)[0], count)
        deviation = b.apply("sub", x, mean)
        return (mean, b.reduce("sum", over, b.apply("mul", deviation, deviation))[0], count)[value.part]

    return rule


def _subtracted_maximum(value: Value) -> Value | None:
    """The maximum, if the value is sum(exp(x - max(x)))."""
    total = _reduction_of(value, "sum")
    is_exponential = total and _is(total.operands[0], "exp", "approximate_exp")
    if total and is_exponential and _is(difference := total.operands[0].operands[0], "sub"):
        peak = _reduction_of(difference.operands[1], "max")
        if peak and peak.over == total.over and peak.operands[0] is difference.operands[0]:
            return difference.operands[1]
    return None


def online_softmax(fusion: Fusion) -> Fusion:
    """For a heuristic that asks what the rewrite would give."""
    return fusion.rewrite(online_softmax_rule(fusion))


def online_softmax_rule(fusion: Fusion) -> Rule:
    maxima = {total: peak for total in fusion.values if (peak := _subtracted_maximum(total))}
    pairs: dict[Value, list[Value]] = {}

    def rule(b: ValueBuilder, old: Value, new: Value) -> Value | None:
        if old in maxima.values() and (peak := _reduction_of(new, "max")):
            pairs[old] = b.reduce("softmax", peak.over, *peak.operands)
            return pairs[old][0]
        if old in maxima:  # two passes give NaN for an infinite maximum, by way of inf - inf
            largest, total = pairs[maxima[old]]
            return b.apply("add", total, b.apply("sub", largest, largest))
        return None

    return rule


def _is_representable(value: Value, dtype: torch.dtype) -> bool:
    """Whether rounding a float32 value to `dtype` provably changes nothing."""
    if isinstance(value, Constant):
        return ops.convert(value.value, dtype) == value.value
    if not isinstance(value, Apply):
        return False
    if value.op in ("neg", "abs", "minimum", "maximum", "where"):
        return all(
            _is_representable(operand, dtype) for operand in value.operands if operand.dtype == value.dtype
        )
    return value.op == f"round_to_{ops.dtype_name(dtype)}" or (
        value.op == "cast" and value.operands[0].dtype == dtype
    )


def _widened(b: ValueBuilder, narrow: Value) -> Value:
    """A 16-bit value in float32, without ever leaving float32 if it came from there."""
    if _is(narrow, "where"):
        return b.apply("where", narrow.operands[0], *(_widened(b, side) for side in narrow.operands[1:]))
    if not _is(narrow, "cast"):
        return b.apply("cast", narrow, dtype=torch.float32)
    wide = narrow.operands[0]
    if _is_representable(wide, narrow.dtype):
        return wide
    return b.apply(f"round_to_{ops.dtype_name(narrow.dtype)}", wide)


def _has_exact_reciprocal(number: float) -> bool:
    return abs(math.frexp(number)[0]) == 0.5 and 2**-100 < abs(number) < 2**100


def cheaper_arithmetic_rule(fusion: Fusion) -> Rule:
    def rule(b: ValueBuilder, old: Value, new: Value) -> Value | None:
        if not isinstance(new, Apply):
            return None
        first, last = new.operands[0], new.operands[-1]
        if new.op == "cast" and first.dtype in (torch.float16, torch.bfloat16):
            return _widened(b, first)
        if new.op == "div" and isinstance(last, Constant) and _has_exact_reciprocal(last.value):
            return b.apply("mul", first, b.constant(1 / last.value, last.dtype))
        return None

    return rule
