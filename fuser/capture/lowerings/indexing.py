"""Reads and writes at indices that come from tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fuser.capture.registry import Site, Unsupported, aten, lowers
from fuser.ir.graph import Gather, Tensor, expand, lookup
from fuser.ir.index import ZERO, Expr
from fuser.ir.layout import Indices, identity
from fuser.ir.relayouts import replaced, reshape


def gather_from(
    source: Tensor, shape: Indices, indices: Sequence[Expr | Tensor], wraps: bool = False
) -> Tensor:
    """Each index is an expression in the result's axes, or a tensor that broadcasts to its shape."""
    if source.numel == ZERO:
        raise Unsupported("it indexes an empty tensor")
    tensors = {dim: expand(index, shape) for dim, index in enumerate(indices) if isinstance(index, Tensor)}
    lookups = {dim: lookup(dim, source.shape[dim], wraps) for dim in tensors}
    read = tuple(
        lookups[dim].axis.expr if isinstance(index, Tensor) else index for dim, index in enumerate(indices)
    )
    return Gather(shape, source.dtype, (source, *tensors.values()), read, tuple(lookups.values()))


@lowers(aten.embedding)
def embedding(site: Site, table: Tensor, ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return gather_from(table, site.shape, [reshape(ids, [*ids.shape, 1]), identity(site.shape)[-1]])


@lowers(aten.gather.default)
def gather(site: Site, x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    x, index = (reshape(tensor, tensor.shape or [1]) for tensor in (x, index))
    indices: list[Expr | Tensor] = list(identity(index.shape))
    indices[dim] = index
    return reshape(gather_from(x, index.shape, indices), site.shape)


@lowers(aten.index_select.default)
def index_select(site: Site, x: Tensor, dim: int, index: Tensor) -> Tensor:
    x = reshape(x, x.shape or [1])
    spread = reshape(index, [index.numel, *[1] * (x.rank - 1 - dim % x.rank)])
    return gather(site, x, dim, expand(spread, replaced(x.shape, dim, index.numel)))
