"""What a hand-written fusion may ask for. Past these, compiling or running it would seem to hang."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import lru_cache

from fuser.errors import ScheduleError
from fuser.ir.index import BinaryAtom, Expr
from fuser.ir.program import Sizes
from fuser.schedule.schedule import Schedule

MAX_OPERATIONS = 2000
MAX_RANK = 64
MAX_INDEX_TERMS = 1000
MAX_ELEMENTS = 1 << 60
MAX_SERIAL_STEPS = 1 << 30
MAX_UNROLLED = 1 << 16


def check_limit(amount: int | float, limit: int, what: str) -> None:
    if amount > limit:
        raise ScheduleError(f"a hand-written fusion is limited to {limit:,} {what}")


def check_indices(indices: Iterable[Expr]) -> None:
    """A reshape or a merge may mention its source's index twice, so chains of them grow exponentially."""
    check_limit(max(map(_terms, indices), default=0), MAX_INDEX_TERMS, "terms in an index")


@lru_cache(maxsize=4096)
def _terms(expr: Expr) -> int:
    nested = [atom for monomial in expr.terms for atom in monomial if isinstance(atom, BinaryAtom)]
    return len(expr.terms) + sum(_terms(atom.left) + _terms(atom.right) for atom in nested)


def check_schedule(schedule: Schedule) -> None:
    unrolled = sum(stage.copies for stage in schedule.stages)
    check_limit(unrolled, MAX_UNROLLED, "operations once its loops are unrolled")
    for loops in {tuple(stage.loops) for stage in schedule.stages}:
        check_indices(schedule.flow.axes.walk({loop: loop.expr for loop in loops}).values.values())


def iterations(schedule: Schedule, sizes: Sizes) -> int:
    """The most that any stage has in all, those past a ragged edge included."""
    most = 0
    for stage in schedule.stages:
        extents = {loop: loop.extent.evaluate(sizes) for loop in stage.loops}
        steps = math.prod(extents[loop] for loop in stage.serial)
        check_limit(steps, MAX_SERIAL_STEPS, f"iterations of a stage in one thread, unlike {stage}")
        most = max(most, math.prod(extents.values()))
    check_limit(most, MAX_ELEMENTS, "iterations of a stage")
    return most
