"""Runs CUDA kernels on CPU tensors, in the PTX simulator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fuser.options import Options
from fuser.runtime.binaries import compile_sources
from fuser.runtime.launch import all_arguments, check_limits, watched, zeroed_positions
from fuser.runtime.target import Binary, Launch, LaunchSpec, Pointer, Source


class SimTarget:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.gpu = options.gpu

    def compile(self, sources: Sequence[Source]) -> list[Binary | Exception]:
        return compile_sources(sources, self.gpu.capability, self.options)

    def prepare(self, binary: Binary, spec: LaunchSpec) -> Launch:
        from fuser import sim  # a GPU's user never pays for this import

        check_limits(binary.name, spec, self.gpu)
        zeroed = zeroed_positions(spec)
        fresh = [
            position
            for position, item in enumerate(spec.parameters)
            if isinstance(item, Pointer) and item.fresh and not item.zeroed
        ]
        cluster: dict[str, Any] = {} if spec.cluster == (1, 1, 1) else {"cluster": spec.cluster}

        def run(args: Sequence[Any]) -> Any:
            values = all_arguments(spec, args)
            for position in zeroed:
                args[position].zero_()
            if 0 in spec.grid:
                return None
            return sim.launch(
                binary.ptx,
                binary.name,
                spec.grid,
                spec.block,
                values,
                spec.shared_bytes,
                unwritten=[values[position] for position in fresh],
                source=binary.source,
                **cluster,
            )

        return watched(run, binary.name, spec, self.options)
