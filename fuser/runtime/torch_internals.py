"""The private parts of torch that launching needs. Its public equivalents cost more than a launch does."""

from __future__ import annotations

import torch
from torch._C._profiler import _RecordFunctionFast as profiler_range
from torch.autograd import profiler

__all__ = ["current_stream", "profiler_is_on", "profiler_range"]

# A device's index to its current stream's handle. CPU builds lack it, and never reach a call.
current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 0)


def profiler_is_on() -> bool:
    return profiler._is_profiler_enabled
