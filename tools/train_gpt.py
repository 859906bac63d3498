"""Trains a small GPT in eager and through fuser, and checks that the losses agree.

    python -m tools.train_gpt [--steps 30]
    torchrun --standalone --nproc-per-node 2 -m tools.train_gpt --parallel ddp  # or fsdp

The model and the optimizer's step are both compiled, with fallback off. Without a GPU the simulator runs the
kernels, unless FUSER_TARGET says otherwise.
"""

from __future__ import annotations

import argparse
import os
import sys
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fuser

VOCABULARY, CONTEXT, WIDTH, HEADS, LAYERS, BATCH = 50, 16, 32, 2, 2, 4
TOLERANCE = 1e-3
BUCKET_BYTES = 1 << 16


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.to_heads = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH, bias=False))
        self.from_heads = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        heads = self.to_heads(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.from_heads(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = (
            nn.Embedding(VOCABULARY, WIDTH),
            nn.Parameter(torch.randn(CONTEXT, WIDTH)),
        )
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, text: Tensor) -> Tensor:
        logits = self.head(self.blocks(self.tokens(text[:, :-1]) + self.positions))
        return F.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())


@mock.patch.object(dist, "_DEFAULT_FIRST_BUCKET_BYTES", BUCKET_BYTES)  # no bucket may be smaller
def train(steps: int, parallel: str | None, device: torch.device, compiled: bool) -> Tensor:
    """The loss at each step, on texts that count upwards."""
    torch.manual_seed(0)
    model: nn.Module = Gpt().to(device)
    if parallel == "ddp":  # small buckets, so that Dynamo splits the graph between them
        model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=BUCKET_BYTES / 2**20)
    elif parallel == "fsdp":
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        for part in (*model.get_submodule("blocks").children(), model):
            fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    forward, update = model, optimizer.step
    if compiled:
        forward, update = (
            torch.compile(f, backend="fuser", options={"fallback": False}) for f in (model, update)
        )
    texts, losses = torch.Generator().manual_seed(int(os.environ.get("RANK", 0))), []
    for _ in range(steps):
        starts = torch.randint(VOCABULARY, (BATCH, 1), generator=texts)
        loss = forward(((starts + torch.arange(CONTEXT + 1)) % VOCABULARY).to(device))
        loss.backward()
        update()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--parallel", choices=("ddp", "fsdp"))
    args = parser.parse_args()
    if has_gpus := torch.cuda.device_count() >= int(os.environ.get("WORLD_SIZE", 1)):
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    else:
        os.environ.setdefault("FUSER_TARGET", "sim")
    device = torch.device("cuda" if has_gpus else "cpu")
    if args.parallel:
        dist.init_process_group("nccl" if has_gpus else "gloo")
    eager = train(args.steps, args.parallel, device, compiled=False)
    with fuser.profile() as seen:
        ours = train(args.steps, args.parallel, device, compiled=True)
    gap = float((ours / eager - 1).abs().max())
    print(
        f"loss {ours[0]:.4f} to {ours[-1]:.4f} (eager {eager[-1]:.4f}), largest relative gap {gap:.1e}, "
        f"{len(seen.launches) / args.steps:.0f} launches a step"
    )
    if args.parallel:
        dist.destroy_process_group()
    return int(not (seen.launches and gap < TOLERANCE))


if __name__ == "__main__":
    sys.exit(main())
