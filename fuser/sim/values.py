"""How values and sets of threads are represented.

The blocks that run together are the rows of a 2-D array, and their threads its columns. A register or a
mask is any array that broadcasts to that shape, so what is the same for all threads of a block, or for all
blocks, is computed once. A *lane* is an index into the flattened shape.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

WARP = 32
EVERYONE: Array = np.ones((1, 1), bool)

UNSIGNED: dict[int, np.dtype] = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}

# Floats that are narrower than float32 travel as their bits.
DTYPES: dict[str, np.dtype] = {
    "pred": np.dtype(bool),
    "f32": np.dtype("f4"),
    "f64": np.dtype("f8"),
    **{f"{kind}{8 * size}": dtype for size, dtype in UNSIGNED.items() for kind in "bu"},
    **{f"s{8 * size}": np.dtype(f"i{size}") for size in UNSIGNED},
    **dict.fromkeys(("e4m3", "e5m2"), UNSIGNED[1]),
    "f32x2": UNSIGNED[8],
    **dict.fromkeys(("f16", "bf16", "e4m3x2", "e5m2x2"), UNSIGNED[2]),
    **dict.fromkeys(("f16x2", "bf16x2", "tf32", "s16x2", "u16x2"), UNSIGNED[4]),
}

# What undefined registers, shuffles and local memory hold: NaN as any float, far out of range as an index.
POISON = 0x7FFD7FFD7FFD7FFD


def coerce(value: Array, dtype: np.dtype) -> Array:
    """Read untyped bits as `dtype`. A narrow integer is extended by its own sign, a wide one truncated."""
    if value.itemsize == dtype.itemsize:
        return value.view(dtype)
    if value.dtype.kind == "f":
        value = value.view(UNSIGNED[value.itemsize])
    return value.astype(UNSIGNED[dtype.itemsize]).view(dtype)


def constant(bits: int, dtype: np.dtype) -> Array:
    """The low bits of `bits` as a value that all threads share."""
    if dtype.kind == "b":
        return np.full((1, 1), bits != 0)
    return np.full((1, 1), bits % (1 << 8 * dtype.itemsize), UNSIGNED[dtype.itemsize]).view(dtype)


def simplify(mask: Array) -> Array | None:
    """None for an empty mask and EVERYONE for a full one, so that both can be told by identity."""
    count = np.count_nonzero(mask)
    return None if count == 0 else EVERYONE if count == mask.size else mask


def select(condition: Array, chosen: Array, otherwise: Array) -> Array:
    """`np.where` for operands of one type, which skips the copy when all threads agree."""
    mask = simplify(condition)
    return otherwise if mask is None else chosen if mask is EVERYONE else np.where(mask, chosen, otherwise)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
