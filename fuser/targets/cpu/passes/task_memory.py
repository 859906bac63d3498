"""Places a task's large buffers in a workspace on the heap: a thread's stack may be small."""

from __future__ import annotations

from fuser.ir.index import ONE, ceil_div
from fuser.lower import kernel_ir as ir
from fuser.lower.builder import Builder
from fuser.targets.cpu.description import CACHE_LINE

MAX_STACK_BYTES = 4096  # for each buffer
MAX_FRAME_BYTES = 128 << 10  # for all that are arrays


def plan_task_memory(b: Builder) -> None:
    kernel, frame = b.kernel, 0.0
    for buffer in dict.fromkeys(
        node.buffer for node in ir.walk(*kernel.body) if isinstance(node, ir.Declare)
    ):
        nbytes = buffer.nbytes * (kernel.warp if buffer.memory == "local" else 1)
        if buffer.memory == "global" or (buffer.memory == "local" and buffer.size == ONE):
            continue
        if nbytes.high <= min(MAX_STACK_BYTES, MAX_FRAME_BYTES - frame):
            frame += nbytes.high
        else:
            buffer.offset = kernel.shared_bytes
            kernel.shared.append(buffer)
            # One line more, so that rows whose length is a power of two fall into different cache sets.
            kernel.shared_bytes += (ceil_div(nbytes, CACHE_LINE) + 1) * CACHE_LINE
