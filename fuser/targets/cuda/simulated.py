"""Runs CUDA kernels on CPU tensors, in the PTX simulator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fuser import sim
from fuser.cache.binaries import compile_sources
from fuser.ir.launch import Binary, Launch, LaunchSpec, MappedTensor, Pointer, Source
from fuser.options import Options
from fuser.runtime.launch import all_arguments, check_limits, watched, zeroed_positions
from fuser.sim.tensor_maps import TensorMap


def _realigning(run: Callable[[Sequence[Any]], Any]) -> Callable[[Sequence[Any]], Any]:
    """A tensor that is mapped from a file may start in the middle of a word, as none on a GPU does."""

    def run_on_copies(args: Sequence[Any]) -> Any:
        odd = [x for x in args if isinstance(x, torch.Tensor) and x.data_ptr() % x.element_size()]
        if not odd:
            return run(args)
        storages = {x.untyped_storage() for x in odd}
        copies = {storage: storage.clone() for storage in storages}
        moved = {
            id(x): x.new_empty(0).set_(copies[x.untyped_storage()], x.storage_offset(), x.shape, x.stride())
            for x in odd
        }
        counters = run([moved.get(id(x), x) for x in args])
        for storage, copy in copies.items():
            old, new = (torch.empty(0, dtype=torch.uint8).set_(s) for s in (storage, copy))
            if not torch.equal(old, new):  # the file may be read-only
                old.copy_(new)
        return counters

    return run_on_copies


class SimTarget:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.gpu = options.gpu

    def compile(self, sources: Sequence[Source]) -> list[Binary | Exception]:
        return compile_sources(sources, self.gpu.capability, self.options)

    def prepare(self, binary: Binary, spec: LaunchSpec) -> Launch:
        check_limits(binary.name, spec, self.gpu)
        zeroed = zeroed_positions(spec)
        fresh = [
            position
            for position, item in enumerate(spec.parameters)
            if isinstance(item, Pointer) and item.fresh and not item.zeroed
        ]
        maps = {k: item for k, item in enumerate(spec.parameters) if isinstance(item, MappedTensor)}
        cluster: dict[str, Any] = {} if spec.cluster == (1, 1, 1) else {"cluster": spec.cluster}

        def run(args: Sequence[Any]) -> Any:
            values = all_arguments(spec, args)
            for position in zeroed:
                args[position].zero_()
            if 0 in spec.grid:
                return None
            mapped = [values[position] for position in maps]
            for position, item in maps.items():
                address = values[position].data_ptr() + item.offset
                values[position] = bytes(TensorMap(address, 2, item.sizes, item.strides, item.box, 128))
            return sim.launch(
                binary.ptx,
                binary.name,
                spec.grid,
                spec.block,
                values,
                spec.shared_bytes,
                unwritten=[values[position] for position in fresh],
                source=binary.source,
                buffers=mapped,
                **cluster,
            )

        return watched(_realigning(run), binary.name, spec, self.options)
