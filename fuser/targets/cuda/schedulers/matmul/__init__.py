"""Matrix products on tensor cores, with the work before and after them."""

from __future__ import annotations

from fuser.gpu import Gpu
from fuser.schedule.problem import Heuristic, Problem
from fuser.targets.cuda.schedulers.matmul import warpgroups, warps


def choose(problem: Problem, gpu: Gpu) -> Heuristic:
    return warpgroups.choose(problem, gpu) or warps.choose(problem, gpu)
