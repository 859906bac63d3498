"""What segmentation tells a target's schedulers about a kernel that it has in mind."""

from __future__ import annotations

from dataclasses import dataclass

import torch

PACKED_SHARE = 0.6  # an operand counts as packed if it is decoded from less than this share of its bytes


@dataclass(frozen=True)
class Summary:
    """The sets hold axis names: "row", and "col", which is inner in memory. Extents are example values.

    An axis is `needed_again` when something that has it depends on a reduction over it.
    """

    rows: int
    cols: int
    cols_are_static: bool
    reduced: frozenset[str]
    scanned: frozenset[str]
    needed_again: frozenset[str]


@dataclass(frozen=True)
class ProductSummary:
    """A matrix product, at example sizes. A quantized operand is decoded from `packed_bytes` of integers."""

    batch: int
    m: int
    n: int
    k: int
    dtype: torch.dtype
    packed_bytes: tuple[int | None, int | None]
