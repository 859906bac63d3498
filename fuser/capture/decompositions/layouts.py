"""Ops to whose results tracing gives other strides than eager does, when an operand isn't contiguous."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch._prims_common import suggest_memory_format
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils._pytree import tree_leaves

from fuser.capture.registry import aten, prims

Decomposition = Callable[..., Any]


def _as_pointwise(result: Tensor, a: Any, b: Any) -> Tensor | None:
    return torch.mul(a, b)


def _format_kept_on_cpu(result: Tensor, x: Tensor, *rest: Any) -> Tensor | None:
    return torch.empty_like(result, memory_format=suggest_memory_format(x)) if x.is_cpu else None


def _as_rolled(result: Tensor, x: Tensor, shifts: Any, dims: Any = ()) -> Tensor | None:
    return _format_kept_on_cpu(result, x) if dims else None


def _contiguous_on_cpu(result: Tensor, *args: Any) -> Tensor | None:
    return result if result.is_cpu else None


# From the contiguous result and the arguments: a tensor with eager's strides, or None if tracing's are right.
_MODELS: dict[Any, Callable[..., Tensor | None]] = {
    aten.copysign.Tensor: _as_pointwise,
    aten.div.Tensor_mode: _as_pointwise,
    aten.floor_divide.default: _as_pointwise,
    aten.native_group_norm.default: _format_kept_on_cpu,
    aten.channel_shuffle.default: _format_kept_on_cpu,
    aten.reflection_pad3d.default: _format_kept_on_cpu,
    aten.replication_pad3d.default: _format_kept_on_cpu,
    aten.log_sigmoid_forward.default: _contiguous_on_cpu,
    aten.nll_loss2d_forward.default: _contiguous_on_cpu,
    aten.roll.default: _as_rolled,
}


def _corrected(op: Any, otherwise: Decomposition | None) -> Decomposition:
    def decompose(*args: Any, **kwargs: Any) -> Any:
        def on_contiguous() -> Any:
            return op(*(x.contiguous() if isinstance(x, Tensor) else x for x in args), **kwargs)

        model = None
        if not all(x.is_contiguous() for x in args if isinstance(x, Tensor)):
            with disable_proxy_modes_tracing():
                model = _MODELS[op](tree_leaves(on_contiguous())[0], *args)
        if model is None:
            return otherwise(*args, **kwargs) if otherwise else NotImplemented
        first, *rest = tree_leaves(on_contiguous())
        first = prims.copy_strided(first, model.stride())
        return (first, *rest) if rest else first

    return decompose


def corrections(module: fx.GraphModule, others: dict[Any, Decomposition]) -> dict[Any, Decomposition]:
    """Empty where Dynamo may have built on the traced strides: in an explicit view, or a returned one."""
    results = [node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes]
    if any(isinstance(x, Tensor) and x._is_view() for x in results):
        return {}
    if any(word in str(node.target) for node in module.graph.nodes for word in ("view", "as_strided")):
        return {}
    return {op: _corrected(op, others.get(op)) for op in _MODELS}
