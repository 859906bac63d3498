"""Shapes and strides: between an index for each dimension and one flat index."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from fuser.ir.index import ONE, Axis, Expr, IntLike, Variable, as_expr, axis, product, recombine, total

Indices = tuple[Expr, ...]


def as_indices(values: Iterable[IntLike]) -> Indices:
    return tuple(map(as_expr, values))


def axes_of(shape: Sequence[Expr]) -> tuple[Axis, ...]:
    """The axes in which a tensor of this shape writes its index maps."""
    return tuple(axis(f"i{dim}", extent) for dim, extent in enumerate(shape))


def identity(shape: Sequence[Expr]) -> Indices:
    return tuple(a.expr for a in axes_of(shape))


def at(shape: Sequence[Expr], indices: Sequence[Expr]) -> dict[Variable, Expr]:
    """The substitution that evaluates the index maps of a tensor at `indices`."""
    return {a: index for a, index in zip(axes_of(shape), indices, strict=True) if a.expr != index}


def substitute_all(indices: Iterable[Expr], values: Mapping[Variable, Expr]) -> Indices:
    return tuple(index.substitute(values) for index in indices)


def dense_strides(shape: Sequence[Expr], order: Sequence[int] | None = None) -> Indices:
    """Strides with no gaps. `order` lists the dimensions from outermost to innermost."""
    strides, step = [ONE] * len(shape), ONE
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim], step = step, step * shape[dim]
    return tuple(strides)


def offset_of(indices: Sequence[Expr], strides: Sequence[Expr]) -> Expr:
    return recombine(total(index * stride for index, stride in zip(indices, strides, strict=True)))


def flatten(indices: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
    return offset_of(indices, dense_strides(shape))


def unflatten(flat: Expr, shape: Sequence[Expr], order: Sequence[int] | None = None) -> Indices:
    strides, count = dense_strides(shape, order), product(shape)
    # The outermost dimension needs no remainder, even where the simplifier can't see the range of `flat`.
    return tuple(
        flat // stride if stride * extent == count and extent != ONE else flat // stride % extent
        for stride, extent in zip(strides, shape)
    )
