"""Pointwise work: one flat axis, in vectors, with a few loads in flight in each thread."""

from __future__ import annotations

from dataclasses import dataclass

from fuser.gpu import Gpu
from fuser.schedule.cuda.tiling import finish, loads_in_flight
from fuser.schedule.problem import Problem, Traits
from fuser.schedule.rewrites import cheaper_arithmetic
from fuser.schedule.schedule import Schedule
from fuser.schedule.stage import UNROLL, VECTOR
from fuser.schedule.tiling import stages_along, tile

THREADS = 128


@dataclass(frozen=True)
class Pointwise:
    vector: int
    unroll: int
    name = "pointwise"

    def apply(self, traits: Traits) -> Schedule:
        s, (flat,) = Schedule(cheaper_arithmetic(traits.fusion)), traits.main
        nest = s.nest(flat)
        levels = ("step", self.unroll, UNROLL), ("thread", THREADS, "thread.x"), ("lane", self.vector, VECTOR)
        tile(s, nest, flat, ("block", "block.x"), *levels)
        s.transform_like(nest, stages_along(s, [flat]))
        return finish(s, traits, nest)


def choose(problem: Problem, gpu: Gpu) -> Pointwise:
    traits, (flat,) = problem.traits, problem.traits.main
    vector = traits.vector_width(flat)
    # A pointwise kernel runs at full occupancy, so each thread needs only half the usual loads.
    unroll = max(loads_in_flight(traits, vector, flat) // 2, 1)
    fills_gpu = problem.extent(flat) >= vector * unroll * gpu.sms * gpu.threads_per_sm
    return Pointwise(vector, unroll if fills_gpu and not traits.sides else 1)
