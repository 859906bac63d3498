"""Pointwise work whose tensors disagree on the innermost axis: the odd ones move in squares of vectors."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

from fuser.ir.digits import Digit
from fuser.ir.fusion import Load, Store
from fuser.ir.index import ONE, by_index, divides
from fuser.schedule.problem import Problem, Traits, power_of_two_above
from fuser.schedule.schedule import Schedule
from fuser.schedule.tiling import contiguous_digit, stages_along, tile
from fuser.targets.cpu.description import Cpu
from fuser.targets.cpu.schedulers.vectors import Vectors, even_steps, merged, vectors_along

TILE_ALONG, TILE_ACROSS = 128, 256
MIN_SIDE = 4


@dataclass(frozen=True)
class Transpose:
    vectors: Vectors
    digit: Digit
    name = "transpose"

    def apply(self, traits: Traits) -> Schedule:
        digit, side = self.digit, self.vectors.lanes
        s = Schedule(traits.fusion)
        digits = self.vectors.prepare(s, digit.unit * digit.base, digit.unit)
        own = digits[digit.axis]
        across = own[0] if digit.unit * digit.base == digit.axis.extent else own[1]
        nest = s.nest(*own)
        levels = ("square", even_steps(across, side, TILE_ACROSS), None), ("line", side, None)
        band, square, line = tile(s, nest, across, ("band", None), *levels)
        strip, step, _ = self.vectors.strips(s, nest, [a for a in own if a != across], TILE_ALONG)
        s.parallelize(nest, merged(s, nest, [band, strip]), "block.x")
        s.reorder(nest, square, step, line)
        odd = [
            stage
            for stage in s.stages
            if isinstance(stage.value, Load | Store)
            and {across, own[-1]} <= stage.value.axes
            and by_index(stage.value.index).get((across,)) == ONE
        ]
        held = [s.cache_write(stage) if stage.is_store else stage for stage in odd]
        s.transform_like(nest, stages_along(s, own))
        for stage in odd:
            s.unroll(stage, line)
        return self.vectors.finish(s, traits, digits, held)


def choose(problem: Problem, cpu: Cpu) -> Transpose | None:
    traits, (flat,) = problem.traits, problem.traits.main
    large = [
        a for a in traits.full_accesses(flat) if 4 * problem.value(a.argument.span) >= problem.extent(flat)
    ]
    digits = Counter(d for access in large if (d := contiguous_digit(access, flat)))
    if not digits or traits.works_in_place:
        return None
    digit, vectors = digits.most_common(1)[0][0], vectors_along(problem, cpu, flat)
    run = vectors.runs[0][1]
    shortest = min(problem.value(run), problem.value(digit.base))
    if shortest < MIN_SIDE or not divides(run, digit.unit):
        return None
    return Transpose(replace(vectors, lanes=min(cpu.lanes, power_of_two_above(shortest))), digit)
