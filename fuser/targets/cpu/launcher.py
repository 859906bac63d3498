"""Runs native kernels on CPU tensors."""

from __future__ import annotations

import ctypes
import math
import mmap
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from fuser.ir.launch import Binary, ByValue, Launch, LaunchSpec
from fuser.options import Options
from fuser.runtime.launch import watched
from fuser.runtime.llvm import entry_of
from fuser.runtime.packing import packer
from fuser.targets.cpu.description import CACHE_LINE, Cpu
from fuser.targets.cpu.openmp import pool
from fuser.targets.cpu.printer.entry import HEADER, Status

HUGE_PAGE = 2 << 20


class BadIndexError(IndexError, RuntimeError):
    """Eager raises the one for indexing, and the other for `gather` and `scatter`."""


class ZeroDivisorError(ZeroDivisionError, RuntimeError):
    """Eager raises a RuntimeError that is worded as this one is."""


_ERRORS = {
    Status.BAD_INDEX: (BadIndexError, "index out of range"),
    Status.ZERO_DIVISOR: (ZeroDivisorError, "ZeroDivisionError"),
    Status.NO_MEMORY: (MemoryError, "no memory for the workspace"),
}


@dataclass(frozen=True)
class CpuLaunchSpec(LaunchSpec):
    """A native kernel's launch. The grid counts tasks, the block lanes, and `shared_bytes` the workspace.

    `large_outputs` are the positions of those that are worth huge pages.
    """

    is_threaded: bool = False
    streams: bool = False
    large_outputs: tuple[int, ...] = ()


def _ask_for_huge_pages(address: int, nbytes: int) -> None:
    """A large tensor is mapped afresh, and faulting it in by small pages takes longer than any kernel."""
    start, end = -(-address // HUGE_PAGE) * HUGE_PAGE, (address + nbytes) // HUGE_PAGE * HUGE_PAGE
    _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_HUGEPAGE)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


class CpuLauncher:
    device = torch.device("cpu")

    def __init__(self, cpu: Cpu, options: Options) -> None:
        self.cpu, self.options = cpu, options

    def machine(self) -> Hashable:
        return self.cpu.name, torch.get_num_threads()

    def prepare(self, binary: Binary, spec: LaunchSpec) -> Launch:
        assert isinstance(spec, CpuLaunchSpec)
        entry, is_threaded, zeroed = entry_of(binary), spec.is_threaded, spec.zeroed_positions
        header: dict[str, Any] = {
            "threads": None,  # each call brings it
            "parallel": pool.parallel,
            "thread_number": pool.thread_number,
            "tasks": math.prod(spec.grid),
            "workspace_bytes": spec.shared_bytes,
            "tasks_along_x": spec.grid[0],
            "streaming_bits": CACHE_LINE - 1 if spec.streams else -1,
        }
        pack = packer([*(ByValue("q", header[name]) for name in HEADER), *spec.parameters], spec.sizes)
        large_outputs = spec.large_outputs if hasattr(mmap, "MADV_HUGEPAGE") else ()

        def run(args: Sequence[Any]) -> None:
            for position in zeroed:
                args[position].zero_()
            for position in large_outputs:
                _ask_for_huge_pages(args[position].data_ptr(), args[position].nbytes)
            # Always the whole pool, as in torch: OpenMP would end the threads that a smaller team leaves out.
            threads = torch.get_num_threads() if is_threaded and pool.is_usable else 1
            if status := entry(pack(threads, *args)):
                error, message = _ERRORS[Status(status)]
                raise error(f"{message}, in the kernel {binary.name}")

        return watched(run, binary.name, spec, self.options)
