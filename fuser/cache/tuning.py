"""`mode="max-autotune"`: a kernel's first launch times a few schedules, and the fastest is kept on disk."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.hub import tqdm  # tqdm itself if that is installed, and else a bare percentage

from fuser.cache.disk import disk_cache
from fuser.cache.variants import SizedVariant, compile_variants
from fuser.debug.dump import dump
from fuser.debug.trace import scope
from fuser.errors import ScheduleError
from fuser.forks import new_lock
from fuser.gpu import VECTOR_BYTES
from fuser.ir.fusion import Load
from fuser.ir.launch import Launch
from fuser.options import Options
from fuser.targets.cpu.description import host_cpu
from fuser.targets.cuda.simulated import SimTarget
from fuser.targets.timing import median_seconds

MIN_GAIN = 0.97  # a smaller difference is noise, and the scheduler's own choice stays
_timing = new_lock()


def prepare(default: SizedVariant, device: torch.device, options: Options) -> Launch:
    """`default.prepare`, or a launch that first looks for a faster schedule if it has alternatives."""
    fusion = default.variant.fusion
    loaded = {access.argument for access in fusion.accesses if isinstance(access, Load)}
    # Integers that are updated over and over might be indices, and leave their range.
    counts = any(store.argument in loaded and not store.dtype.is_floating_point for store in fusion.stores)
    if not default.alternatives or counts or isinstance(default.variant.generator.target, SimTarget):
        return default.prepare(device)
    return _Tuner(default, device, options)


class _Tuner:
    def __init__(self, default: SizedVariant, device: torch.device, options: Options) -> None:
        self.default, self.device, self.options = default, device, options
        self.candidates: list[Callable[[], SizedVariant]] = [lambda: default, *default.alternatives]
        self.disk, self.key = disk_cache(options.cache_dir, options.cache_mib), self._key()
        kept = self.disk.read(self.key)
        self.winner = self._launches([int(kept)]).get(int(kept)) if kept else None
        self.untuned = default.prepare(device)

    def _key(self) -> str:
        """Sizes within a factor of two share a verdict, so that dynamic shapes aren't each timed."""
        on_gpu = self.device.type == "cuda"
        machine = (
            torch.cuda.get_device_name(self.device) if on_gpu else (host_cpu().name, torch.get_num_threads())
        )
        fusion, sizes = self.default.variant.fusion, self.default.sizes
        extents = [axis.extent.evaluate(sizes).bit_length() for axis in fusion.axes]
        sources = [binary.source for binary in self.default.variant.binaries]
        flags = self.options.fma, self.options.opt_level
        return hashlib.sha256(
            repr((machine, extents, sources, flags, len(self.candidates))).encode()
        ).hexdigest()

    def __call__(self, *args: Any) -> None:
        if self.winner is None and not (self.device.type == "cuda" and _is_capturing(self.device)):
            with _timing, scope("autotune"):
                self.winner = self.winner or self._tune(args)
        (self.winner or self.untuned)(*args)

    def _launches(self, numbers: Sequence[int]) -> dict[int, Launch]:
        """Those of the candidates that compile and fit the device."""
        legal, launches = {}, {}
        for number in numbers:
            with suppress(ScheduleError):
                (sized := self.candidates[number]()).specs()
                legal[number] = sized
        compile_variants([sized.variant for sized in legal.values()])
        for number, sized in legal.items():
            if not sized.variant.error:
                with suppress(ScheduleError):
                    launches[number] = sized.prepare(self.device)
        return launches

    def _tune(self, args: Sequence[Any]) -> Launch:
        variant, seconds = self.default.variant, {}
        written = {store.argument for store in variant.fusion.stores}
        trial = [
            _scratch_copy(value, argument.span.evaluate(self.default.sizes)) if argument in written else value
            for argument, value in zip(variant.fusion.arguments, args, strict=True)
        ]
        name = variant.binaries[0].name
        with tqdm(total=len(self.candidates), desc=f"fuser tunes {name}", leave=False) as progress:
            launches = self._launches(range(len(self.candidates)))
            for number in range(len(self.candidates)):
                if launch := launches.get(number):
                    seconds[number] = median_seconds(partial(launch, *trial), self.device, calls=4, repeats=5)
                progress.update(1)
        best = min(seconds, key=lambda number: seconds[number] * (1 if number else MIN_GAIN))
        self.disk.write(self.key, str(best).encode())
        dump(self.options, "schedule", f"{name}, timed", lambda: self._results(seconds, best))
        return launches[best]

    def _results(self, seconds: dict[int, float], best: int) -> str:
        return "\n".join(
            f"{time * 1e6:10.1f} µs {'*' if number == best else ' '} {self.candidates[number]().heuristic}"
            for number, time in seconds.items()
        )


def _is_capturing(device: torch.device) -> bool:
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _scratch_copy(tensor: torch.Tensor, span: int) -> torch.Tensor:
    """The memory that a kernel sees from the tensor's address on, at an address that is aligned alike."""
    skipped = tensor.data_ptr() % VECTOR_BYTES // tensor.element_size()
    return tensor.new_empty(skipped + span)[skipped:].copy_(tensor.detach().as_strided((span,), (1,)))
