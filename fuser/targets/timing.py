"""How long a call keeps its device busy."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import torch

from fuser.capture.torch_compat.tensors import keep_gpu_busy

CYCLES_PER_SECOND = 2e9  # no GPU's clock is much faster


def median_seconds(
    run: Callable[[], object], device: torch.device, calls: int = 10, repeats: int = 7
) -> float:
    """For one call, from `repeats` batches of `calls`. Call `run` once beforehand if it has to compile."""
    on_host = _on_host(run, calls)  # also the warm-up
    if device.type != "cuda":
        return statistics.median(_on_host(run, calls) for _ in range(repeats)) / calls
    with torch.cuda.device(device):
        return statistics.median(_on_gpu(run, calls, on_host) for _ in range(repeats)) / calls


def is_capturing(device: torch.device) -> bool:
    """Nothing can be timed while a CUDA graph is being captured."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _on_host(run: Callable[[], object], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return time.perf_counter() - start


def _on_gpu(run: Callable[[], object], calls: int, host_seconds: float) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # The GPU spins while the host queues the batch, so that the host's overhead isn't timed.
    keep_gpu_busy(int(min(2 * host_seconds, 0.05) * CYCLES_PER_SECOND))
    start.record()
    _on_host(run, calls)
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3
