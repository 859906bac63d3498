"""The negative log-likelihood, which with log-softmax makes cross-entropy."""

from __future__ import annotations

from typing import Any

import torch

from fuser.capture.lowerings.indexing import along, gather_from
from fuser.capture.registry import Site, aten, lowers, widen
from fuser.ir.graph import Tensor, apply, reduce, where
from fuser.ir.index import IntLike
from fuser.ir.relayouts import replaced, reshape

NONE, MEAN, SUM = range(3)  # ATen's reductions


def _weighted(x: Tensor, weight: Tensor | None, target: Tensor) -> Tensor:
    return x if weight is None else x * gather_from(weight, target.shape, [target]).to(x.dtype)


@lowers(aten.nll_loss_forward, aten.nll_loss2d_forward)
def nll_loss(site: Site, x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: IntLike) -> Any:
    dim = min(x.rank - 1, 1)
    target = reshape(target, replaced(x.shape, dim, 1)).to(torch.int64)
    counts = apply("ne", target, ignored)
    target = where(counts, target, 0)
    picked = widen(gather_from(x, target.shape, along(target, dim)))
    losses = where(counts, _weighted(-picked, weight, target), 0)
    if reduction == NONE and x.rank > 1:
        return reshape(losses, site.shape), 0
    weights = _weighted(counts.to(losses.dtype), weight, target)
    total, total_weight = (reduce("sum", terms, range(x.rank))[0] for terms in (losses, weights))
    return total / total_weight if reduction == MEAN else total, total_weight
