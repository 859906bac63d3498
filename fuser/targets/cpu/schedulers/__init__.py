"""The automatic schedulers for CPUs, one a file.

A block is a task, which one core runs. Its threads along x are the lanes of a vector, and its shared memory
is scratch that stays in the core's cache.
"""

from __future__ import annotations

from fuser.ir.summary import Summary
from fuser.schedule.problem import Heuristic, Problem
from fuser.targets.cpu.description import Cpu
from fuser.targets.cpu.schedulers import both_ways, columns, pointwise, rows, scan, transpose

MAX_LONE_ROW = 1 << 17
MAX_NORMALIZED_COLUMN = 4096
MIN_VECTOR_ROW = 8  # a shorter row is reduced by one lane


def refusal(summary: Summary, cpu: Cpu) -> str | None:
    """Why no scheduler would make a good kernel of it."""
    if summary.scanned and len(summary.scanned) + len(summary.reduced) > 1:
        return "a scan shares its kernel only with pointwise work"
    if len(summary.reduced) == 2:
        if "row" in summary.needed_again or not summary.cols_are_static or summary.cols > both_ways.MAX_COLS:
            return "rows and columns are reduced together only while a row of fixed length fits the cache"
    elif "col" in summary.needed_again and summary.cols > MAX_LONE_ROW and summary.rows < cpu.cores:
        return "the rows are too long and too few for one core each to reduce and then use"
    elif "row" in summary.needed_again and summary.rows > MAX_NORMALIZED_COLUMN:
        return "the columns are too long to stay in the cache between passes"
    return None


def choose(problem: Problem, cpu: Cpu) -> Heuristic:
    traits = problem.traits
    if traits.scanned:
        return scan.choose(problem, cpu)
    if not traits.reduced:
        return transpose.choose(problem, cpu) or pointwise.choose(problem, cpu)
    if len(traits.reduced) == 2:
        return both_ways.choose(problem, cpu)
    row, col = traits.main
    if row in traits.reduced:
        return columns.choose(problem, cpu, row, col)
    if problem.extent(col) < MIN_VECTOR_ROW <= problem.extent(row):
        return columns.choose(problem, cpu, col, row)
    return rows.choose(problem, cpu)
