"""What a call costs at a size not seen before, over one at a size just seen: python -m tools.new_sizes

It runs on the CPU, on one thread. Each size is called twice, so both times include whatever the size costs
in arithmetic. The mean includes the calls that had to choose or compile a kernel; the median doesn't.
"""

from __future__ import annotations

import random
import statistics
import sys
import time
from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fuser
from fuser.report.text import table

AIM = 1.2  # for the medians
OPTIONS = {"target": "auto", "fallback": False}
Wrap = Callable[[Callable], Callable]
Step = Callable[[int], Callable[[], object]]  # from a size to a call, whose inputs are made already


def decoding(wrap: Wrap, layers: int = 4, heads: int = 3, width: int = 64) -> Step:
    weight = torch.randn(heads * width, heads * width) / 14

    @torch.no_grad()
    @wrap
    def step(x: Tensor, caches: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        grown = []
        for keys, values in zip(caches[::2], caches[1::2]):
            query = (F.rms_norm(x, x.shape[1:]) @ weight).view(1, heads, 1, width)
            grown += [torch.cat([keys, query.sin()], 2), torch.cat([values, query], 2)]
            x = x + F.scaled_dot_product_attention(query, *grown[-2:]).flatten(1)
        return x, grown

    def at(length: int) -> Callable[[], object]:
        x, caches = (
            torch.ones(1, heads * width),
            [torch.ones(1, heads, length, width) for _ in range(2 * layers)],
        )
        return lambda: step(x, caches)

    return at


def training(wrap: Wrap, width: int = 64) -> Step:
    blocks = [part for _ in range(3) for part in (nn.Linear(width, width), nn.LayerNorm(width), nn.GELU())]
    model = nn.Sequential(*blocks)
    loss = wrap(lambda x, labels: F.cross_entropy(model(x), labels))

    def at(batch: int) -> Callable[[], object]:
        x, labels = torch.randn(batch, width), torch.randint(width, (batch,))
        return lambda: loss(x, labels).backward()

    return at


def milliseconds(step: Step, sizes: Iterable[int]) -> tuple[list[float], list[float]]:
    """For each size: its first call, and its second."""
    times: tuple[list[float], list[float]] = [], []
    for size in sizes:
        for own in times:
            call, start = step(size), time.perf_counter()
            call()
            own.append(1e3 * (time.perf_counter() - start))
    return times


def main() -> int:
    """Returns 1 if the aim is missed."""
    torch.set_num_threads(1)
    cases = {
        "decoding, a growing cache": (decoding, range(10, 20), range(20, 420)),
        "training, a changing batch": (training, range(10, 20), random.Random(0).sample(range(20, 420), 400)),
    }
    rows = []
    for name, (make, warm_up, sizes) in cases.items():
        step = make(lambda fn: torch.compile(fn, backend="fuser", options=OPTIONS))
        with fuser.profile() as seen:
            milliseconds(step, warm_up)
        assert seen.launches
        new, again = milliseconds(step, sizes)
        eager = statistics.median(milliseconds(make(lambda fn: fn), sizes)[0])
        first, second = statistics.median(new), statistics.median(again)
        rows.append(
            [name, eager, first, second, first / second, statistics.mean(new) / statistics.mean(again)]
        )
    print(table([["median ms", "eager", "new size", "just seen", "ratio", "ratio of means"], *rows]))
    return int(any(row[4] > AIM for row in rows))


if __name__ == "__main__":
    sys.exit(main())
