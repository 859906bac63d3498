"""The ops that torch's own decompositions break up before lowering.

The list is explicit, because torch's core set differs from version to version.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

from torch._decomp import get_decompositions

from fuser.capture.registry import aten

_FROM_TORCH = [
    "elu",
    "elu_backward",
    "hardtanh",
    "hardtanh_backward",
    "hardsigmoid",
    "hardsigmoid_backward",
    "hardswish",
    "hardswish_backward",
    "leaky_relu",
    "leaky_relu_backward",
    "mish",
    "mish_backward",
    "softplus",
    "softplus_backward",
    "threshold",
    "slice_backward",
    "select_backward",
    "diagonal_backward",
    "tril",
    "triu",
    "nan_to_num",
]


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    return dict(get_decompositions([getattr(aten, name) for name in _FROM_TORCH if hasattr(aten, name)]))
