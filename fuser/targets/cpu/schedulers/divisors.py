"""On the CPU an integer division by zero is an error. A kernel finds one as it does a bad index."""

from __future__ import annotations

import torch

from fuser.ir.fusion import Apply, Check, Constant, Fusion, Index, Load, Value, ValueBuilder
from fuser.ir.index import axis
from fuser.ir.mask import ALWAYS, NEVER, Mask, all_of
from fuser.schedule.rewrites import Rule


def check_divisors(fusion: Fusion) -> Rule | None:
    # In a pad or a concatenation, a value is also computed where it isn't wanted, from loads of zero.
    wanted: dict[Value, Mask] = {}
    for value in fusion.values:
        if isinstance(value, Load):
            wanted[value] = value.mask if value.mask.axes <= value.axes else NEVER
        elif isinstance(value, Apply):
            wanted[value] = all_of(wanted[operand] for operand in value.operands)
        else:
            wanted[value] = NEVER if isinstance(value, Index) else ALWAYS

    def rule(b: ValueBuilder, old: Value, new: Value) -> Value | None:
        if not isinstance(new, Apply) or new.op not in ("quotient", "remainder"):
            return None
        (dividend, divisor), mask = new.operands, wanted[old.operands[1]]
        if mask == NEVER or (isinstance(divisor, Constant) and divisor.value):
            return None
        is_zero = b.apply("eq", divisor, b.constant(0, divisor.dtype), dtype=torch.bool)
        index = b.apply("cast", is_zero, dtype=torch.int64)  # 1 is out of range on an axis of length 1
        check = b.add(Check(torch.int64, (index,), axis("divisor", 1), False, mask, guards_division=True))
        zero = b.apply("cast", check, dtype=new.dtype)
        return b.apply(new.op, dividend, b.apply("add", divisor, zero))

    divides = any(
        isinstance(value, Apply) and value.op in ("quotient", "remainder") for value in fusion.values
    )
    return rule if divides else None
