"""`python -m fuser demo`: fuse a transformer block, on the GPU if there is one and else in the simulator."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fuser
from fuser.errors import FuserError
from fuser.runtime import driver

TOLERANCE = 1e-4


class Block(nn.Module):
    """A decoder block, with its attention written out so that there is more to fuse."""

    def __init__(self, width: int = 256, heads: int = 4) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.RMSNorm(width)
        self.qkv, self.project = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.widen, self.narrow = nn.Linear(width, 8 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        position = torch.arange(x.shape[1], device=x.device)
        scores = q @ k.mT * q.shape[-1] ** -0.5
        weights = scores.masked_fill(position > position[:, None], -torch.inf).softmax(-1)
        x = x + self.project((weights @ v).transpose(1, 2).flatten(2))
        gate, up = self.widen(self.norm2(x)).chunk(2, -1)
        return x + self.narrow(F.silu(gate) * up)


@torch.no_grad()
def main() -> None:
    if torch.cuda.is_available() and torch.version.cuda:
        device, target, gpu = "cuda:0", "auto", driver.device(0).gpu
        print(f"Fusing a transformer block on {driver.device(0).name}.\n")
    else:
        device, target, gpu = "cpu", "sim", None
        print("Fusing a transformer block. There is no GPU, so its CUDA kernels run in the simulator.\n")
    torch.manual_seed(0)
    block, x = Block().to(device), torch.randn(4, 128, 256, device=device)
    print(fuser.explain(block, x, arch=gpu))

    with fuser.profile() as seen:
        fused = torch.compile(block, backend="fuser", options={"target": target})(x)
    error = (fused - block(x)).abs().max().item()
    print(f"\n{len(seen.launches)} generated kernels ran. Largest error against eager: {error:.1e}")
    if not error <= TOLERANCE:
        raise FuserError(f"the result should be within {TOLERANCE} of eager's. Please report this")
