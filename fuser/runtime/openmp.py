"""The OpenMP runtime that torch has loaded. A second pool's threads would fight it for the cores."""

from __future__ import annotations

import ctypes
import os
from dataclasses import dataclass
from pathlib import Path

import torch


@dataclass
class Pool:
    """The addresses of `GOMP_parallel` and `omp_get_thread_num`. Kernels are serial unless it is usable."""

    parallel: int = 0
    thread_number: int = 0
    is_usable: bool = False


def find_pool() -> Pool:
    """A look-up in torch's library also searches those that it was linked with."""
    for path in Path(torch.__file__).with_name("lib").glob("libtorch_cpu.*"):
        try:
            library = ctypes.CDLL(str(path))
            functions = (library.GOMP_parallel, library.omp_get_thread_num)
        except (OSError, AttributeError):
            continue
        parallel, thread_number = (
            ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions
        )
        return Pool(parallel, thread_number, torch.backends.openmp.is_available())
    return Pool()


pool = find_pool()
if hasattr(os, "register_at_fork"):  # a child has none of the pool's threads, and would wait for them forever
    os.register_at_fork(after_in_child=lambda: setattr(pool, "is_usable", False))
