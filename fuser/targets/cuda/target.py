"""The part of compiling that depends on the kind of device: scheduling, printing, and the launch's shape."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import torch

from fuser.debug.dump import dump
from fuser.debug.trace import scope
from fuser.ir.index import Variable
from fuser.ir.launch import GpuTarget, LaunchSpec, MappedTensor, Pointer, Scalar, Source, Target
from fuser.ir.summary import Summary
from fuser.lower.kernel_ir import Buffer, HostValue, Kernel
from fuser.lower.listing import listing
from fuser.lower.parameters import divider
from fuser.lower.passes import lower
from fuser.lower.verify import verify_limits
from fuser.options import Options
from fuser.schedule.problem import Heuristic, Problem
from fuser.schedule.schedule import Schedule
from fuser.schedule.stage import BLOCKS, CLUSTER, THREADS
from fuser.targets.cuda import schedulers as cuda
from fuser.targets.cuda.printer.kernel import print_cuda

_FORMATS = {
    **{torch.bool: "?", torch.uint8: "B", torch.int8: "b", torch.int16: "h"},
    **{torch.int32: "i", torch.int64: "q", torch.float32: "f", torch.float64: "d"},
}


@dataclass(frozen=True)
class Generated:
    kernel: Kernel
    source: Source


class Generator(Protocol):
    @property
    def target(self) -> Target: ...

    def refusal(self, summary: Summary) -> str | None: ...

    def choose(self, problem: Problem) -> Heuristic: ...

    def generate(self, schedule: Schedule, label: str, index_dtype: torch.dtype) -> list[Generated]: ...

    def launch_spec(self, kernel: Kernel, sizes: Mapping[Variable, int]) -> LaunchSpec: ...


class CudaGenerator:
    def __init__(self, target: GpuTarget, options: Options) -> None:
        self.target, self.options = target, options
        self._overlaps = options.overlap_launches and target.gpu.capability >= 90

    def refusal(self, summary: Summary) -> str | None:
        return cuda.refusal(summary, self.target.gpu)

    def choose(self, problem: Problem) -> Heuristic:
        return cuda.choose(problem, self.target.gpu)

    def generate(self, schedule: Schedule, label: str, index_dtype: torch.dtype) -> list[Generated]:
        with scope("lower", kernel=label):
            kernels = lower(schedule, label, index_dtype)
        dump(self.options, "kernel_ir", label, lambda: "\n".join(map(listing, kernels)))
        settings = (self.target.gpu, self.options.static_shared, self._overlaps, self.options.fma)
        with scope("print", kernel=label):
            return [Generated(kernel, Source(*print_cuda(kernel, *settings))) for kernel in kernels]

    def launch_spec(self, kernel: Kernel, sizes: Mapping[Variable, int]) -> LaunchSpec:
        verify_limits(kernel, sizes, self.target.gpu)
        x, y, z, cluster, *block = (kernel.launched(d).evaluate(sizes) for d in (*BLOCKS, CLUSTER, *THREADS))
        shared_bytes = 0 if self.options.static_shared else kernel.shared_bytes.evaluate(sizes)
        grid = (x * cluster, y, z) if all(block) else (0, 0, 0)
        threads = (max(block[0], 1), max(block[1], 1), max(block[2], 1))
        return LaunchSpec(
            grid, threads, shared_bytes, parameters(kernel, sizes), (cluster, 1, 1), self._overlaps
        )


def parameters(kernel: Kernel, sizes: Mapping[Variable, int]) -> tuple[Pointer | Scalar, ...]:
    def of_buffer(buffer: Buffer) -> Pointer | Scalar:
        if tiled := buffer.tensor_map:
            offset, *strides = (
                e.evaluate(sizes) * buffer.dtype.itemsize for e in (tiled.offset, *tiled.strides)
            )
            extents = tuple(extent.evaluate(sizes) for extent in tiled.sizes)
            return MappedTensor(offset=offset, sizes=extents, strides=tuple(strides), box=tiled.box)
        if buffer.memory == "parameter":
            return Scalar(_FORMATS[buffer.dtype])
        return Pointer(buffer.argument.fresh if buffer.argument else buffer in kernel.scratch, buffer.zeroed)

    def of_size(value: HostValue) -> Scalar:
        number = value.size.evaluate(sizes)
        if value.role != "value":
            number = divider(number, kernel.index_dtype)[value.role == "shift"]
        return Scalar(_FORMATS[kernel.index_dtype], number)

    return (*map(of_buffer, kernel.buffers), *map(of_size, kernel.scalars.values()))
