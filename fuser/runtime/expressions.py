"""Expressions of sizes as Python, so that a call computes them without walking any IR."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any

from fuser.ir.index import Atom, BinaryAtom, Expr, IntLike, Variable


def size_names(sizes: Sequence[Variable]) -> dict[Variable, str]:
    return {size: f"s{k}" for k, size in enumerate(sizes)}


def as_python(value: IntLike, names: dict[Variable, str]) -> str:
    def show(atom: Atom) -> str:
        if not isinstance(atom, BinaryAtom):
            return names[atom]  # type: ignore[index]
        left, right = atom.left.format(show), atom.right.format(show)
        if atom.kind in ("min", "max"):
            return f"{atom.kind}({left}, {right})"
        # Only an empty tensor has a zero divisor, and nothing uses that result.
        return f"(({left}) {atom.kind} ({right}{' or 1' if atom.right.low < 1 else ''}))"

    return value.format(show) if isinstance(value, Expr) else str(value)


def evaluator(sizes: Sequence[Variable], values: Iterable[IntLike]) -> Callable[..., tuple[int, ...]]:
    """A function from the sizes to these values."""
    names = size_names(sizes)
    return _function(len(sizes), f"({''.join(f'{as_python(value, names)}, ' for value in values)})")


def predicate(sizes: Sequence[Variable], bounds: Iterable[Expr]) -> Callable[..., bool]:
    """A function of the sizes: whether no bound is negative. They are tried in order."""
    names = size_names(sizes)
    tests = [f"{as_python(bound - bound.constant, names)} >= {-bound.constant}" for bound in bounds]
    return _function(len(sizes), " and ".join(tests) or "True")


@lru_cache(maxsize=1024)
def _function(count: int, result: str) -> Callable[..., Any]:
    return eval(f"lambda {', '.join(f's{k}' for k in range(count))}: {result}", {})
