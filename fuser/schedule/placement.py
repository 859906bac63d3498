"""Giving a stage another's loops, and computing it inside them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from fuser.errors import ScheduleError
from fuser.ir.index import Axis
from fuser.schedule.dataflow import Dataflow
from fuser.schedule.stage import PARALLEL, UNROLL, VECTOR, Nest, Stage


@contextmanager
def all_or_nothing(flow: Dataflow) -> Iterator[None]:
    """A refusal half way through leaves every stage as it was."""
    saved = [(stage, list(stage.loops), dict(stage.bindings), stage.shared_loops) for stage in flow.stages]
    try:
        yield
    except ScheduleError:
        for stage, *state in saved:
            stage.loops, stage.bindings, stage.shared_loops = state  # type: ignore[assignment]
        raise


def _determine(flow: Dataflow, loops: Sequence[Axis], wanted: Collection[Axis]) -> set[Axis]:
    """Those of `wanted` whose values follow from the loops."""
    return flow.axes.walk({loop: loop.expr for loop in loops}).values.keys() & set(wanted)


def _loops_for(flow: Dataflow, reference: Nest, own: Sequence[Axis]) -> list[Axis]:
    """The reference's loops that come from these axes, less any that leave their axis undetermined."""
    taken = [loop for loop in reference.loops if flow.axes.descends(loop, own)]
    needed = flow.axes.shifted_by(taken)
    taken = [loop for loop in reference.loops if loop in taken or flow.axes.descends(loop, needed)]
    missing = set(own) - _determine(flow, taken, own)
    return [loop for loop in taken if not flow.axes.descends(loop, missing)]


def _adopt(flow: Dataflow, stage: Stage, reference: Nest, taken: list[Axis], own: Sequence[Axis]) -> None:
    """Replace the loops of the `own` axes by those taken from the reference, as far as they cover them."""
    covered = _determine(flow, taken, own)
    rest = [loop for loop in stage.loops if loop not in taken and not flow.axes.descends(loop, covered)]
    rest = [loop for loop in rest if flow.axes.descends(loop, (*stage.axes, *stage.reduced))]
    lost = [a for a in (*stage.axes, *stage.reduced) if a not in _determine(flow, taken + rest, (a,))]
    rest = [loop for loop in rest if not flow.axes.descends(loop, lost)] + lost
    bindings = {loop: reference.bindings[loop] for loop in taken if loop in reference.bindings}
    if not stage.moves_data:
        bindings = {loop: UNROLL if kind == VECTOR else kind for loop, kind in bindings.items()}
    for loop in rest:
        kind = stage.bindings.get(loop)
        if kind and not (kind in PARALLEL and kind in bindings.values()):
            bindings[loop] = kind
    stage.loops, stage.bindings = taken + rest, bindings


def transform_like(flow: Dataflow, reference: Nest, stages: Sequence[Stage]) -> None:
    done: dict[tuple, Stage] = {}  # most stages start out alike
    for stage in stages:
        if stage is reference:
            continue
        if stage.shared_loops or any(producer.shared_loops for producer in stage.producers):
            raise ScheduleError(f"{stage} shares loops already: call transform_like before compute_at")
        key = (stage.axes, stage.reduced, stage.moves_data, *stage.loops, *stage.bindings.items())
        if key in done:
            stage.loops, stage.bindings = list(done[key].loops), dict(done[key].bindings)
            continue
        own = (*stage.axes, *stage.reduced)
        _adopt(flow, stage, reference, _loops_for(flow, reference, own), own)
        check_loops(flow, stage)
        done[key] = stage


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


def _share(
    flow: Dataflow, stage: Stage, reference: Stage, prefix: Sequence[Axis], is_producer: bool
) -> list[Axis]:
    """Make the stage's loops start with the reference's `prefix`. Returns those of them that it has now."""
    own = stage.axes if is_producer else (*stage.axes, *stage.reduced)
    relevant = _loops_for(flow, reference, own)
    leading = [loop for loop in prefix if loop in relevant or loop in reference.serial]
    for loop in leading:
        if is_producer and flow.reduces(stage, loop):
            raise ScheduleError(
                f"{stage} reduces axis {loop}, so it can't be computed inside the loop over it"
            )
    if stage.loops[: len(leading)] != leading:
        # Loops of its own stay if they go with the shared ones, as those that rfactor left do.
        fits = all(loop in stage.loops for loop in leading if loop in relevant)
        taken = leading + [loop for loop in ([] if fits else relevant) if loop not in leading]
        if fits:
            stage.loops = leading + [loop for loop in stage.loops if loop not in leading]
        else:
            _adopt(flow, stage, reference, taken, own)
    for loop in leading:
        stage.bindings.pop(loop, None)
        if loop in reference.bindings:
            stage.bindings[loop] = reference.bindings[loop]
    check_loops(flow, stage)
    return leading


