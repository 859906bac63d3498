"""The `Generator` of native kernels for a CPU."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from fuser.debug.dump import dump
from fuser.debug.trace import scope
from fuser.ir.index import Variable
from fuser.ir.launch import LaunchSpec, Source
from fuser.ir.summary import Summary
from fuser.lower import kernel_ir as ir
from fuser.lower.listing import listing
from fuser.lower.passes import CPU_PASSES, lower
from fuser.options import Options
from fuser.schedule.problem import Heuristic, Problem
from fuser.schedule.schedule import Schedule
from fuser.targets.cpu import schedulers as cpu
from fuser.targets.cpu.description import Cpu, host_cpu
from fuser.targets.cpu.launcher import CpuLaunchSpec, CpuTarget
from fuser.targets.cpu.printer.kernel import footprint, print_llvm
from fuser.targets.cuda.target import Generated, parameters

MIN_THREADED_WORK = 1 << 17  # operations on elements; fewer take less time than waking the threads
MIN_MAPPED_BYTES = 32 << 20  # from here on, glibc never reuses freed memory


class CpuGenerator:
    def __init__(self, options: Options, described: Cpu | None = None) -> None:
        self.target, self.options = CpuTarget(described or host_cpu(), options), options

    def refusal(self, summary: Summary) -> str | None:
        return cpu.refusal(summary, self.target.cpu)

    def choose(self, problem: Problem) -> Heuristic:
        return cpu.choose(problem, self.target.cpu)

    def generate(self, schedule: Schedule, label: str, index_dtype: torch.dtype) -> list[Generated]:
        lanes = max(
            int(s.parallel["thread.x"].extent.high) if "thread.x" in s.parallel else 1
            for s in schedule.stages
        )
        with scope("lower", kernel=label):
            kernels = lower(schedule, label, index_dtype, CPU_PASSES, warp=lanes)
        dump(self.options, "kernel_ir", label, lambda: "\n".join(map(listing, kernels)))
        with scope("print", kernel=label):
            return [Generated(kernel, Source(*print_llvm(kernel, self.target.cpu))) for kernel in kernels]

    def launch_spec(self, kernel: ir.Kernel, sizes: Mapping[Variable, int]) -> LaunchSpec:
        x, y = (kernel.extent(dimension).evaluate(sizes) for dimension in ("block.x", "block.y"))
        # One thread adds into a tensor faster than several can with atomics, and in eager's order.
        accumulates = any(isinstance(node, ir.Write) and node.atomic_add for node in ir.walk(*kernel.body))
        is_large = x * y > 1 and x * y * kernel.warp * _work(kernel.body, sizes) >= MIN_THREADED_WORK
        outputs = [
            (k, b.nbytes.evaluate(sizes))
            for k, b in enumerate(kernel.buffers)
            if b.argument and b.argument.fresh
        ]
        return CpuLaunchSpec(
            (x, y, 1),
            (kernel.warp, 1, 1),
            kernel.shared_bytes.evaluate(sizes),
            parameters(kernel, sizes),
            is_threaded=is_large and not accumulates,
            streams=footprint(kernel).evaluate(sizes) > self.target.cpu.cache_bytes,
            large_outputs=tuple(output for output in outputs if output[1] >= MIN_MAPPED_BYTES),
        )


def _work(body: Sequence[ir.Statement], sizes: Mapping[Variable, int]) -> int:
    """About how many operations each lane of a task does."""
    count = 0
    for statement in body:
        if isinstance(statement, ir.Loop):
            count += statement.axis.extent.evaluate(sizes) * _work(statement.body, sizes)
        else:
            count += (
                _work(statement.body, sizes)
                if isinstance(statement, ir.If)
                else isinstance(statement, ir.Write)
            )
    return count
