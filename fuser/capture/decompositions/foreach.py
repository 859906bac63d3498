"""The `_foreach` ops of optimizers, one tensor at a time. Segmentation batches the pieces into launches."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from fuser.capture.decompositions.table import ALWAYS
from fuser.capture.registry import aten, functional_overloads

_SAME_NAME = """
abs acos add asin atan ceil clamp_max clamp_min clone cos cosh div erf erfc exp expm1 floor frac lerp lgamma
log log10 log1p log2 max mul neg pow reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan tanh trunc
"""
_ON_ONE_TENSOR: dict[str, Callable[..., torch.Tensor]] = {
    **{name: getattr(torch, name) for name in _SAME_NAME.split()},
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "addcmul": lambda x, a, b, value=1: torch.addcmul(x, a, b, value=value),
    "addcdiv": lambda x, a, b, value=1: torch.addcdiv(x, a, b, value=value),
    "norm": torch.linalg.vector_norm,
    "copy": aten.copy.default,
    "zero": torch.zeros_like,
}


def _each(function: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    def decompose(*args: Any, **kwargs: Any) -> Any:
        count = next(len(arg) for arg in args if isinstance(arg, list | tuple))
        columns = [arg if isinstance(arg, list | tuple) else [arg] * count for arg in args]
        return [function(*row, **kwargs) for row in zip(*columns, strict=True)]

    return decompose


for _name, _function in _ON_ONE_TENSOR.items():
    if _packet := getattr(torch.ops.aten, f"_foreach_{_name}", None):
        ALWAYS.update(dict.fromkeys(functional_overloads(_packet), _each(_function)))
# These take their factors in a vector on the host.
del ALWAYS[aten._foreach_addcmul.Tensor], ALWAYS[aten._foreach_addcdiv.Tensor]
