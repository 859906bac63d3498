"""A linear layer with 4-bit or 8-bit weights, in plain PyTorch that fuser makes one kernel of."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import nn


class QuantizedLinear(nn.Module):
    """`linear` with its weights rounded to `bits`, and a scale for each `group_size` inputs of each output.

    Four-bit codes lie two to a byte, the low half first. They count from 8 if `symmetric`, and otherwise from
    each group's zero point, which follows lopsided weights more closely. Eight-bit codes are signed.
    """

    codes: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor | None

    def __init__(
        self, linear: nn.Linear, bits: int = 4, group_size: int = 128, symmetric: bool = True
    ) -> None:
        super().__init__()
        if bits not in (4, 8) or (bits == 8 and not symmetric):
            raise ValueError(
                f"weights have 4 bits, or 8 if symmetric: got bits={bits}, symmetric={symmetric}"
            )
        if group_size < 2 or group_size % 2 or linear.in_features % group_size:
            raise ValueError(
                f"group_size must be even and divide the {linear.in_features} inputs: got {group_size}"
            )
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.bits, self.group_size = bits, group_size
        dtype, groups = linear.weight.dtype, linear.weight.detach().float().unflatten(1, (-1, group_size))
        if not groups.isfinite().all():
            raise ValueError("weights must be finite to be quantized")
        low, high = groups.amin(-1, True).clamp(max=0), groups.amax(-1, True).clamp(min=0)
        spread = torch.maximum(high, -low) / (2 ** (bits - 1) - 1) if symmetric else (high - low) / 15
        scales = spread.clamp(min=torch.finfo(dtype).tiny).to(dtype)
        zeros = None if symmetric else (-low / scales).round().clamp(0, 15)
        steps = (groups / scales).round()
        if bits == 8:
            codes = steps.clamp(-127, 127).flatten(1).to(torch.int8)
        else:
            nibbles = (steps + (8 if zeros is None else zeros)).clamp(0, 15).flatten(1).to(torch.uint8)
            codes = nibbles[:, ::2] | nibbles[:, 1::2] << 4
        self.register_buffer("codes", codes)
        self.register_buffer("scales", scales.squeeze(-1))
        self.register_buffer("zeros", None if zeros is None else zeros.squeeze(-1).to(dtype))
        self.bias = None if linear.bias is None else nn.Parameter(linear.bias.detach().clone(), False)

    def dequantized(self) -> torch.Tensor:
        codes = (
            self.codes if self.bits == 8 else torch.stack((self.codes & 15, self.codes >> 4), -1).flatten(1)
        )
        steps = codes.to(self.scales.dtype).unflatten(1, (-1, self.group_size))
        if self.bits == 4:
            steps = steps - (8 if self.zeros is None else self.zeros.unsqueeze(-1))
        return (steps * self.scales.unsqueeze(-1)).flatten(1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.linear(x, self.dequantized(), self.bias)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bits={self.bits}, group_size={self.group_size}"
