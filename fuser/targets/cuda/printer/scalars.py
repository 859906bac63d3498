"""Types, literals and scalar operations in CUDA C++."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from fuser.ir import ops
from fuser.ir.ops import Number
from fuser.schedule.stage import PAIRED_OPS

TYPES = {
    torch.bool: "bool",
    torch.uint8: "unsigned char",
    torch.int8: "signed char",
    torch.int16: "short",
    torch.int32: "int",
    torch.int64: "long long",
    torch.float32: "float",
    torch.float64: "double",
} | {dtype: ops.dtype_name(dtype) for dtype in ops.NARROW_FLOATS}

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "quotient": "/", "remainder": "%"}
_INFIX |= {"and": "&", "or": "|", "xor": "^"}
_INFIX |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_MATH_NAMES = {"round": "rint", "abs": "fabs"}


def literal(value: Number, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return "true" if value else "false"
    if dtype in ops.NARROW_FLOATS:
        is_zero = repr(float(value)) == "0.0"
        return f"{TYPES[dtype]}(0)" if is_zero else f"to_{TYPES[dtype]}({literal(value, torch.float32)})"
    if dtype.is_floating_point:
        if math.isfinite(value):
            return repr(float(value)) if dtype == torch.float64 else _float32(value)
        bits = "0x7fc00000" if math.isnan(value) else "0x7f800000" if value > 0 else "0xff800000"
        return f"{'(double)' if dtype == torch.float64 else ''}__uint_as_float({bits})"
    if dtype.itemsize < 4:
        return f"({TYPES[dtype]}){int(value)}"
    suffix = "LL" if dtype == torch.int64 else ""
    return f"({int(value) + 1}{suffix} - 1)" if value == torch.iinfo(dtype).min else f"{int(value)}{suffix}"


def _float32(value: Number) -> str:
    text = f"{float(value):.9g}"
    return text + ("f" if "." in text or "e" in text else ".0f")


def _cast(x: str, source: torch.dtype, target: torch.dtype) -> str:
    if source in ops.NARROW_FLOATS:
        return f"from_{TYPES[source]}({x})"
    if target in ops.NARROW_FLOATS:
        return f"to_{TYPES[target]}({x})"
    if source.is_floating_point and target in ops.INTEGERS and target.itemsize < 4:
        x = f"({'long long' if target == torch.uint8 else 'int'}){x}"  # wrap as eager does, not saturate
    return f"({TYPES[target]}){x}"


def _integer(op: str, args: Sequence[str], dtype: torch.dtype) -> str | None:
    """C++ widens small integers, and takes signed overflow never to happen. torch wraps."""
    own, unsigned = TYPES[dtype], "unsigned long long" if dtype == torch.int64 else "unsigned"
    if op == "not":
        return f"!{args[0]}" if dtype == torch.bool else f"({own})~{args[0]}"
    if op in ("add", "sub") and dtype == torch.int64:
        args = [f"opaque({unwrapped(arg)})" for arg in args]
    if op in ("add", "sub", "mul"):
        return f"({own})(({unsigned}){args[0]} {_INFIX[op]} {args[1]})"
    if op in ("neg", "abs"):
        negated = f"({own})(0 - ({unsigned}){args[0]})"
        absolute = f"({args[0]} < 0 ? {negated} : {args[0]})" if dtype.is_signed else args[0]
        return negated if op == "neg" else absolute
    if op in ("quotient", "remainder"):
        # A masked load gives zero. If that were a divisor, the compiler could take the mask to hold.
        return f"({own})({args[0]} {_INFIX[op]} ({args[1]} != 0 ? {args[1]} : 1))"
    if op in _INFIX and dtype.itemsize < 4:
        return f"({own})({args[0]} {_INFIX[op]} {args[1]})"
    return None


def operation(op: str, args: Sequence[str], source: torch.dtype, dtype: torch.dtype) -> str:
    """`source` is the type of the first argument, `dtype` that of the result."""
    if op == "cast":
        return _cast(args[0], source, dtype)
    if op == "bitcast":
        return f"bit_cast<{TYPES[dtype]}>({args[0]})"
    if op in PAIRED_OPS:  # a lone element, in the low half of a pair
        return f"({TYPES[dtype]}){PAIRED_OPS[op]}_{TYPES[dtype]}({', '.join(args)})"
    if op == "where":
        return f"({args[0]} ? {args[1]} : {args[2]})"
    if not dtype.is_floating_point and op not in ops.COMPARISONS and (text := _integer(op, args, dtype)):
        return text
    if op == "multiply_add":
        return f"({args[0]} * {args[1]} + {args[2]})"
    if op in _INFIX:
        return f"({args[0]} {_INFIX[op]} {args[1]})"
    if op == "neg":
        return f"(-({args[0]}))"
    if op in ops.FLOAT_ONLY or op == "abs":
        op = _MATH_NAMES.get(op, op) + ("f" if dtype == torch.float32 else "")
    return f"{op}({', '.join(map(unwrapped, args))})"


def unwrapped(text: str) -> str:
    """Without parentheses around the whole."""
    depth = 0
    for position, character in enumerate(text):
        depth += (character == "(") - (character == ")")
        if depth == 0:
            return text[1:-1] if position == len(text) - 1 and character == ")" else text
    return text
