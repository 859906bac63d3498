"""What a program's generated Python does with tensors, besides launching kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch._C._dynamo.guards import _empty_strided_cpu  # type: ignore[attr-defined]

from fuser.errors import FuserError
from fuser.gpu import VECTOR_BYTES


def allocator(device: torch.device) -> Callable[..., torch.Tensor]:
    """A function of a shape, strides and a dtype."""
    if device.type == "cpu":
        return _empty_strided_cpu  # it skips the dispatcher, which takes most of a small allocation's time
    return partial(_empty_strided, device)


def _empty_strided(
    device: torch.device, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def conform(
    tensor: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...], align: bool
) -> torch.Tensor:
    """The tensor with the layout that kernels were compiled for. A library may have chosen another."""
    if tensor.shape != shape:
        raise FuserError(f"a graph that was compiled for shape {list(shape)} got {list(tensor.shape)}")
    matches = all(got == wanted for got, wanted, extent in zip(tensor.stride(), strides, shape) if extent > 1)
    if not tensor.numel() or (matches and not (align and tensor.data_ptr() % VECTOR_BYTES)):
        return tensor
    result = torch.empty_strided(shape, strides, dtype=tensor.dtype, device=tensor.device)
    once = tuple(slice(None) if stride else slice(1) for stride in strides)
    result[once].copy_(tensor[once])
    return result


def alignments(*addresses: int) -> tuple[int, ...]:
    return tuple((address | VECTOR_BYTES) & -(address | VECTOR_BYTES) for address in addresses)
