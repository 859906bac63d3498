"""Pointwise work: one flat axis, in vectors, with a few loads in flight in each thread."""

from __future__ import annotations

from dataclasses import dataclass

from fuser.gpu import MAX_GRID, Gpu
from fuser.ir.digits import as_digit
from fuser.ir.index import ONE, Expr, divides
from fuser.schedule.problem import Problem, Traits, clamp, power_of_two_below
from fuser.schedule.schedule import Schedule
from fuser.schedule.stage import UNROLL
from fuser.schedule.tiling import stages_along, tile
from fuser.targets.cuda.schedulers.steps import (
    MIN_PEELED_ROW,
    finish,
    in_vectors,
    loads_in_flight,
    peel,
    row_vectors,
)

THREADS = 128
RELAYOUT_BYTES = 128
# So much arithmetic hides an access, and more copies of it only cost compile time and instruction cache.
MAX_OPS_PER_ACCESS = 512


@dataclass(frozen=True)
class Pointwise:
    vector: int
    unroll: int
    name = "pointwise"

    def apply(self, traits: Traits) -> Schedule:
        s, (flat,) = Schedule(traits.fusion), traits.main
        s.cheaper_arithmetic()
        nest = s.nest(flat)
        levels = ("step", self.unroll, UNROLL), *in_vectors(THREADS, self.vector)
        tile(s, nest, flat, ("block", "block.x"), *levels)
        s.transform_like(nest, stages_along(s, [flat]))
        return finish(s, traits, nest)


@dataclass(frozen=True)
class ByRows:
    """Pointwise work row by row. Vectors that straddled rows would compute a broadcast for each element."""

    width: Expr
    vector: int
    shift: Expr
    unroll: int
    name = "pointwise rows"

    def apply(self, traits: Traits) -> Schedule:
        s = Schedule(traits.fusion)
        row, col = s.cut(traits.main[0], self.width, names=("row", "col"))
        s.cheaper_arithmetic()
        nest = s.nest(row, col)
        levels = ("step", self.unroll, UNROLL), *in_vectors(THREADS, self.vector)
        tile(s, nest, peel(s, nest, col, self.shift), ("part", "block.x"), *levels)
        s.parallelize(nest, row, "block.y")
        s.transform_like(nest, stages_along(s, [row, col]))
        return finish(s, traits.in_rows(self.width), nest)


def _ragged_width(problem: Problem, vector: int) -> Expr | None:
    """The length of the long rows along which something is broadcast, if vectors don't divide it."""
    (flat,) = problem.traits.main
    for expr in problem.traits.fusion.expressions:
        for monomial in expr.terms:
            digit = as_digit(monomial[0], ONE) if monomial else None
            if digit and digit.axis == flat and not divides(vector, digit.unit):
                width = problem.value(digit.unit)
                if width >= MIN_PEELED_ROW and problem.extent(flat) // width <= MAX_GRID[1]:
                    return digit.unit
    return None


def choose(problem: Problem, gpu: Gpu) -> Pointwise | ByRows:
    traits, (flat,) = problem.traits, problem.traits.main
    ops = sum(flat in value.axes for value in traits.fusion.values)
    copies = power_of_two_below(MAX_OPS_PER_ACCESS * len(traits.full_accesses(flat)) // max(ops, 1))
    vector = min(traits.vector_width(flat), copies)
    if not traits.sides and (width := _ragged_width(problem, vector)):
        rows = traits.in_rows(width)
        vector, shift = row_vectors(Problem(rows, problem.value))
        return ByRows(width, vector, shift, loads_in_flight(rows, vector, *rows.main))
    # A pointwise kernel runs at full occupancy, so each thread needs only half the usual loads.
    unroll = max(loads_in_flight(traits, vector, flat) // 2, 1)
    # The runs of a relayout may end inside sectors, and a larger block wastes fewer of those.
    if any(len(a.index.terms) > 2 for a in traits.full_accesses(flat)):
        unroll = clamp(power_of_two_below(RELAYOUT_BYTES // max(vector * traits.loaded_bytes(flat), 1)), 1, 4)
    waves = problem.extent(flat) // (vector * gpu.sms * gpu.threads_per_sm)
    most = 1 if traits.sides else min(power_of_two_below(waves), copies // vector)
    return Pointwise(vector, min(unroll, most))
