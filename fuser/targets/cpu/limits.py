"""What a CPU can't do of all that a hand-written schedule may ask for."""

from __future__ import annotations

import math

from fuser.errors import ScheduleError
from fuser.ir.program import Sizes
from fuser.schedule.problem import power_of_two_above
from fuser.schedule.schedule import Schedule
from fuser.schedule.stage import BLOCKS, CLUSTER, THREADS, Stage

MAX_LANES = 256
MAX_LANE_OPERATIONS = 1 << 17  # LLVM takes a wide vector apart, so its time grows with lanes as with length
MAX_TASKS = 1 << 31
MAX_WORKSPACE_BYTES = 1 << 30


def check_schedule(schedule: Schedule, sizes: Sizes) -> None:
    extents = dict.fromkeys((*THREADS, *BLOCKS), 1)
    for stage in schedule.stages:
        _check_stage(stage)
        for dimension, loop in stage.parallel.items():
            extents[dimension] = max(extents[dimension], loop.extent.evaluate(sizes))
    lanes = math.prod(power_of_two_above(extents[dimension]) for dimension in THREADS)
    operations = sum(stage.copies for stage in schedule.stages)
    for amount, limit, what in (
        (lanes, MAX_LANES, "lanes, with the axes on threads rounded up to powers of two"),
        (lanes * operations, MAX_LANE_OPERATIONS, "operations times lanes, once axes are unrolled"),
        (math.prod(extents[dimension] for dimension in BLOCKS), MAX_TASKS, "tasks, for the axes on blocks"),
    ):
        if amount > limit:
            raise ScheduleError(f"a CPU kernel is limited to {limit:,} {what}, and this one has {amount:,}")


def _check_stage(stage: Stage) -> None:
    if stage.instruction:
        raise ScheduleError(f"{stage} is tensorized along axis {stage.instruction.k}, which needs a GPU")
    if stage.slots > 1:
        raise ScheduleError(f"{stage} is pipelined, which needs a GPU's asynchronous copies")
    for dimension, loop in stage.parallel.items():
        if dimension == CLUSTER:
            raise ScheduleError(f"axis {loop} of {stage} is bound to a cluster, which needs a GPU")
        if dimension in THREADS and loop.extent.value is None:
            raise ScheduleError(
                f"a CPU's threads are the lanes of a vector, so axis {loop} on {dimension} needs a "
                f"constant extent, not {loop.extent}"
            )
