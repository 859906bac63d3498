"""A reduction across blocks, spelled out in primitives."""

from __future__ import annotations

from fuser.errors import ScheduleError
from fuser.ir.index import Axis, product
from fuser.schedule.schedule import Schedule
from fuser.schedule.stage import BLOCKS, THREADS, Stage

LOADS_IN_FLIGHT = 4
KEPT_IN_FLIGHT = 32  # elements


def _reduced_on(schedule: Schedule, stage: Stage, dimensions: tuple[str, ...]) -> dict[str, Axis]:
    bound = stage.parallel
    return {d: bound[d] for d in dimensions if d in bound and schedule.flow.reduces(stage, bound[d])}


def grid_reductions(schedule: Schedule) -> list[Stage]:
    return [stage for stage in schedule.stages if _reduced_on(schedule, stage, BLOCKS)]


def write_partials(schedule: Schedule, stage: Stage) -> tuple[Stage, Stage]:
    """Let each block write its own result to global scratch. Returns that scratch, and a read of it."""
    blocks = list(_reduced_on(schedule, stage, BLOCKS).values())
    if stage.depth:
        raise ScheduleError(
            f"{stage} reduces across blocks, so it can't be computed inside axis {stage.serial[0]}"
        )
    within = [loop for loop in stage.loops if schedule.flow.reduces(stage, loop) and loop not in blocks]
    scratch = schedule.cache_read(schedule.rfactor(stage, *within), "global")
    reader = schedule.cache_read(scratch)
    for loop in blocks:
        schedule.serialize(stage, loop)
        schedule.serialize(reader, loop)
    for copy in (scratch, reader):
        if copy.serial and copy.bindings.get(copy.serial[-1]) == "unroll":
            schedule.vectorize(copy, copy.serial[-1], required=False)
    return scratch, reader


def finish_in_last_block(schedule: Schedule, stage: Stage, *, loads_ahead: bool = True) -> None:
    """The threads that reduced within a block go on to share out the partial results.

    With `loads_ahead` each loads a batch of them before it adds any. Otherwise `inline` places the loads.
    """
    threads = _reduced_on(schedule, stage, THREADS)
    blocks = list(_reduced_on(schedule, stage, BLOCKS).values())
    _, reader = write_partials(schedule, stage)
    for user in (stage, reader):
        rest = blocks[0]
        for loop in blocks[1:]:
            rest = schedule.merge(user, rest, loop)
        for dimension, like in threads.items():
            rest, own = schedule.split(user, rest, like.extent, names=("partial", "partial_thread"))
            schedule.parallelize(user, own, dimension)
        kept = product(loop.extent for loop in user.serial if loop != rest).high
        loads = int(max(min(LOADS_IN_FLIGHT, rest.extent.high, KEPT_IN_FLIGHT // kept), 1))
        rest, batch = schedule.split(user, rest, loads, names=("batch", "load"))
        schedule.unroll(user, batch)
        schedule.reorder(user, rest, batch, *(loop for loop in user.loops if loop not in (rest, batch)))
    if loads_ahead:
        schedule.compute_at(reader, stage, rest)
