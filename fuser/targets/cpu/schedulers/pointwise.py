"""Pointwise work: each task takes a strip of one run."""

from __future__ import annotations

from dataclasses import dataclass

from fuser.schedule.problem import Problem, Traits
from fuser.schedule.schedule import Schedule
from fuser.targets.cpu.description import Cpu
from fuser.targets.cpu.schedulers.vectors import Vectors, vectors_along


@dataclass(frozen=True)
class Pointwise:
    vectors: Vectors
    name = "pointwise"

    def apply(self, traits: Traits) -> Schedule:
        s = Schedule(traits.fusion)
        digits = self.vectors.prepare(s)
        self.vectors.spread(s, digits[traits.main[0]])
        return self.vectors.finish(s, traits, digits)


def choose(problem: Problem, cpu: Cpu) -> Pointwise:
    return Pointwise(vectors_along(problem, cpu, problem.traits.main[0]))
