"""Stages that work through a thread's whole run of elements at once: scans, and batched reductions."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from fuser.errors import ScheduleError
from fuser.ir.fusion import Running
from fuser.ir.index import ZERO, Axis, Expr, product
from fuser.ir.layout import flatten
from fuser.ir.mask import Mask
from fuser.lower import combiners
from fuser.lower.builder import Builder
from fuser.lower.collectives import Accumulator
from fuser.lower.combiners import State
from fuser.lower.indexing import Indexer
from fuser.lower.kernel_ir import Buffer, Scalar
from fuser.schedule.dataflow import Dataflow
from fuser.schedule.stage import UNROLL, Stage


@contextmanager
def _over(b: Builder, run: Sequence[Axis]) -> Iterator[Expr]:
    with ExitStack() as loops:
        yield flatten(
            [loops.enter_context(b.loop(loop, UNROLL)) for loop in run], [loop.extent for loop in run]
        )


def _total(b: Builder, name: str, kind: str, run: Sequence[Axis], *term: Scalar) -> Scalar:
    total = Accumulator(b, kind, [b.declare(name, term[0].dtype)])
    total.clear()
    with _over(b, run):
        total.set(ZERO, combiners.update(b, kind, total.get(ZERO), term))
    return total.get(ZERO)[0]


def summarize(b: Builder, kind: str, run: Sequence[Axis], element: Scalar, guard: Mask) -> State:
    """The state of a run alone. Two passes over registers cost less than an update for each element."""
    dtype = element.dtype
    held = b.declare("run", dtype, size=product(loop.extent for loop in run))
    neutral = b.literal(-math.inf if kind == "softmax" else 0, dtype)
    with _over(b, run) as place:
        b.write(held, place, b.select(guard, element, neutral))
    x = b.read(held, place)
    if kind == "softmax":
        peak = _total(b, "peak", "max", run, x)
        base = b.let("base", b.call("where", b.call("eq", peak, -math.inf), 0, peak))
        return peak, _total(b, "total", "sum", run, b.call("approximate_exp", b.call("sub", x, base)))
    count = _total(b, "count", "sum", run, b.select(guard, b.literal(1, dtype), b.literal(0, dtype)))
    share = b.call("approximate_reciprocal", b.call("maximum", count, 1))
    mean = b.let("mean", b.call("mul", _total(b, "total", "sum", run, x), share))
    deviation = b.select(guard, b.call("sub", x, mean), b.literal(0, dtype))
    return mean, _total(b, "squares", "sum", run, deviation, deviation), count


def carry_depth(flow: Dataflow, stage: Stage) -> int:
    """How many loops enclose a scan's running total."""
    assert isinstance(stage.value, Running)
    along = [flow.axes.descends(loop, [stage.value.along]) for loop in stage.nested]
    return along.index(True) if True in along else len(along)


def scan(
    b: Builder, indexer: Indexer, stage: Stage, element: Scalar, result: Buffer, carry: Accumulator
) -> None:
    """Each thread scans its run, the threads scan their totals, and a carry crosses the outer loops."""
    assert isinstance(stage.value, Running)
    flow, values, along = indexer.flow, indexer.walk(stage).values, stage.value.along
    run = stage.serial[len(stage.nested) :]
    across = [loop for loop in stage.parallel.values() if flow.axes.descends(loop, [along])]
    order = [*stage.nested[carry_depth(flow, stage) :], *across, *run]
    in_order = flatten([values[loop] for loop in order], [loop.extent for loop in order])
    if in_order != values[along] or any(stage.bindings[loop] != "thread.x" for loop in across):
        raise ScheduleError(
            f"{stage} scans axis {along}, whose parts must be its innermost loops, in order: "
            "serial ones, then one on thread.x, then an unrolled one"
        )
    place, total = indexer.own_place(stage)[0], carry
    if across:
        total = Accumulator(b, carry.kind, [b.declare("total", result.dtype)])
        total.clear()
    with _over(b, run):
        total.absorb(ZERO, [element], indexer.guard(stage))
        b.write(result, place, total.get(ZERO)[0])
    if across:
        before = total.scan_threads(carry)
        with _over(b, run):
            b.write(result, place, combiners.combine(b, carry.kind, before, [b.read(result, place)])[0])
