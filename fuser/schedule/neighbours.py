"""The schedules next to a scheduler's own choice, likeliest first, for `mode="max-autotune"` to time.

Each computes the same values. Whether it fits the device is checked afterwards, as for any schedule.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from fuser.schedule.problem import Heuristic, launch_sizes
from fuser.schedule.tiling import SPLITS
from fuser.targets.cpu import schedulers as cpu
from fuser.targets.cuda import schedulers as cuda
from fuser.targets.cuda.schedulers.matmul.warpgroups import Warpgroups
from fuser.targets.cuda.schedulers.matmul.warps import Warps

MAX_NEIGHBOURS = 6


def neighbours(chosen: Heuristic) -> list[Heuristic]:
    return [*_other_splits(chosen), *_other_tiles(chosen)][:MAX_NEIGHBOURS]


def _scaled(chosen: Any, field: str, low: int = 1) -> Iterator[Any]:
    """With a field doubled, and halved."""
    value = getattr(chosen, field)
    return (replace(chosen, **{field: other}) for other in (value * 2, value // 2) if other >= low)


def _other_splits(chosen: Any) -> Iterator[Heuristic]:
    """These need no other kernel, since the count is given at launch."""
    if (splits := launch_sizes(chosen).get(SPLITS, 1)) > 1:
        yield from (replace(chosen, sizes={SPLITS: other}) for other in (splits * 2, splits // 2))


def _other_tiles(h: Heuristic) -> Iterator[Heuristic]:
    match h:
        case cuda.pointwise.Pointwise():
            yield from (replace(h, unroll=unroll) for unroll in (2, 1, 4, 8) if unroll != h.unroll)
        case cuda.rows.Rows():
            yield from (*_scaled(h, "unroll"), *_scaled(h, "threads"))
        case cuda.persistent.InPasses():
            yield from (replace(h, rows=rows) for rows in _other_tiles(h.rows))  # type: ignore[arg-type]
            yield from [replace(h, in_shared=False)] * h.in_shared
        case cuda.persistent.InRegisters() | cuda.both_ways.BothWays():
            # The same row on more threads with fewer registers each, or the other way round.
            for factor in (f for f in (2, 4) if h.steps > f // 2):
                wider = replace(h, threads=h.threads * factor, steps=-(-h.steps // factor))
                if isinstance(wider, cuda.both_ways.BothWays):
                    wider = replace(wider, thread_rows=max(wider.thread_rows // factor, 1))
                yield wider
            yield from [replace(h, threads=h.threads // 2, steps=h.steps * 2)] * (h.threads > 1)
        case cuda.columns.Columns(in_registers=False):
            yield from (*_scaled(h, "unroll"), *_scaled(h, "thread_rows"))
        case cuda.columns.Columns():
            yield from _scaled(h, "threads")
        case cuda.transpose.Transpose():
            yield from (replace(h, along=h.along * 2), replace(h, across=h.across * 2))
        case Warps() | Warpgroups():
            yield from (replace(h, slots=slots) for slots in (h.slots - 1, h.slots + 1) if slots > 2)
        case cpu.pointwise.Pointwise() | cpu.rows.Rows() | cpu.columns.Columns():
            yield from (replace(h, vectors=vectors) for vectors in _scaled(h.vectors, "lanes", low=4))
            if isinstance(h, cpu.rows.Rows) and h.in_cache and h.needed_again:
                yield replace(h, in_cache=False)
            if isinstance(h, cpu.columns.Columns):
                yield from _scaled(h, "width", low=h.vectors.lanes)
        case cpu.transpose.Transpose() if h.vectors.lanes > cpu.transpose.MIN_SIDE:
            yield replace(h, vectors=replace(h.vectors, lanes=h.vectors.lanes // 2))
