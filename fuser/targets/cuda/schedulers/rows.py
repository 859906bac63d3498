"""Reductions along rows. Short rows share a block, and few long ones are split across blocks."""

from __future__ import annotations

from dataclasses import dataclass, field

from fuser.gpu import Gpu
from fuser.ir.index import Expr, Variable
from fuser.schedule.problem import Problem, Traits, clamp, divide_up, power_of_two_above
from fuser.schedule.schedule import Schedule
from fuser.schedule.stage import UNROLL, Nest
from fuser.schedule.tiling import SPLITS, Level, stages_along, tile
from fuser.targets.cuda.schedulers.steps import (
    MIN_BLOCK,
    fewest_threads,
    finish,
    in_vectors,
    loads_in_flight,
    max_threads,
    peel,
    row_vectors,
    rows_to_blocks,
)

BLOCKS_PER_SM = 4


@dataclass(frozen=True)
class Rows:
    vector: int
    shift: Expr
    threads: int
    unroll: int
    across_blocks: bool = False
    sizes: dict[Variable, int] = field(default_factory=dict, compare=False)

    @property
    def name(self) -> str:
        return "grid reduction" if self.across_blocks else "inner reduction"

    def nest(self, s: Schedule, traits: Traits) -> Nest:
        row, col = traits.main
        nest = s.nest(row, col)
        rows_to_blocks(s, nest, row, self.threads)
        levels: list[Level] = [("split", SPLITS.expr, "block.y")] if self.across_blocks else []
        levels += [("step", self.unroll, UNROLL), *in_vectors(self.threads, self.vector)]
        tile(s, nest, peel(s, nest, col, self.shift), ("chunk", None), *levels)
        s.transform_like(nest, stages_along(s, traits.main))
        return nest

    def apply(self, traits: Traits) -> Schedule:
        s = Schedule(traits.fusion)
        s.online_softmax()
        s.cheaper_arithmetic()
        return finish(s, traits, self.nest(s, traits))


def choose(problem: Problem, gpu: Gpu) -> Rows:
    traits, (row, col) = problem.traits, problem.traits.main
    vector, shift = row_vectors(problem)
    rows, vectors = problem.extent(row), divide_up(problem.extent(col) + int(shift.high), vector)
    unroll = loads_in_flight(traits, vector, row, col)
    widest = min(256, max_threads(gpu))
    threads = clamp(power_of_two_above(divide_up(vectors, unroll)), fewest_threads(vectors, vector), widest)
    unroll = min(unroll, power_of_two_above(divide_up(vectors, threads)))
    blocks = divide_up(rows, max(MIN_BLOCK // threads, 1))
    splits = min(BLOCKS_PER_SM * gpu.sms // max(blocks, 1), vectors // (2 * threads * unroll))
    splits = splits if 2 * blocks < 3 * gpu.sms else 1  # by then enough loads are in flight
    return Rows(vector, shift, threads, unroll, splits > 1, {SPLITS: max(splits, 1)})