def compute_at(flow: Dataflow, producer: Stage, consumer: Stage, loop: Axis) -> None:
    between = flow.downstream([producer]) & flow.upstream([consumer])
    if producer is consumer or not between:
        raise ScheduleError(f"{consumer} doesn't depend on {producer}")
    prefix = consumer.loops[: consumer.loops.index(loop) + 1]
    for shared in prefix:
        if consumer.bindings.get(shared) == VECTOR:
            raise ScheduleError(
                f"axis {shared} of {consumer} is a vector, so nothing can be computed inside it"
            )
    consumers = flow.consumers()
    for stage in reversed(flow.stages):
        if stage in between and stage is not consumer:
            reference = next(c for c in consumers[stage] if c in between)
            leading = _share(flow, stage, reference, [a for a in prefix if a in reference.loops], True)
            if stage.shared_loops[: len(leading)] != tuple(leading):
                stage.shared_loops = tuple(leading)
            for other in consumers[stage]:
                if other not in between:
                    _join(flow, other, stage, consumers)


def _join(flow: Dataflow, stage: Stage, reference: Stage, consumers: dict[Stage, list[Stage]]) -> None:
    """Another consumer of an inlined stage has to run in the same loops, and so do those it is inlined in."""
    before = list(stage.loops)
    _share(flow, stage, reference, reference.shared_loops, False)
    if stage.loops[: len(stage.shared_loops)] != before[: len(stage.shared_loops)]:
        raise ScheduleError(
            f"{stage} would have to share axis {reference.shared_loops[0]} with {reference}, "
            f"but already shares axis {stage.shared_loops[0]} with {consumers[stage][0]}"
        )


class _Loop:
    """One loop of the kernel. Loops are merged, as in a union-find, when a producer is inlined into both."""

    def __init__(self) -> None:
        self._merged_into: _Loop | None = None

    @property
    def root(self) -> _Loop:
        loop = self
        while loop._merged_into:
            loop = loop._merged_into
        return loop

    def absorb(self, other: _Loop) -> None:
        if other.root is not self.root:
            other.root._merged_into = self.root


def inline(flow: Dataflow, hoisted: Collection[Stage], whole: Collection[Stage]) -> None:
    """Compute each stage as deep in its consumers' loops as is legal. `hoisted` stop at unrolled loops."""
    consumers = flow.consumers()
    placed: dict[Stage, list[_Loop]] = {}
    for stage in reversed(flow.stages):
        loops: list[_Loop] = []
        for depth, loop in enumerate(stage.nested if consumers[stage] and stage not in whole else ()):
            kinds = {user.bindings.get(loop) for user in (stage, *consumers[stage])}
            if flow.reduces(stage, loop) or VECTOR in kinds or (UNROLL in kinds and stage in hoisted):
                break
            if any(user.nested[depth : depth + 1] != [loop] for user in consumers[stage]):
                break
            hosts = {placed[user][depth].root for user in consumers[stage]}
            if len(hosts) > 1 and _depend_on_each_other(hosts, depth, placed, consumers):
                break  # reduced over this axis and then needed again: the buffer persists across the loop
            loops.append(hosts.pop())
            for host in hosts:
                loops[-1].absorb(host)
        stage.shared_loops = tuple(stage.serial[: len(loops)])
        placed[stage] = loops + [_Loop() for _ in stage.serial[len(loops) :]]


def _depend_on_each_other(
    hosts: set[_Loop], depth: int, placed: dict[Stage, list[_Loop]], consumers: dict[Stage, list[Stage]]
) -> bool:
    """Whether one of these loops can start only after another has ended."""

    def place(stage: Stage) -> object:
        return placed[stage][depth].root if depth < len(placed[stage]) else stage

    members: dict[object, list[Stage]] = {}
    for stage in placed:
        members.setdefault(place(stage), []).append(stage)
    stack: list[object] = list(hosts)
    seen = set()
    while stack:
        current = stack.pop()
        for after in {place(user) for stage in members[current] for user in consumers[stage]} - {current}:
            if after in hosts:
                return True
            if after not in seen:
                seen.add(after)
                stack.append(after)
    return False
