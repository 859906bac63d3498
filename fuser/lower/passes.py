"""Lowering, as one list of passes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from fuser.debug.trace import scope
from fuser.gpu import WARP
from fuser.lower import phases
from fuser.lower.builder import Builder
from fuser.lower.emit import Emitter
from fuser.lower.indexing import Indexer
from fuser.lower.kernel_ir import Buffer, Kernel
from fuser.lower.parameters import collect_parameters
from fuser.lower.verify import verify_structure
from fuser.schedule.grid import finish_in_last_block, grid_reductions
from fuser.schedule.schedule import Schedule
from fuser.schedule.stage import Stage
from fuser.targets.cpu.passes.prefetch import prefetch
from fuser.targets.cpu.passes.steady_state import split_steady_state
from fuser.targets.cpu.passes.task_memory import plan_task_memory
from fuser.targets.cpu.passes.transposes import transpose_in_registers
from fuser.targets.cuda.passes.barriers import insert_barriers
from fuser.targets.cuda.passes.interior import split_interior
from fuser.targets.cuda.passes.pipelining import pipeline
from fuser.targets.cuda.passes.vectorize import vectorize
from fuser.targets.cuda.passes.workspace import plan_workspace

Pass = Callable[[Builder], None]

GPU_PASSES: tuple[Pass, ...] = (
    pipeline,  # while one statement still fills each buffer
    split_interior,  # while vectors are still loops
    vectorize,  # early, since the widest access decides a buffer's alignment
    plan_workspace,
    insert_barriers,  # after the workspace, since reused space needs barriers too
    collect_parameters,
    verify_structure,
)

CPU_PASSES: tuple[Pass, ...] = (
    transpose_in_registers,  # first, while each square is still one loop around one statement
    prefetch,
    split_steady_state,
    plan_task_memory,
    collect_parameters,
)


def lower(
    schedule: Schedule,
    label: str,
    index_dtype: torch.dtype,
    passes: Sequence[Pass] = GPU_PASSES,
    warp: int = WARP,
) -> list[Kernel]:
    """A kernel for each launch. They share the buffers of their global scratch."""
    if grid_reductions(schedule):
        schedule = schedule.copy()
        for stage in grid_reductions(schedule):
            finish_in_last_block(schedule, stage)
    launches = phases.launches(schedule.flow)
    indexer = Indexer(schedule.flow, launches)
    buffers: dict[Stage, list[Buffer]] = {}
    kernels: list[Kernel] = []
    for launch in launches:
        b = Builder(Kernel(label if not kernels else f"{label}_finish", launch.dimensions, index_dtype, warp))
        with scope("emit"):
            b.kernel.body = b.collect(Emitter(b, indexer, launch, buffers).emit)
        for run in passes:
            with scope(run.__name__):
                run(b)
        kernels.append(b.kernel)
    return kernels
