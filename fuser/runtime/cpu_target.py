"""Runs native kernels on CPU tensors."""

from __future__ import annotations

import ctypes
import math
import mmap
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from fuser.codegen.llvm_entry import HEADER, Status
from fuser.cpu import CACHE_LINE, Cpu
from fuser.debug import trace
from fuser.options import Options
from fuser.runtime.binaries import obtain_binaries
from fuser.runtime.launch import call_parameters, watched, zeroed_positions
from fuser.runtime.llvm import Llvm, entry_of
from fuser.runtime.openmp import pool
from fuser.runtime.target import Binary, Launch, LaunchSpec, Pointer, Source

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
    """The grid counts tasks, the block lanes, and `shared_bytes` each thread's workspace.

    `large_outputs` are the positions and the bytes of those that are worth huge pages.
    """

    is_threaded: bool = False
    streams: bool = False
    large_outputs: tuple[tuple[int, int], ...] = ()


def _ask_for_huge_pages(address: int, nbytes: int) -> None:
    """A large tensor is mapped afresh, and faulting it in by small pages takes longer than any kernel."""
    start, end = -(-address // HUGE_PAGE) * HUGE_PAGE, (address + nbytes) // HUGE_PAGE * HUGE_PAGE
    _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_HUGEPAGE)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


class CpuTarget:
    def __init__(self, cpu: Cpu, options: Options) -> None:
        self.cpu, self.options = cpu, options

    def compile(self, sources: Sequence[Source]) -> list[Binary | Exception]:
        trace.follow_environment()
        return obtain_binaries(sources, Llvm(self.cpu, self.options), self.options)

    def prepare(self, binary: Binary, spec: LaunchSpec) -> Launch:
        assert isinstance(spec, CpuLaunchSpec)
        entry, is_threaded, zeroed = entry_of(binary), spec.is_threaded, zeroed_positions(spec)
        formats = ["Q" if isinstance(item, Pointer) else item.format for item in spec.parameters]
        pack = struct.Struct(
            "=" + "q" * len(HEADER) + "".join(f"{f}{8 - struct.calcsize(f)}x" for f in formats)
        ).pack
        streaming_bits = CACHE_LINE - 1 if spec.streams else -1
        header = (
            pool.parallel,
            pool.thread_number,
            math.prod(spec.grid),
            spec.shared_bytes,
            spec.grid[0],
            streaming_bits,
        )
        large_outputs = spec.large_outputs if hasattr(mmap, "MADV_HUGEPAGE") else ()
        is_pointer = [isinstance(item, Pointer) for item in call_parameters(spec)]
        sizes = [item.value for item in spec.parameters[len(is_pointer) :]]  # type: ignore[union-attr]

        def run(args: Sequence[Any]) -> None:
            for position in zeroed:
                args[position].zero_()
            # Always the whole pool, as in torch: OpenMP would end the threads that a smaller team leaves out.
            threads = torch.get_num_threads() if is_threaded and pool.is_usable else 1
            values = [arg.data_ptr() if pointer else arg for arg, pointer in zip(args, is_pointer)]
            for position, nbytes in large_outputs:
                _ask_for_huge_pages(values[position], nbytes)
            if status := entry(pack(threads, *header, *values, *sizes)):
                error, message = _ERRORS[Status(status)]
                raise error(f"{message}, in the kernel {binary.name}")

        return watched(run, binary.name, spec, self.options)
