"""How wide an access can be proved to be."""

from __future__ import annotations

from fuser.ir.index import Axis, Expr, axis, divides


def run_length(offset: Expr, lane: Axis, limit: int) -> int:
    """The longest aligned run of adjacent elements that `lane` steps through, a power of two up to `limit`."""
    count = lane.extent.value or 1
    width = min(count & -count, limit)
    while width > 1:
        chunk, step = axis("chunk", count // width), axis("step", width)
        start = offset.substitute({lane: chunk.expr * width + step.expr}) - step.expr
        if step not in start.variables and divides(width, start):
            return width
        width //= 2
    return 1
