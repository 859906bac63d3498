"""Reductions along rows and down columns in one read of the data, as in a norm's backward pass.

Each task loops over its rows and keeps partial column sums. The last to finish adds those up.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from fuser.ir.index import Variable
from fuser.schedule.problem import Problem, Traits, divide_up
from fuser.schedule.schedule import Schedule
from fuser.schedule.tiling import SPLITS, stages_along, tile
from fuser.targets.cpu.description import Cpu
from fuser.targets.cpu.schedulers.vectors import Vectors, splits_for, vectors_along

MAX_COLS = 16384


@dataclass(frozen=True)
class BothWays:
    vectors: Vectors
    steps: int
    across_tasks: bool
    sizes: dict[Variable, int] = field(compare=False)
    name = "inner and outer reduction"

    def apply(self, traits: Traits) -> Schedule:
        (row, col), lanes = traits.main, self.vectors.lanes
        s = Schedule(traits.fusion)
        s.two_pass_variance(col)
        digits = self.vectors.prepare(s)
        down = s.flow.downstream(stage for stage in s.stages if row in stage.reduced)
        s.recompute([stage for stage in s.stages if stage.is_store and stage in down])
        nest = s.nest(row, col)
        if self.across_tasks:
            s.parallelize(nest, s.split(nest, row, parts=SPLITS.expr, names=("split", "share"))[0], "block.x")
        tile(s, nest, s.widen(nest, col, self.steps * lanes), ("step", None), ("lane", lanes, "thread.x"))
        s.transform_like(nest, stages_along(s, traits.main))
        return self.vectors.finish(s, traits, digits)


def choose(problem: Problem, cpu: Cpu) -> BothWays:
    row, col = problem.traits.main
    vectors = vectors_along(problem, cpu, col, whole=True)
    rows, cols = problem.extent(row), problem.extent(col)
    splits = splits_for(1, rows * cols, rows, cpu)
    return BothWays(vectors, max(divide_up(cols, vectors.lanes), 1), splits > 1, {SPLITS: splits})
