"""Running sums and the like: a block walks along its rows, or a thread down its column."""

from __future__ import annotations

from dataclasses import dataclass

from fuser.schedule.problem import Problem, Traits, clamp, divide_up, power_of_two_above
from fuser.schedule.schedule import Schedule
from fuser.schedule.stage import UNROLL
from fuser.schedule.tiling import stages_along, tile
from fuser.targets.cuda.schedulers.steps import MIN_BLOCK, finish, in_vectors, rows_to_blocks

COLUMN_LOADS = 8


@dataclass(frozen=True)
class Scan:
    vector: int
    threads: int
    name = "scan"

    def apply(self, traits: Traits) -> Schedule:
        s, (row, col) = Schedule(traits.fusion), traits.main
        if col in traits.scanned:
            nest = s.nest(row, col)
            rows_to_blocks(s, nest, row, self.threads)
            tile(s, nest, col, ("chunk", None), *in_vectors(self.threads, self.vector))
        else:
            nest = s.nest(col, row)
            tile(s, nest, col, ("block", "block.x"), ("thread", self.threads, "thread.x"))
            tile(s, nest, row, ("chunk", None), ("step", COLUMN_LOADS, UNROLL))
        s.transform_like(nest, stages_along(s, traits.main))
        return finish(s, traits, nest)


def choose(problem: Problem) -> Scan:
    traits, (row, col) = problem.traits, problem.traits.main
    if row in traits.scanned:
        return Scan(1, MIN_BLOCK)
    vector = traits.vector_width(col, row)
    return Scan(vector, clamp(power_of_two_above(divide_up(problem.extent(col), vector)), 2, 256))
