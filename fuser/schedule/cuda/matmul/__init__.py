"""Matrix products on tensor cores, with the work before and after them."""

from __future__ import annotations

from fuser.gpu import Gpu
from fuser.schedule.cuda.matmul import warpgroups, warps
from fuser.schedule.problem import Heuristic, Problem


def choose(problem: Problem, gpu: Gpu) -> Heuristic:
    return warpgroups.choose(problem, gpu) or warps.choose(problem, gpu)
