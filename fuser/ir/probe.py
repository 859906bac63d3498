"""Finds the condition under which a decision holds, by watching it being made for one call's sizes.

A heuristic is plain Python on integers. It is given `Observed` ones, which carry their expression through
arithmetic and note the outcome of each comparison:

    rows = probe(s0)            # 300
    if rows // 4 < 128: ...     # notes s0 <= 511

Any sizes that meet all the notes would take the same path, so the heuristic needn't run for them.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, cast

from fuser.ir.index import BinaryAtom, Expr, IntLike, Variable, as_expr, is_nonnegative, total

Condition = tuple[Expr, ...]  # it holds where each is at least zero


class Probe:
    """The sizes of one call. `probe(expression)` gives a value, and `condition` what was asked of such."""

    def __init__(self, values: Mapping[Variable, int]) -> None:
        self.values = dict(values)
        self._definitions: dict[Variable, Expr] = {}
        self._bounds: dict[Expr, int] = {}  # the least constant that each varying part was noted with

    def __call__(self, expr: Expr) -> int:
        return self._number(expr.substitute(self._definitions), expr.evaluate(self.values))

    def expression(self, expr: Expr) -> IntLike:
        """In the call's own sizes, and so with none that `define` has added."""
        return expression_of(self(expr))

    def define(self, variable: Variable, number: int) -> None:
        """Add a size that follows from the others, such as the number of blocks that share a reduction."""
        self._definitions[variable] = as_expr(expression_of(number))
        self.values[variable] = number.value if isinstance(number, Observed) else number

    def copy(self) -> Probe:
        twin = Probe(self.values)
        twin._definitions, twin._bounds = dict(self._definitions), dict(self._bounds)
        return twin

    @property
    def condition(self) -> Condition:
        return tuple(varying + constant for varying, constant in self._bounds.items())

    def _number(self, expr: Expr, value: int) -> int:
        return value if expr.value is not None else cast(int, Observed(self, expr, value))

    def _note(self, bound: Expr) -> None:
        if not is_nonnegative(bound):
            bound = _without_divisions(bound)
            varying = bound - bound.constant
            self._bounds[varying] = min(self._bounds.get(varying, bound.constant), bound.constant)


def _without_divisions(bound: Expr) -> Expr:
    """An equivalent one, as `s0 - 8` for `3 * (s0 // 4) - 6`, so that most notes on a size become two."""
    while True:
        factor = math.gcd(*(c for monomial, c in bound.terms.items() if monomial))
        if factor > 1:
            terms = (math.prod((a.expr for a in m), start=c // factor) for m, c in bound.terms.items())
            bound = total(terms)
        for sign in (1, -1):
            atom = ((bound - bound.constant) * sign).atom
            if isinstance(atom, BinaryAtom) and atom.kind == "//" and (divisor := atom.right.value):
                bound = atom.left * sign + bound.constant * divisor + (divisor - 1 if sign < 0 else 0)
                break
        else:
            return bound


def expression_of(number: int) -> IntLike:
    return number.expr if isinstance(number, Observed) else number


def _arithmetic(operation: Callable[[Any, Any], Any], is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: Observed, other: Any) -> Any:
        if not isinstance(other, int | Observed):
            raise TypeError(f"a size takes only integers in arithmetic and comparisons, not {other!r}")
        value = other.value if isinstance(other, Observed) else other
        pairs = (self.expr, as_expr(expression_of(cast(int, other)))), (self.value, value)
        expr, result = (operation(b, a) if is_reflected else operation(a, b) for a, b in pairs)
        return self.probe._number(expr, result)

    return method


def _is_nonnegative(number: Any) -> bool:
    if not isinstance(number, Observed):
        return number >= 0
    holds = number.value >= 0
    number.probe._note(number.expr if holds else -1 - number.expr)
    return holds


class Observed:
    """An integer that depends on the sizes. Divisors must be positive, and `int()` notes the exact value."""

    def __init__(self, probe: Probe, expr: Expr, value: int) -> None:
        self.probe, self.expr, self.value = probe, expr, value

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv), _arithmetic(operator.floordiv, True)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, True)

    def __truediv__(self, other: Any) -> NoReturn:
        raise TypeError("a size takes only integer arithmetic: use // or divide_up")

    __rtruediv__ = __truediv__

    def __rshift__(self, bits: int) -> Any:
        return self // (1 << bits)

    def __hash__(self) -> NoReturn:
        raise TypeError(
            "a scheduler's parameters hold a size, perhaps from min() or max(). Make it a plain value, as "
            "power_of_two_above does, or give it at launch, in the field `sizes`"
        )

    def __neg__(self) -> Any:
        return self * -1

    def __ge__(self, other: Any) -> bool:
        return _is_nonnegative(self - other)

    def __le__(self, other: Any) -> bool:
        return _is_nonnegative(other - self)

    def __gt__(self, other: Any) -> bool:
        return not self <= other

    def __lt__(self, other: Any) -> bool:
        return not self >= other

    def __eq__(self, other: Any) -> bool:
        return self >= other and self <= other

    def __bool__(self) -> bool:
        return self != 0

    def __int__(self) -> int:
        self.probe._note(self.expr - self.value)
        self.probe._note(self.value - self.expr)
        return self.value

    def bit_length(self) -> int:
        """Of a number that isn't negative. It notes the powers of two on either side."""
        bits = self.value.bit_length()
        self.probe._note(self.expr - (1 << bits >> 1))
        self.probe._note((1 << bits) - 1 - self.expr)
        return bits

    def __repr__(self) -> str:
        return str(self.value)
