"""What a launch involves on any target: the hardware's limits before it, and the tools that watch it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from fuser.capture.torch_compat.tensors import profiler_is_on, profiler_range
from fuser.debug import trace
from fuser.debug.dump import dump
from fuser.errors import ScheduleError
from fuser.gpu import MAX_BLOCK, MAX_GRID, MAX_THREADS, Gpu
from fuser.ir.launch import Launch, LaunchSpec, Pointer, Scalar
from fuser.options import Options
from fuser.profile import active as profiles
from fuser.profile import record_launch

MAX_PARAMETERS = 4095  # 32,764 bytes, at 8 each
PORTABLE_CLUSTER = 8
MAX_CLUSTER = 16


def check_limits(name: str, spec: LaunchSpec, gpu: Gpu) -> None:
    """Say what is wrong with a launch, where the driver would only say "invalid value"."""
    cluster_size = math.prod(spec.cluster)
    if not all(0 <= size <= most for size, most in zip(spec.grid, MAX_GRID)):
        problem = f"its grid {spec.grid} is outside the limit {MAX_GRID}"
    elif not all(1 <= size <= most for size, most in zip(spec.block, MAX_BLOCK)):
        problem = f"its block {spec.block} is outside the limit {MAX_BLOCK}"
    elif math.prod(spec.block) > MAX_THREADS:
        problem = f"its block {spec.block} has more than {MAX_THREADS} threads"
    elif not 0 <= spec.shared_bytes <= gpu.shared_bytes:
        problem = f"it needs {spec.shared_bytes} bytes of shared memory, and a block has {gpu.shared_bytes}"
    elif len(spec.parameters) > MAX_PARAMETERS:
        problem = f"it has more than {MAX_PARAMETERS} parameters"
    elif cluster_size > 1 and gpu.capability < 90:
        problem = "clusters need sm_90 or later"
    elif min(spec.cluster) < 1 or cluster_size > MAX_CLUSTER:
        problem = f"its cluster {spec.cluster} must have 1 to {MAX_CLUSTER} blocks"
    elif any(size % part for size, part in zip(spec.grid, spec.cluster)):
        problem = f"its cluster {spec.cluster} doesn't divide its grid {spec.grid}"
    else:
        return
    raise ScheduleError(f"{name} can't be launched on {gpu.arch}: {problem}")


def call_parameters(spec: LaunchSpec) -> list[Pointer | Scalar]:
    """The parameters that each call brings an argument for."""
    return [item for item in spec.parameters if isinstance(item, Pointer) or item.value is None]


def zeroed_positions(spec: LaunchSpec) -> list[int]:
    return [i for i, item in enumerate(call_parameters(spec)) if isinstance(item, Pointer) and item.zeroed]


def watched(run: Callable[[Sequence[Any]], Any], name: str, spec: LaunchSpec, options: Options) -> Launch:
    """Show a launch to the tools that are on when it is called. `run` returns counters, or None."""
    if 0 in spec.grid:  # no kernel runs, so there is nothing to show
        return lambda *args: run(args)
    dumping, traces = "launch" in options.dump, trace.active

    def launch(*args: Any) -> None:
        if profiles or traces or dumping or profiler_is_on():
            launch_watched(args)
        else:
            run(args)

    def launch_watched(args: Sequence[Any]) -> None:
        dump(options, "launch", name, lambda: _describe(spec, args))
        with (
            trace.scope(name, grid=spec.grid, block=spec.block, shared_bytes=spec.shared_bytes),
            profiler_range(name) if profiler_is_on() else nullcontext(),
        ):
            counters = run(args)
        record_launch(name, counters)

    return launch


def all_arguments(spec: LaunchSpec, args: Sequence[Any]) -> list[Any]:
    """A call's arguments, with the constant scalars in their places."""
    if len(args) != len(call_parameters(spec)):
        raise TypeError(f"the launch takes {len(call_parameters(spec))} arguments, and got {len(args)}")
    rest = iter(args)
    return [
        next(rest) if isinstance(item, Pointer) or item.value is None else item.value
        for item in spec.parameters
    ]


def _describe(spec: LaunchSpec, args: Sequence[Any]) -> str:
    lines = [
        f"grid {spec.grid}, block {spec.block}, cluster {spec.cluster}, {spec.shared_bytes} shared bytes"
    ]
    for value in all_arguments(spec, args):
        if isinstance(value, torch.Tensor):
            value = f"{value.dtype}{list(value.shape)} strides {value.stride()} at {value.data_ptr():#x}"
        lines.append(f"  {value}")
    return "\n".join(lines)
