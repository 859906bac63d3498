"""Loop fusion: giving a stage another's loops, and computing it inside them.

Loops are axes, and equal transforms give equal axes (`axes.py`). So a stage takes over a split or a merge
just by listing the resulting axes as its loops: nothing is replayed.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

from fuser.errors import ScheduleError
from fuser.ir.index import Axis
from fuser.schedule.dataflow import Dataflow
from fuser.schedule.stage import PARALLEL, UNROLL, VECTOR, Nest, Stage


def transform_like(flow: Dataflow, reference: Nest, stages: Sequence[Stage]) -> None:
    done: dict[tuple, Stage] = {}  # most stages start out alike
    with _all_or_nothing(stages):
        for stage in stages:
            if stage is reference:
                continue
            if stage.shared_loops or any(producer.shared_loops for producer in stage.producers):
                raise ScheduleError(f"{stage} shares loops already: call transform_like before compute_at")
            key = (stage.axes, stage.reduced, stage.moves_data, *stage.loops, *stage.bindings.items())
            if key in done:
                stage.loops, stage.bindings = list(done[key].loops), dict(done[key].bindings)
                continue
            _adopt(flow, stage, reference, _loops_over(flow, reference, stage.domain), stage.domain)
            check_loops(flow, stage)
            done[key] = stage


def compute_at(flow: Dataflow, producer: Stage, consumer: Stage, loops: Sequence[Axis]) -> None:
    """Put the producer, and the stages between it and the consumer, in the consumer's outer `loops`."""
    path, consumers = flow.between(producer, consumer), flow.consumers()
    if len(path) < 2:
        raise ScheduleError(f"{consumer} doesn't depend on {producer}")
    for loop in loops:
        if consumer.bindings.get(loop) == VECTOR:
            raise ScheduleError(
                f"axis {loop} of {consumer} is a vector, so nothing can be computed inside it"
            )
    moved, on_path = path[:-1], set(path)
    with _all_or_nothing({member for stage in moved for member in (stage, *consumers[stage])}):
        for stage in reversed(moved):
            host = next(user for user in consumers[stage] if user in on_path)
            _move_into(flow, stage, host, [loop for loop in loops if loop in host.loops])
            for user in consumers[stage]:
                if user not in on_path:
                    _follow(flow, user, stage)


def check_loops(flow: Dataflow, stage: Stage) -> None:
    """What a stage's loops must satisfy, and may not once it has taken some from another stage."""
    for loop in stage.loops:
        dimension = stage.bindings.get(loop)
        if dimension in PARALLEL and stage.parallel[dimension] != loop:
            raise ScheduleError(
                f"{stage} would bind both axis {loop} and {stage.parallel[dimension]} to {dimension}"
            )
    inside = frozenset().union(*map(flow.axes.lineage, stage.reduced))
    for loop in stage.loops:
        if flow.reduces(stage, loop):
            for other in flow.axes.lineage(loop) - inside:
                if not flow.reduces(stage, other):
                    raise ScheduleError(
                        f"axis {loop} of {stage} would merge a reduced axis with {other}, which isn't"
                    )


def _move_into(flow: Dataflow, stage: Stage, host: Stage, loops: Sequence[Axis]) -> None:
    """Compute a stage inside these loops of one of its consumers, unless it is further in already."""
    for loop in loops:
        if loop in host.serial and flow.reduces(stage, loop):
            raise ScheduleError(
                f"{stage} reduces axis {loop}, so it can't be computed inside the loop over it"
            )
    shared = _start_with(flow, stage, host, loops, stage.axes)
    if stage.shared_loops[: len(shared)] != shared:
        stage.shared_loops = shared


def _follow(flow: Dataflow, user: Stage, moved: Stage) -> None:
    """A stage's buffer lives only inside its shared loops, so its other consumers must run in them too."""
    kept = user.loops[: len(user.shared_loops)]
    _start_with(flow, user, moved, moved.shared_loops, user.domain)
    if user.loops[: len(kept)] != kept:
        raise ScheduleError(
            f"{user} would have to share axis {moved.shared_loops[0]} with {moved}, "
            f"but already shares axis {user.shared_loops[0]} with {flow.consumers()[user][0]}"
        )


