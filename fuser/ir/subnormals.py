"""Compiling with subnormal numbers intact, whatever the calling thread's floating-point mode."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def keeping_subnormals() -> Iterator[None]:
    """Suspends `torch.set_flush_denormal(True)`, since compiled code outlives it.

    Python's own arithmetic, `repr` and the compilers all follow that mode, and new threads inherit it.
    """
    flushes = sys.float_info.min / 2 == 0
    if flushes:
        torch.set_flush_denormal(False)
    try:
        yield
    finally:
        if flushes:
            torch.set_flush_denormal(True)
