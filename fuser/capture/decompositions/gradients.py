"""Gradients where torch's own decompositions differ from eager's kernels, as at NaN."""

from __future__ import annotations

import torch
from torch import Tensor

from fuser.capture.decompositions.table import decomposes
from fuser.capture.registry import aten
from fuser.ir import ops

MEAN = 1  # of ATen's reductions


def _wide(*tensors: Tensor) -> list[Tensor]:
    return [x.to(ops.compute_dtype(x.dtype)) for x in tensors]


def _at_least(x: Tensor, bound: float) -> Tensor:
    """The test for a function's upper branch. NaN passes it in eager on a GPU, and fails it on the CPU."""
    return x >= bound if x.is_cpu else ~(x < bound)


def _above(x: Tensor, bound: float) -> Tensor:
    return x > bound if x.is_cpu else ~(x <= bound)


@decomposes(aten.elu_backward)
def elu_backward(
    grad: Tensor, alpha: float, scale: float, input_scale: float, is_result: bool, x: Tensor
) -> Tensor:
    grad, x = _wide(grad, x)
    slope = x + alpha * scale if is_result else alpha * scale * (x * input_scale).exp()
    return torch.where(_above(x, 0), grad * scale, grad * input_scale * slope)


@decomposes(aten.hardswish_backward)
def hardswish_backward(grad: Tensor, x: Tensor) -> Tensor:
    grad, x = _wide(grad, x)
    return torch.where(x <= -3, 0, torch.where(_at_least(x, 3), grad, grad * (x / 3 + 0.5)))


@decomposes(aten.hardtanh_backward)
def hardtanh_backward(grad: Tensor, x: Tensor, low: float, high: float) -> Tensor:
    [x] = _wide(x)
    return torch.where(_above(x, low) & ~(x >= high), grad, 0)


@decomposes(aten.log_sigmoid_backward)
def log_sigmoid_backward(grad: Tensor, x: Tensor, buffer: Tensor) -> Tensor:
    """torch's asks whether the buffer is empty, which a size from data can't answer."""
    wide_grad, x = _wide(grad, x)
    return (wide_grad * torch.sigmoid(-x)).to(grad.dtype)


@decomposes(aten.smooth_l1_loss_backward)
def smooth_l1_loss_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float) -> Tensor:
    grad, x, target = _wide(grad, x, target)
    error = x - target
    slope = torch.where(error.abs() >= beta, error.sign(), error / beta)
    return grad * slope / x.numel() if reduction == MEAN else grad * slope


@decomposes(aten.soft_margin_loss_backward)
def soft_margin_loss_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    grad, x, target = _wide(grad, x, target)
    odds = (-target * x).exp()
    slope = -target * odds / (odds + 1)
    return grad * slope / x.numel() if reduction == MEAN else grad * slope