def _start_with(
    flow: Dataflow, stage: Stage, reference: Stage, loops: Sequence[Axis], axes: Sequence[Axis]
) -> tuple[Axis, ...]:
    """Make some loops of the reference the stage's outermost, and return them.

    Left out are parallel loops that don't come from these `axes` of the stage: it is the same all along them.
    """
    is_nested_alike = stage.serial[: len(loops)] == reference.serial[: len(loops)] == list(loops)
    if is_nested_alike and VECTOR not in map(stage.bindings.get, loops):
        return tuple(loops)
    relevant = _loops_over(flow, reference, axes)
    outer = [loop for loop in loops if loop in relevant or loop in reference.serial]
    if all(loop in stage.loops for loop in outer if loop in relevant):
        stage.loops = outer + _without(
            stage.loops, outer
        )  # its inner loops stay, as those of an rfactor must
    else:
        _adopt(flow, stage, reference, outer + _without(relevant, outer), axes)
    for loop in outer:
        stage.bindings.pop(loop, None)
        if loop in reference.bindings:
            stage.bindings[loop] = reference.bindings[loop]
    check_loops(flow, stage)
    return tuple(outer)


def _loops_over(flow: Dataflow, reference: Nest, axes: Sequence[Axis]) -> list[Axis]:
    """The reference's loops that iterate over these axes. An axis that they cover only in part gets none."""
    wanted = {*axes, *flow.axes.shifted_by(x for x in reference.loops if flow.axes.descends(x, axes))}
    loops = [loop for loop in reference.loops if flow.axes.descends(loop, wanted)]
    partly_covered = set(axes) - _covered(flow, loops, axes)
    return [loop for loop in loops if not flow.axes.descends(loop, partly_covered)]


def _adopt(flow: Dataflow, stage: Stage, reference: Nest, taken: list[Axis], axes: Sequence[Axis]) -> None:
    """Put loops taken from the reference in place of the stage's own over these axes, with their bindings."""
    replaced = _covered(flow, taken, axes)
    own = [
        loop
        for loop in _without(stage.loops, taken)
        if flow.axes.descends(loop, stage.domain) and not flow.axes.descends(loop, replaced)
    ]
    # An axis that was merged with a replaced one has lost its loops, and starts again as one loop.
    lost = _without(stage.domain, _covered(flow, taken + own, stage.domain))
    own = [loop for loop in own if not flow.axes.descends(loop, lost)] + lost

    bindings = {loop: reference.bindings[loop] for loop in taken if loop in reference.bindings}
    if not stage.moves_data:
        bindings = {loop: UNROLL if kind == VECTOR else kind for loop, kind in bindings.items()}
    for loop in own:
        kind = stage.bindings.get(loop)
        if kind and not (kind in PARALLEL and kind in bindings.values()):
            bindings[loop] = kind
    stage.loops, stage.bindings = taken + own, bindings


def _covered(flow: Dataflow, loops: Sequence[Axis], axes: Collection[Axis]) -> set[Axis]:
    """Those of the axes whose values follow from the loops' values."""
    return flow.axes.walk({loop: loop.expr for loop in loops}).values.keys() & set(axes)


def _without(loops: Iterable[Axis], others: Collection[Axis]) -> list[Axis]:
    return [loop for loop in loops if loop not in others]


@contextmanager
def _all_or_nothing(stages: Iterable[Stage]) -> Iterator[None]:
    """A refusal half way through leaves these stages as they were."""
    saved = [(stage, list(stage.loops), dict(stage.bindings), stage.shared_loops) for stage in stages]
    try:
        yield
    except ScheduleError:
        for stage, loops, bindings, shared_loops in saved:
            stage.loops, stage.bindings, stage.shared_loops = loops, bindings, shared_loops
        raise
