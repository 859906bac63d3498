"""Softmax in parts, so that backward can keep the logits and two numbers a row in place of the result."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fuser.capture.decompositions.table import FOR_TRAINING, decomposes
from fuser.capture.registry import aten
from fuser.ir import ops


@decomposes(aten._log_softmax, into=FOR_TRAINING)
def log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Any:
    if not x.is_floating_point() or 0 in x.shape:
        return NotImplemented
    x = x.to(ops.compute_dtype(x.dtype))
    shifted = x - x.amax(dim, keepdim=True)
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


@decomposes(aten._softmax, into=FOR_TRAINING)
def softmax(x: Tensor, dim: int, half_to_float: bool) -> Any:
    if not x.is_floating_point() or 0 in x.shape:
        return NotImplemented
    x = x.to(ops.compute_dtype(x.dtype))
    weights = (x - x.amax(dim, keepdim=True)).exp()
    return weights * weights.sum(dim, keepdim=True).reciprocal()


@decomposes(aten.nll_loss_backward, aten.nll_loss2d_backward)
def nll_loss_backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int, total_weight: Tensor
) -> Tensor:
    """The op takes the log-probabilities only for their shape, which would have them saved."""
    dim, wide = min(x.dim() - 1, 1), ops.compute_dtype(x.dtype)
    column = [1 if k == dim else extent for k, extent in enumerate(x.shape)]
    target, grad = target.reshape(column).long(), -grad.to(wide).reshape(column if reduction == 0 else [])
    counts = target != ignored
    if reduction == 1:
        grad = grad / total_weight
    if weight is not None:
        grad = grad * weight[target * counts]
    classes = torch.arange(x.shape[dim], device=x.device).view(-1, *[1] * (x.dim() - 1 - dim))
    return torch.where(classes == target, torch.where(counts, grad, 0).to(x.dtype), 0)
