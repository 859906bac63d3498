"""Rewrites the work on a product's operands into arithmetic on 16-bit floats, two to an instruction."""

from __future__ import annotations

import torch

from fuser.ir import ops
from fuser.ir.dag import in_order
from fuser.ir.fusion import Apply, Constant, Fusion, Value, ValueBuilder
from fuser.schedule.rewrites import Rule
from fuser.targets.cuda.schedulers.matmul.product import dot_of

# ORed with a code, these powers of two have its bits as their lowest.
_MAGIC = {torch.float16: 1024, torch.bfloat16: 128}
MAX_CODE = 127


def _as_bit_field(b: ValueBuilder, value: Value) -> tuple[Value, Value, int] | None:
    """A byte, a shift and a mask of at most MAX_CODE, if the value is `byte >> shift & mask`."""
    if not isinstance(value, Apply) or value.dtype != torch.uint8:
        return None
    first, last = value.operands[0], value.operands[-1]
    if value.op == "where":
        left, right = (_as_bit_field(b, side) for side in value.operands[1:])
        if left and right and (left[0], left[2]) == (right[0], right[2]):
            return left[0], b.apply("where", first, left[1], right[1]), left[2]
    elif value.op == "shift_right" and isinstance(last, Constant) and 0 < last.value < 8:
        return first, last, 255 >> int(last.value)
    elif value.op == "and" and isinstance(last, Constant) and last.value <= MAX_CODE:
        byte, shift, mask = _as_bit_field(b, first) or (first, b.constant(0, torch.uint8), 255)
        return byte, shift, mask & int(last.value)
    return None


def _narrow(b: ValueBuilder, value: Value, dtype: torch.dtype) -> Value | None:
    """The 16-bit value of which this is the float32 copy."""
    if isinstance(value, Constant):
        return b.constant(value.value, dtype) if ops.convert(value.value, dtype) == value.value else None
    is_widened = isinstance(value, Apply) and value.op == "cast" and value.operands[0].dtype == dtype
    return value.operands[0] if is_widened else None


def in_pairs(fusion: Fusion) -> Rule:
    operands = set(in_order(dot_of(fusion).operands))

    def rule(b: ValueBuilder, old: Value, new: Value) -> Value | None:
        dtype = new.dtype
        if old not in operands or not isinstance(new, Apply) or new.op != "cast" or dtype not in _MAGIC:
            return None
        wide = new.operands[0]
        if not isinstance(wide, Apply):
            return None
        if wide.op == "cast" and (field := _as_bit_field(b, wide.operands[0])):
            mask, offset = b.constant(field[2], torch.uint8), b.constant(-_MAGIC[dtype], dtype)
            return b.apply("narrow_decode", *field[:2], mask, offset)
        left, right = (_narrow(b, wide.operands[k], dtype) for k in (0, -1))
        if wide.op not in ("add", "sub", "mul") or not left or not right:
            return None
        sign = -1 if wide.op == "sub" else 1
        if wide.op == "mul":
            return b.apply("narrow_fma", left, right, b.constant(-0.0, dtype))
        if isinstance(left, Apply) and left.op == "narrow_decode" and isinstance(right, Constant):
            *field_operands, offset = left.operands
            assert isinstance(offset, Constant)
            # A zero point goes with the offset, while both are exact.
            moved = offset.value + sign * right.value
            if right.value % 1 == 0 and abs(moved + _MAGIC[dtype]) <= MAX_CODE:
                return b.apply("narrow_decode", *field_operands, b.constant(moved, dtype))
        return b.apply("narrow_fma", right, b.constant(float(sign), dtype), left)

    return rule
