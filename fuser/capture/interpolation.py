"""Interpolation by a scale factor that eager rounds, and torch's decomposition doesn't.

torch decomposes it before a backend's table is asked, so the factor is corrected in Dynamo's graph.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from fuser.capture.torch_compat.tracing import hint

_SIGNATURE = inspect.signature(F.interpolate)


def correct_scale_factors(module: fx.GraphModule) -> None:
    for graph in (part for part in module.modules() if isinstance(part, fx.GraphModule)):
        nodes = graph.graph.find_nodes(op="call_function", target=F.interpolate)
        for node in nodes:
            node.target = _interpolate
        if nodes:
            graph.recompile()


def _interpolate(*args: Any, **kwargs: Any) -> torch.Tensor:
    given = _SIGNATURE.bind(*args, **kwargs).arguments
    x, scales = given["input"], given.get("scale_factor")
    if scales is not None and not given.get("recompute_scale_factor") and not given.get("antialias"):
        scales = scales if isinstance(scales, Sequence) else [scales] * (x.dim() - 2)
        given["scale_factor"] = _as_eager_takes(x, given.get("mode", "nearest"), scales)
    result = F.interpolate(**given)
    if x.dim() == 5 and _is_channels_last(x) and not x.is_contiguous():
        return result.contiguous(memory_format=torch.channels_last_3d)  # torch 2.11 traces it as contiguous
    return result


def _is_channels_last(x: torch.Tensor) -> bool:
    return x.movedim(1, -1).is_contiguous()


def _as_eager_takes(x: torch.Tensor, mode: str, scales: Sequence[float]) -> list[float]:
    """Some of eager's kernels copy a dimension whose length stays, or repeat one whose length doubles."""
    if not any(1 < hint(scale) < 3 and hint(scale) != 2 for scale in scales):
        return [*scales]
    old, new = x.shape[2:], [math.floor(n * scale) for n, scale in zip(x.shape[2:], scales)]
    if mode == "nearest" and x.is_cpu:
        has_vectors = x.dim() > 3 and x.shape[1] > 3 and _is_channels_last(x)
        whole: tuple[int, ...] = (1, 2) if has_vectors or (x.dim() == 4 and sum(new) <= 128) else ()
    elif mode in ("nearest", "nearest-exact"):
        whole = (1,) if x.dim() == 4 and not x.is_cpu else ()
    elif x.is_cpu:
        whole = (1,) if mode.endswith("linear") else ()
    else:
        whole = (1,) if mode != "area" and [*old] == new else ()
    return [next((float(k) for k in whole if m == k * n), scale) for n, m, scale in zip(old, new, scales)]
