"""Running sums and the like: a block walks along its rows, or a thread down its column."""

from __future__ import annotations

from dataclasses import dataclass

from fuser.schedule.problem import Problem, Traits, clamp, divide_up, power_of_two_above
from fuser.schedule.schedule import Schedule
from fuser.schedule.stage import UNROLL, VECTOR
from fuser.schedule.tiling import stages_along, tile
from fuser.targets.cuda.schedulers.rows import MIN_BLOCK
from fuser.targets.cuda.schedulers.steps import finish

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
            tile(
                s,
                nest,
                row,
                ("block", "block.x"),
                ("row_thread", max(MIN_BLOCK // self.threads, 1), "thread.y"),
            )
            tile(
                s,
                nest,
                col,
                ("chunk", None),
                ("thread", self.threads, "thread.x"),
                ("lane", self.vector, VECTOR),
            )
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
