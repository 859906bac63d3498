"""Steps that the schedulers of every target share."""

from __future__ import annotations

from collections.abc import Sequence

from fuser.ir.index import Axis, IntLike, size
from fuser.schedule.problem import Traits
from fuser.schedule.schedule import Schedule
from fuser.schedule.stage import UNROLL, VECTOR, Nest, Stage

# How many blocks share a reduction. It is given at launch, so that it doesn't multiply the kernels.
SPLITS = size("splits")

Level = tuple[str, IntLike, str | None]  # a loop's name, extent and binding


def tile(s: Schedule, nest: Nest, axis: Axis, outer: tuple[str, str | None], *levels: Level) -> list[Axis]:
    """Split an axis into an outer loop and these levels, outermost first, and bind them."""
    loops = []
    for k, (name, extent, _) in reversed(list(enumerate(levels))):
        axis, inner = s.split(nest, axis, extent, names=(f"{levels[k - 1][0]}s" if k else outer[0], name))
        loops.insert(0, inner)
    loops.insert(0, axis)
    for loop, binding in zip(loops, (outer[1], *(level[2] for level in levels))):
        if binding == UNROLL:
            s.unroll(nest, loop)
        elif binding == VECTOR:
            s.reorder(nest, *(other for other in nest.loops if other != loop), loop)
            s.vectorize(nest, loop, required=False)
        elif binding:
            s.parallelize(nest, loop, binding)
    return loops


def stages_along(s: Schedule, axes: Sequence[Axis]) -> list[Stage]:
    return [stage for stage in s.stages if not {*stage.axes, *stage.reduced}.isdisjoint(axes)]


def separate_passes(s: Schedule, traits: Traits, reduced: Axis, keep: Sequence[Stage] = ()) -> None:
    """Let each pass over the reduced axis compute what it needs anew, from memory or from `keep`."""
    ends: dict[float, list[Stage]] = {}
    for stage in stages_along(s, [reduced]):
        if stage.value and (stage.is_store or stage.is_reduction):
            # What is overwritten may be loaded again until the last pass.
            number = float("inf") if s.flow.overwritten_by(stage) else traits.passes[stage.value]
            ends.setdefault(number, []).append(stage)
    kept = [*keep, *(stage for stage in s.stages if reduced not in stage.axes)]
    for number in sorted(ends)[1:]:
        s.recompute(ends[number], kept)
