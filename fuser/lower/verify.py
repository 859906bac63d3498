"""Rejects a kernel that a GPU couldn't launch, or that a pass has broken."""

from __future__ import annotations

import math
from collections.abc import Mapping

from fuser.errors import ScheduleError
from fuser.gpu import MAX_BLOCK, MAX_GRID, MAX_THREADS, Gpu
from fuser.ir.index import Variable, divides
from fuser.lower import kernel_ir as ir
from fuser.lower.builder import Builder
from fuser.lower.kernel_ir import Kernel
from fuser.schedule.stage import BLOCKS, CLUSTER, THREADS


def verify_structure(b: Builder) -> None:
    threads = {b.kernel.dimensions[name] for name in THREADS}
    for node in ir.walk(*b.kernel.body):
        if isinstance(node, ir.If) and node.mask.axes & threads:
            for inner in ir.walk(node):
                is_shuffle = isinstance(inner, ir.Call) and inner.op.startswith("shuffle")
                assert not is_shuffle and not isinstance(inner, ir.Barrier), (
                    "only some threads would synchronize"
                )
    for buffer in b.kernel.shared:
        assert divides(buffer.alignment, buffer.offset), f"{buffer.name} is misaligned"


def verify_limits(kernel: Kernel, sizes: Mapping[Variable, int], gpu: Gpu) -> None:
    extents = {name: kernel.launched(name).evaluate(sizes) for name in kernel.dimensions}
    limits = dict(zip((*THREADS, *BLOCKS), (*MAX_BLOCK, *MAX_GRID)))
    limits[CLUSTER] = gpu.max_cluster
    for name, limit in limits.items():
        if extents[name] > limit:
            raise ScheduleError(
                f"the axis on {name} has extent {extents[name]}, and {gpu.arch} allows {limit}"
            )
    if (threads := math.prod(extents[name] for name in THREADS)) > MAX_THREADS:
        block = " x ".join(f"{extents[name]} on {name}" for name in THREADS)
        raise ScheduleError(
            f"the axes on threads make blocks of {threads} ({block}), and the limit is {MAX_THREADS}"
        )
    if (needed := kernel.shared_bytes.evaluate(sizes)) > gpu.shared_bytes:
        buffers = ", ".join(f"{buffer.name} {buffer.nbytes.evaluate(sizes)}" for buffer in kernel.shared)
        raise ScheduleError(
            f"the shared buffers need {needed} bytes ({buffers}), and {gpu.arch} allows {gpu.shared_bytes}"
        )
