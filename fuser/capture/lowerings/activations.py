"""Activations and their gradients."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from fuser.capture.lowerings.pointwise import elementwise
from fuser.capture.registry import F, Site, aten, lowers
from fuser.ir import ops
from fuser.ir.graph import Tensor, apply, multiply_add, where

_TANH_SCALE, _TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715


def is_narrow(site: Site) -> bool:
    """Whether the op itself rounds its result so coarsely that approximations will do.

    Its readers have no say, since they differ between the kernels that compute it.
    """
    return site.dtype in ops.NARROW_FLOATS


def exponential(x: Tensor, narrow: bool) -> Tensor:
    return apply("approximate_exp" if narrow else "exp", x)


def _approximable(target: Any) -> Callable[[F], F]:
    """As `elementwise`, for a function that also takes `narrow`."""

    def register(function: F) -> F:
        @lowers(target)
        def lowering(site: Site, *operands: Tensor, **kwargs: Any) -> Tensor:
            return function(*map(site.widen, operands), narrow=is_narrow(site), **kwargs)

        return function

    return register


@elementwise(aten.relu)
def relu(x: Tensor) -> Tensor:
    return apply("maximum", x, 0)


@elementwise(aten.threshold_backward)
def threshold_backward(grad: Tensor, x: Tensor, threshold: Tensor) -> Tensor:
    return where(x <= threshold, 0, grad)


def _logistic(numerator: Tensor | float, x: Tensor, narrow: bool) -> Tensor:
    divisor = exponential(-x, narrow) + 1
    return numerator * apply("approximate_reciprocal", divisor) if narrow else numerator / divisor


@_approximable(aten.sigmoid)
def sigmoid(x: Tensor, *, narrow: bool = False) -> Tensor:
    return _logistic(1, x, narrow)


@elementwise(aten.sigmoid_backward)
def sigmoid_backward(grad: Tensor, y: Tensor) -> Tensor:
    return grad * (1 - y) * y


@elementwise(aten.tanh_backward)
def tanh_backward(grad: Tensor, y: Tensor) -> Tensor:
    return grad * (1 - y * y)


@_approximable(aten.silu)
def silu(x: Tensor, *, narrow: bool) -> Tensor:
    return _logistic(x, x, narrow)


@_approximable(aten.silu_backward)
def silu_backward(grad: Tensor, x: Tensor, *, narrow: bool) -> Tensor:
    gate = _logistic(1, x, narrow)
    return grad * gate * multiply_add(x, 1 - gate, 1)


def _tanh_argument(x: Tensor) -> Tensor:
    return _TANH_SCALE * multiply_add(_TANH_CUBIC, x * x * x, x)


def _twice_normal_cdf(x: Tensor, narrow: bool) -> Tensor:
    scaled = x * math.sqrt(0.5)
    return apply("approximate_one_plus_erf", scaled) if narrow else apply("erf", scaled) + 1


@_approximable(aten.gelu)
def gelu(x: Tensor, *, narrow: bool, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        # (1 + tanh(u)) / 2 is the logistic function of 2u, which takes one exponential and doesn't cancel.
        return _logistic(x, 2 * _tanh_argument(x), narrow)
    return x * 0.5 * _twice_normal_cdf(x, narrow)


@_approximable(aten.gelu_backward)
def gelu_backward(grad: Tensor, x: Tensor, *, narrow: bool, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        gate = _logistic(1, 2 * _tanh_argument(x), narrow)
        slope = multiply_add(3 * _TANH_CUBIC * x, x, 1)
        return grad * multiply_add(x * gate * (1 - gate) * (2 * _TANH_SCALE), slope, gate)
    density = exponential(x * x * -0.5, narrow) * (1 / math.sqrt(2 * math.pi))
    return grad * multiply_add(x, density, 0.5 * _twice_normal_cdf(x, narrow))
