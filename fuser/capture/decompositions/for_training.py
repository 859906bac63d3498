"""Softmax in parts, so that backward can keep the logits and two numbers a row in place of the result."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from fuser.capture.decompositions.table import FOR_TRAINING, decomposes
from fuser.capture.registry import aten
from fuser.ir import ops


@decomposes(aten._log_softmax, into=FOR_TRAINING)
def log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Any:
    if not x.is_floating_point() or guard_or_false(x.numel() == 0):
        return NotImplemented
    x = x.to(ops.compute_dtype(x.dtype))
    shifted = x - x.amax(dim, keepdim=True)
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


@decomposes(aten._softmax, into=FOR_TRAINING)
def softmax(x: Tensor, dim: int, half_to_float: bool) -> Any:
    if not x.is_floating_point() or guard_or_false(x.numel() == 0):
        return NotImplemented
    x = x.to(ops.compute_dtype(x.dtype))
    weights = (x - x.amax(dim, keepdim=True)).exp()
    return weights * weights.sum(dim, keepdim=True).reciprocal()


def _without_probabilities(op: Any) -> None:
    @decomposes(op, into=FOR_TRAINING)
    def nll_loss_backward(grad: Tensor, x: Tensor, *rest: Any) -> Any:
        """The op takes the log-probabilities only for their shape, which would have them saved."""
        if all(
            guard_or_false(stride == 0) or guard_or_false(extent == 1)
            for stride, extent in zip(x.stride(), x.shape)
        ):
            return NotImplemented
        return op(grad, torch.zeros((), dtype=x.dtype, device=x.device).expand(x.shape), *rest)


_without_probabilities(aten.nll_loss_backward.default)
_without_probabilities(aten.nll_loss2d_backward.default)
