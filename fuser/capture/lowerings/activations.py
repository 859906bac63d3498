"""Activations and their gradients."""

from __future__ import annotations

import math

from fuser.capture.lowerings.pointwise import elementwise
from fuser.capture.registry import aten
from fuser.ir.graph import Tensor, apply, where

_TANH_SCALE, _TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715


@elementwise(aten.relu)
def relu(x: Tensor) -> Tensor:
    return apply("maximum", x, 0)


@elementwise(aten.threshold_backward)
def threshold_backward(grad: Tensor, x: Tensor, threshold: Tensor) -> Tensor:
    return where(x <= threshold, 0, grad)


def _logistic(numerator: Tensor | float, x: Tensor) -> Tensor:
    return numerator / (apply("exp", -x) + 1)


@elementwise(aten.sigmoid)
def sigmoid(x: Tensor) -> Tensor:
    return _logistic(1, x)


@elementwise(aten.sigmoid_backward)
def sigmoid_backward(grad: Tensor, y: Tensor) -> Tensor:
    return grad * (1 - y) * y


@elementwise(aten.tanh_backward)
def tanh_backward(grad: Tensor, y: Tensor) -> Tensor:
    return grad * (1 - y * y)


@elementwise(aten.silu)
def silu(x: Tensor) -> Tensor:
    return _logistic(x, x)


@elementwise(aten.silu_backward)
def silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    gate = _logistic(1, x)
    return grad * gate * (1 + x * (1 - gate))


def _tanh_argument(x: Tensor) -> Tensor:
    return _TANH_SCALE * (x + _TANH_CUBIC * (x * x * x))


def _twice_normal_cdf(x: Tensor) -> Tensor:
    return apply("erf", x * math.sqrt(0.5)) + 1


@elementwise(aten.gelu)
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    # (1 + tanh(u)) / 2 is the logistic function of 2u, which takes one exponential and doesn't cancel.
    return _logistic(x, 2 * _tanh_argument(x)) if approximate == "tanh" else x * 0.5 * _twice_normal_cdf(x)


@elementwise(aten.gelu_backward)
def gelu_backward(grad: Tensor, x: Tensor, *, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        gate = _logistic(1, 2 * _tanh_argument(x))
        return grad * (gate + x * gate * (1 - gate) * (2 * _TANH_SCALE) * (1 + 3 * _TANH_CUBIC * x * x))
    density = apply("exp", x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return grad * (0.5 * _twice_normal_cdf(x) + x * density)
