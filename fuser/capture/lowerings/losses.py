"""The negative log-likelihood, which with log-softmax makes cross-entropy."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from fuser.capture.lowerings.indexing import along, gather_from
from fuser.capture.lowerings.reductions import reduce_keeping
from fuser.capture.registry import Site, aten, lowers, widen
from fuser.ir.graph import Pointwise, Tensor, apply, iota, reduce, where
from fuser.ir.index import IntLike
from fuser.ir.layout import Indices, identity
from fuser.ir.relayouts import replaced, reshape

NONE, MEAN, SUM = range(3)  # ATen's reductions


@dataclass(frozen=True, eq=False, repr=False)
class OneHot(Pointwise):
    """Zero but for one of `values` in each line along `dim`."""

    dim: int
    values: Tensor


def _classes(shape: Indices, target: Tensor, ignored: IntLike) -> tuple[int, Tensor, Tensor]:
    """The dimension of the classes. With it at length one: the targets, and which of them count."""
    dim = min(len(shape) - 1, 1)
    target = reshape(target, replaced(shape, dim, 1)).to(torch.int64)
    counts = apply("ne", target, ignored)
    return dim, where(counts, target, 0), counts


def _weighted(x: Tensor, weight: Tensor | None, target: Tensor) -> Tensor:
    return x if weight is None else x * gather_from(weight, target.shape, [target]).to(x.dtype)


@lowers(aten.nll_loss_forward, aten.nll_loss2d_forward)
def nll_loss(site: Site, x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: IntLike) -> Any:
    dim, target, counts = _classes(x.shape, target, ignored)
    picked = widen(gather_from(x, target.shape, along(target, dim)))
    losses = where(counts, _weighted(-picked, weight, target), 0)
    if reduction == NONE and x.rank > 1:
        return reshape(losses, site.shape), 0
    weights = _weighted(counts.to(losses.dtype), weight, target)
    total, total_weight = (reduce("sum", terms, range(x.rank))[0] for terms in (losses, weights))
    return total / total_weight if reduction == MEAN else total, total_weight


@lowers(aten.nll_loss_backward, aten.nll_loss2d_backward)
def nll_loss_backward(site: Site, grad: Tensor, x: Tensor, target: Tensor, weight: Any, *rest: Any) -> Tensor:
    reduction, ignored, total_weight = rest
    dim, target, counts = _classes(x.shape, target, ignored)
    grad = -widen(reshape(grad, target.shape if reduction == NONE else []))
    grad = grad / widen(total_weight) if reduction == MEAN else grad
    values = widen(where(counts, _weighted(grad, weight, target), 0).to(site.dtype))
    spread = where(apply("eq", iota(x.shape, identity(x.shape)[dim]), target), values, 0)
    return OneHot(x.shape, values.dtype, spread.operands, "where", dim, values)


def _one_hot_sums(x: Tensor, dim: int) -> Tensor | None:
    if isinstance(x, Pointwise) and x.op == "cast":
        sums = _one_hot_sums(x.operands[0], dim)
        return sums and sums.to(x.dtype)
    return x.values if isinstance(x, OneHot) and x.dim == dim % x.rank else None


@lowers(aten._log_softmax_backward_data)
def log_softmax_backward(site: Site, grad: Tensor, y: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
    """After the likelihood's gradient the sums are known, and the whole is pointwise."""
    grad = widen(grad)
    return grad - apply("exp", widen(y)) * (_one_hot_sums(grad, dim) or reduce_keeping("sum", grad, dim)[0])
