"""CPU twins of cuDNN and fused attention, so that torch traces the graphs that it would on a GPU."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten

# Each attention op, and which of its results carries the seed of its dropout to the backward pass.
_SEED_POSITIONS = {"flash": 6, "efficient": 2, "cudnn": 6}


def _by_name(op: OpOverload, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    names = [formal.name.rstrip("_") for formal in op._schema.arguments]
    return dict(zip(names, args)) | kwargs


def _blank_results(op: OpOverload, args: tuple, kwargs: dict[str, Any]) -> list[Any]:
    """With the shapes and strides that torch says the CUDA kernel gives."""

    def like(x: Tensor, device: str) -> Tensor:
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)

    results = op(*tree_map_only(Tensor, partial(like, device="meta"), args), **kwargs)
    return list(tree_map_only(Tensor, lambda x: like(x, "cpu").zero_(), results))


class _Attention:
    def __init__(self, given: dict[str, Any], seed: int) -> None:
        self.query, self.groups = given["query"].float(), given["query"].shape[1] // given["key"].shape[1]
        self.key, self.value = (given[n].float().repeat_interleave(self.groups, 1) for n in ("key", "value"))
        self.scale = self.query.shape[-1] ** -0.5 if given.get("scale") is None else given["scale"]
        scores = self.query @ self.key.mT * self.scale
        if given.get("attn_bias") is not None:
            scores = scores + given["attn_bias"]
        if given.get("is_causal"):
            scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
        self.weights = scores.softmax(-1).masked_fill(scores.isneginf().all(-1, True), 0)
        rate, generator = given.get("dropout_p", 0.0), torch.Generator().manual_seed(seed)
        self.kept = (torch.rand(scores.shape, generator=generator) >= rate) / (1 - rate)

    def output(self) -> Tensor:
        return (self.weights * self.kept) @ self.value

    def gradients(self, upstream: Tensor) -> list[Tensor]:
        """Of the query, the key, the value and the bias."""
        of_weights = upstream @ self.value.mT * self.kept
        of_scores = self.weights * (of_weights - (of_weights * self.weights).sum(-1, True))
        shared = of_scores.mT @ self.query * self.scale, (self.weights * self.kept).mT @ upstream
        summed = (x.unflatten(1, (-1, self.groups)).sum(2) for x in shared)
        return [of_scores @ self.key * self.scale, *summed, of_scores]


def _attend(op: OpOverload, seed_position: int, *args: Any, **kwargs: Any) -> tuple:
    """The log-sum-exp stays zero, since the backward twin doesn't read it."""
    given, results = _by_name(op, args, kwargs), _blank_results(op, args, kwargs)
    seed = int(torch.randint(1 << 31, ())) if given.get("dropout_p") else 0
    results[0].copy_(_Attention(given, seed).output())
    results[seed_position].view(torch.int64).fill_(seed)
    return tuple(results)


def _attend_backward(op: OpOverload, *args: Any, **kwargs: Any) -> tuple:
    given, results = _by_name(op, args, kwargs), _blank_results(op, args, kwargs)
    seed = int(given["philox_seed"].view(torch.int64).flatten()[0])
    for result, gradient in zip(results, _Attention(given, seed).gradients(given["grad_out"].float())):
        if result is not None:
            result.copy_(gradient)
    return tuple(results)


def _convolve(op: OpOverload, *args: Any, **kwargs: Any) -> Tensor:
    given = _by_name(op, args, kwargs)
    geometry = (given[name] for name in ("stride", "padding", "dilation"))
    transposed = "output_padding" in given, given.get("output_padding", [0])
    return aten.convolution(given["self"], given["weight"], None, *geometry, *transposed, given["groups"])


def twins() -> dict[OpOverload, Callable[..., Any]]:
    """cuDNN's batch norm needs none: torch has a decomposition of it."""
    found: dict[OpOverload, Callable[..., Any]] = {}
    for kind, seed_position in _SEED_POSITIONS.items():
        name = f"_scaled_dot_product_{kind}_attention"
        forward, backward = getattr(aten, name).default, getattr(aten, f"{name}_backward").default
        found |= {
            forward: partial(_attend, forward, seed_position),
            backward: partial(_attend_backward, backward),
        }
    for op in aten.cudnn_convolution.default, aten.cudnn_convolution_transpose.default:
        found[op] = partial(_convolve, op)
    bilinear = 0, 0, True  # with zero padding and aligned corners: all that cuDNN samples
    found[aten.cudnn_grid_sampler.default] = lambda x, grid: aten.grid_sampler_2d(x, grid, *bilinear)
    found[aten.cudnn_grid_sampler_backward.default] = lambda x, grid, upstream: aten.grid_sampler_2d_backward(
        upstream, x, grid, *bilinear, [True, True]
    )
    # Recurrent layers and CTC ask these, and then take torch's own kernels.
    for op in (
        aten.cudnn_is_acceptable.default,
        aten._use_cudnn_ctc_loss.default,
        aten._use_cudnn_ctc_loss.Tensor,
    ):
        found[op] = lambda *args: False
    return found
