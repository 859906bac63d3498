"""Steps that the schedulers of every target share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from fuser.ir.digits import Digit, as_digit
from fuser.ir.fusion import Load, Store, Value
from fuser.ir.index import ONE, Axis, IntLike, by_index, size
from fuser.schedule.problem import Heuristic, Traits, launch_sizes
from fuser.schedule.schedule import Schedule
from fuser.schedule.stage import UNROLL, VECTOR, Nest, Stage

# How many blocks share a reduction. It is given at launch, so that it doesn't multiply the kernels.
SPLITS = size("splits")

Level = tuple[str, IntLike, str | None]  # a loop's name, extent and binding


def other_splits(chosen: Any) -> Iterator[Heuristic]:
    """For the tuner. These need no other kernel, since the count is given at launch."""
    if (splits := launch_sizes(chosen).get(SPLITS, 1)) > 1:
        yield from (replace(chosen, sizes={SPLITS: other}) for other in (splits * 2, splits // 2))


def tile(s: Schedule, nest: Nest, axis: Axis, outer: tuple[str, str | None], *levels: Level) -> list[Axis]:
    """Split an axis into an outer loop and these levels, outermost first, and bind them."""
    loops: list[Axis] = []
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
    return [stage for stage in s.stages if not set(stage.domain).isdisjoint(axes)]


def rewrite_statistics(s: Schedule, is_at_hand: bool) -> None:
    """For less arithmetic where the reduced data stays at hand, and for fewer passes where it doesn't."""
    if is_at_hand:
        s.two_pass_variance()
    else:
        s.online_softmax()


def separate_passes(
    s: Schedule, traits: Traits, reduced: Sequence[Axis], keep: Sequence[Stage] = ()
) -> dict[float, list[Stage]]:
    """Let each pass over the reduced axes compute what it needs anew, from memory or from `keep`.

    Returns the stages in which each pass ends. One that is kept belongs to the first pass that needs it.
    """
    ends: dict[float, list[Stage]] = {}
    for stage in stages_along(s, reduced):
        if stage.value and (stage.is_store or stage.is_reduction):
            # What is overwritten may be loaded again until the last pass.
            number = float("inf") if s.flow.overwritten_by(stage) else traits.passes[stage.value]
            ends.setdefault(number, []).append(stage)
    for stage in keep:
        if stage.value and not stage.is_load:
            ends.setdefault(min(traits.needed_in[stage.value]), []).append(stage)
    kept = [*keep, *(stage for stage in s.stages if set(reduced).isdisjoint(stage.axes))]
    for number in sorted(ends)[1:]:
        s.recompute(ends[number], kept)
    return ends


def contiguous_digit(access: Value | None, flat: Axis) -> Digit | None:
    """The digit of the flat axis along which an access is contiguous, unless that is the lowest."""
    if isinstance(access, Load | Store) and not access.lookups:
        for monomial, stride in by_index(access.index).items():
            digit = as_digit(monomial[0], stride) if len(monomial) == 1 and stride == ONE else None
            if digit and digit.axis == flat and digit.unit != ONE:
                return digit
    return None
