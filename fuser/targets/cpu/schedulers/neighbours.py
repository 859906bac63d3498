"""The schedules next to a scheduler's own choice, likeliest first, for the tuner to time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from fuser.schedule.problem import Heuristic, scaled
from fuser.targets.cpu.schedulers import columns, pointwise, rows, transpose


def neighbours(h: Heuristic) -> Iterator[Heuristic]:
    match h:
        case pointwise.Pointwise() | rows.Rows() | columns.Columns():
            yield from (replace(h, vectors=vectors) for vectors in scaled(h.vectors, "lanes", low=4))
            if isinstance(h, rows.Rows) and h.in_cache and h.needed_again:
                yield replace(h, in_cache=False)
            if isinstance(h, columns.Columns):
                yield from scaled(h, "width", low=h.vectors.lanes)
        case transpose.Transpose() if h.vectors.lanes > transpose.MIN_SIDE:
            yield replace(h, vectors=replace(h.vectors, lanes=h.vectors.lanes // 2))
