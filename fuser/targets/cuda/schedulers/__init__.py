"""The automatic schedulers for CUDA, one a file. Heuristics see a description of a GPU, never a live one."""

from __future__ import annotations

from fuser.gpu import Gpu
from fuser.ir.summary import Summary
from fuser.schedule.problem import Heuristic, Problem
from fuser.targets.cuda.schedulers import (
    both_ways,
    columns,
    matmul,
    persistent,
    pointwise,
    rows,
    scan,
    transpose,
)

MAX_NORMALIZED_ROW = 1 << 18  # beyond this, two kernels move the same bytes on more blocks
MAX_NORMALIZED_COLUMN = 8192
MAX_KEPT_STATISTICS_ROW = 8192


def refusal(summary: Summary, gpu: Gpu) -> str | None:
    """Why no scheduler would make a good kernel of it."""
    if summary.scanned and len(summary.scanned) + len(summary.reduced) > 1:
        return "a scan shares its kernel only with pointwise work"
    if len(summary.reduced) == 2:
        if "row" in summary.needed_again or not summary.cols_are_static or summary.cols > both_ways.MAX_COLS:
            return "rows and columns are reduced together only if a row of fixed length fits in registers"
    elif "col" in summary.needed_again and summary.cols > MAX_NORMALIZED_ROW:
        return "the rows are too long for one block to reduce and then use"
    elif (
        "row" in summary.needed_again and summary.rows > MAX_NORMALIZED_COLUMN and summary.cols < 16 * gpu.sms
    ):
        return "the columns are too long and too few for one block to reduce and then use"
    return None


def choose(problem: Problem, gpu: Gpu) -> Heuristic:
    traits = problem.traits
    if traits.dot:
        return matmul.choose(problem, gpu)
    if traits.scanned:
        return scan.choose(problem)
    if not traits.reduced:
        return transpose.choose(problem, gpu) or pointwise.choose(problem, gpu)
    if len(traits.reduced) == 2:
        return both_ways.choose(problem, gpu)
    row, col = traits.main
    if row in traits.reduced:
        return columns.choose(problem, gpu)
    # The statistics of a softmax, without the softmax itself, stream. Short rows still do better in
    # registers.
    streams = problem.extent(col) > MAX_KEPT_STATISTICS_ROW and not traits.online.is_needed_again(col)
    return (
        persistent.choose(problem, gpu)
        if traits.is_needed_again(col) and not streams
        else rows.choose(problem, gpu)
    )
