"""Integer arithmetic."""

from collections.abc import Callable

import numpy as np

from ..values import DTYPES, UNSIGNED, Array
from .rules import Action, Opcode, Unsupported, rule

INTEGERS = [f"{kind}{bits}" for kind in "su" for bits in (16, 32, 64)]
PACKED = ["s16x2", "u16x2"]

_BINARY: dict[str, np.ufunc] = {"add": np.add, "sub": np.subtract, "min": np.minimum, "max": np.maximum}


def saturate(value: Array, dtype: np.dtype) -> Array:
    """Clamp an integer to the range of another integer type."""
    source, target = np.iinfo(value.dtype), np.iinfo(dtype)
    return value.clip(max(source.min, target.min), min(source.max, target.max)).astype(dtype)


def _wide_type(type_: str) -> str:
    if type_.endswith("64"):
        raise Unsupported("there is no wider type")
    return f"{type_[0]}{2 * int(type_[1:])}"


def _high_product(a: Array, b: Array) -> Array:
    if a.itemsize < 8:
        wide = np.dtype(f"{a.dtype.kind}{2 * a.itemsize}")
        return (np.multiply(a, b, dtype=wide) >> 8 * a.itemsize).astype(a.dtype)
    x, y = a.view(np.uint64), b.view(np.uint64)
    x0, x1, y0, y1 = x & 0xFFFFFFFF, x >> 32, y & 0xFFFFFFFF, y >> 32
    middle = x1 * y0 + (x0 * y0 >> 32)
    high = x1 * y1 + (middle >> 32) + (x0 * y1 + (middle & 0xFFFFFFFF) >> 32)
    if a.dtype.kind == "i":
        high = high - y * (a < 0) - x * (b < 0)
    return high.view(a.dtype)


def _product(op: Opcode) -> tuple[Callable[[Array, Array], Array], str]:
    """The multiplication that the modifiers ask for, and the type of its result."""
    part = op.need("lo", "hi", "wide")
    if op.name.endswith("24"):
        shift = 16 if part == "hi" else 0
        return lambda a, b: ((a << 8 >> 8).astype(np.int64) * (b << 8 >> 8) >> shift).astype(a.dtype), op.type
    if part == "wide":
        wide = DTYPES[_wide_type(op.type)]
        return lambda a, b: a.astype(wide) * b.astype(wide), _wide_type(op.type)
    return np.multiply if part == "lo" else _high_product, op.type


def _with_carry(op: Opcode, terms: Callable[..., tuple[Array, Array]], count: int) -> Action:
    """The forms of add, sub and mad that read or write the carry flag, which sub uses as a borrow."""
    carry_in, carry_out, subtract = op.name.endswith("c"), bool(op.take("cc")), op.name.startswith("sub")

    def run(*values: Array) -> Array | list[Array]:
        a, b = (term.view(UNSIGNED[term.itemsize]) for term in terms(*values[:count]))
        carry = values[count] if carry_in else np.False_
        partial = a - b if subtract else a + b
        total = partial - carry if subtract else partial + carry
        overflow = (a < b) | (total > partial) if subtract else (partial < a) | (total < partial)
        return [total, overflow] if carry_out else total

    return Action(run, [op.type] * count, carry_in=carry_in, carry_out=carry_out)


@rule("add", "sub", "addc", "subc", types=INTEGERS)
def _add(op: Opcode) -> Action:
    if op.name.endswith("c") or "cc" in op.modifiers:
        return _with_carry(op, lambda a, b: (a, b), 2)
    function = _BINARY[op.name]
    if op.type == "s32" and op.take("sat"):
        return Action(lambda a, b: saturate(function(a, b, dtype=np.int64), a.dtype), [op.type] * 2)
    return Action(function, [op.type] * 2)


@rule("min", "max", types=INTEGERS)
def _extremum(op: Opcode) -> Action:
    function = _BINARY[op.name]
    if op.take("relu"):
        return Action(lambda a, b: np.maximum(function(a, b), 0), [op.type] * 2)
    return Action(function, [op.type] * 2)


@rule("add", "min", "max", types=PACKED)
def _packed(op: Opcode) -> Action:
    function, half = _BINARY[op.name], DTYPES[op.type[:3]]
    floor = 0 if op.take("relu") else np.iinfo(half).min

    def run(a: Array, b: Array) -> Array:
        low, high = (
            np.maximum(function((a >> n).astype(half), (b >> n).astype(half)), floor).astype(np.uint32)
            for n in (0, 16)
        )
        return low & 0xFFFF | high << 16

    return Action(run, [op.type] * 2)


@rule("mul", "mul24", types=INTEGERS)
def _multiply(op: Opcode) -> Action:
    return Action(_product(op)[0], [op.type] * 2)


@rule("mad", "madc", "mad24", types=INTEGERS)
def _multiply_add(op: Opcode) -> Action:
    product, result = _product(op)
    if op.name == "madc" or "cc" in op.modifiers:
        return _with_carry(op, lambda a, b, c: (product(a, b), c), 3)
    if op.type == "s32" and op.take("sat"):
        return Action(lambda a, b, c: saturate(product(a, b).astype(np.int64) + c, c.dtype), [op.type] * 3)
    return Action(lambda a, b, c: product(a, b) + c, [op.type, op.type, result])


def _quotient(a: Array, b: Array) -> Array:
    """Rounds towards zero. The ISA leaves division by zero open; GPUs give all ones."""
    divisor = b.reshape(()) if b.size == 1 else b  # NumPy is far faster with a scalar divisor
    quotient = a // divisor
    if a.dtype.kind == "i" and quotient.min() < 0:
        quotient += (quotient < 0) & (quotient * b != a)
    return quotient if b.all() else np.where(b == 0, ~np.zeros_like(b), quotient)


@rule("div", "rem", types=INTEGERS)
def _divide(op: Opcode) -> Action:
    run = _quotient if op.name == "div" else lambda a, b: a - _quotient(a, b) * b
    return Action(run, [op.type] * 2, weight=70 if op.type.endswith("64") else 18)


@rule("abs", "neg", types=INTEGERS)
def _sign(op: Opcode) -> Action:
    return Action(np.abs if op.name == "abs" else np.negative, [op.type])


@rule("sad", types=INTEGERS)
def _absolute_difference(op: Opcode) -> Action:
    return Action(lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c, [op.type] * 3)


@rule("dp4a", "dp2a", types=["s32", "u32"])
def _dot_product(op: Opcode) -> Action:
    bits = 8 if op.name == "dp4a" else 16
    first = 2 if bits == 16 and op.need("lo", "hi") == "hi" else 0

    def element(value: Array, index: int, size: int) -> Array:
        return (value << 32 - size * (index + 1) >> 32 - size).view(np.int32)

    def run(a: Array, b: Array, c: Array) -> Array:
        return sum((element(a, i, bits) * element(b, first + i, 8) for i in range(32 // bits)), c)

    return Action(run, [*op.take_types(2), "s32"])
