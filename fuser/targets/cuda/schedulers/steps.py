"""Steps that the CUDA schedulers share."""

from __future__ import annotations

from collections.abc import Sequence

from fuser.gpu import VECTOR_BYTES, WARP, Gpu
from fuser.ir.fusion import Load, Reduction
from fuser.ir.index import ZERO, Axis, Expr, product
from fuser.schedule.grid import finish_in_last_block, grid_reductions
from fuser.schedule.problem import Problem, Traits, clamp, power_of_two_above, power_of_two_below
from fuser.schedule.schedule import Schedule
from fuser.schedule.stage import THREADS, UNROLL, VECTOR, Nest, Stage
from fuser.schedule.tiling import Level, stages_along, tile

BYTES_IN_FLIGHT = 64  # for each thread; at half occupancy that makes 64 KiB an SM
MIN_PEELED_ROW = 2048
MIN_RUN = 4
MIN_BLOCK = 128


def max_threads(gpu: Gpu) -> int:
    """For a block that needs many registers, or company on its SM."""
    return clamp(gpu.threads_per_sm // 2, WARP, 512)


def loads_in_flight(traits: Traits, vector: int, *axes: Axis) -> int:
    return clamp(power_of_two_below(BYTES_IN_FLIGHT // max(vector * traits.loaded_bytes(*axes), 1)), 1, 8)


def fewest_threads(vectors: int, vector: int) -> int:
    """With fewer threads on a row, a warp's request would use only parts of its sectors."""
    return min(power_of_two_above(vectors), 8 if vector > 1 else WARP)


def row_vectors(problem: Problem) -> tuple[int, Expr]:
    """The vector width along a row, and how far to shift each row so that its vectors are aligned."""
    traits, (row, col) = problem.traits, problem.traits.main
    width, accesses = traits.vector_width(col, row), traits.full_accesses(col, row)
    if width == 1 and accesses and problem.extent(col) >= MIN_PEELED_ROW:
        widest = VECTOR_BYTES // max(access.dtype.itemsize for access in accesses)
        start = accesses[0].index - col.expr
        # A reduction that is the same for all rows, as of an expanded tensor, can't be shifted by the row.
        by_row = all(start.axes <= v.axes for v in traits.fusion.values if isinstance(v, Reduction))
        if start.axes <= {row} and by_row and traits.vector_width(col, row, shift=start % widest) == widest:
            return widest, start % widest
    return width, ZERO


def in_vectors(threads: int, vector: int) -> tuple[Level, Level]:
    """The innermost levels of a coalesced access: adjacent threads take adjacent vectors."""
    return ("thread", threads, "thread.x"), ("lane", vector, VECTOR)


def rows_to_blocks(s: Schedule, nest: Nest, row: Axis, threads: int) -> None:
    """A block for each row, or for several if a row takes few threads."""
    tile(s, nest, row, ("block", "block.x"), ("row_thread", max(MIN_BLOCK // threads, 1), "thread.y"))


def peel(s: Schedule, nest: Nest, col: Axis, shift: Expr) -> Axis:
    if shift == ZERO:
        return col
    return s.widen(nest, col, col.extent + int(shift.high), shift=shift, name="aligned")


def finish(s: Schedule, traits: Traits, nest: Nest, hoisted: Sequence[Stage] = ()) -> Schedule:
    """Spread side work over the nest's threads, end grid reductions, and inline all but the main loads."""
    threads = [(f"side_{d[-1]}", nest.parallel[d].extent, d) for d in reversed(THREADS) if d in nest.parallel]
    for side in traits.sides:
        own = s.nest(side)
        lane = (f"{side}_lane", traits.vector_width(side), VECTOR)
        tile(s, own, side, (f"{side}_block", "block.x"), *threads, lane)
        s.transform_like(own, stages_along(s, [side]))
    for stage in s.stages:
        _batch_runs(s, stage)
    for stage in grid_reductions(s):
        finish_in_last_block(s, stage)
    main = {a for a in traits.main if a.extent.value != 1}
    loads = [stage for stage in s.stages if isinstance(stage.value, Load) and main <= stage.value.axes]
    s.inline([*hoisted, *(stage for stage in loads if _is_streamed(stage, traits))])
    return s


def _batch_runs(s: Schedule, stage: Stage) -> None:
    if stage.can_batch:
        run = [x for x in stage.serial if s.flow.reduces(stage, x) and stage.bindings.get(x) == UNROLL]
        if product(loop.extent for loop in run).constant >= MIN_RUN:
            s.reorder(stage, *(loop for loop in stage.serial if loop not in run), *run)
            s.batch(stage, *run)


def _is_streamed(load: Stage, traits: Traits) -> bool:
    """Small tensors come from the cache, and hoisting their loads would only cost registers."""
    assert isinstance(load.value, Load)
    return any(access.argument == load.value.argument for access in traits.full_accesses(*traits.main))
