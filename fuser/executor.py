"""Runs a program, and keeps a prebuilt plan for each input signature that it has seen."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial

import torch

from fuser.cache import tuning as autotune
from fuser.cache.variants import KernelCache, SizedVariant, compile_variants
from fuser.debug.dump import dump
from fuser.debug.trace import scope
from fuser.errors import CudaError, ScheduleError
from fuser.forks import new_lock
from fuser.gpu import VECTOR_BYTES
from fuser.ir.program import Call, Program, Segment, Sizes, Slot
from fuser.options import Options
from fuser.report.graphviz import graphviz
from fuser.runtime.script import Script
from fuser.segment.segmenter import segment
from fuser.targets.cuda.target import Generator

MAX_PLANS = 256

Generators = Callable[[torch.device], Generator]


class SegmentsFailed(Exception):
    """Raised before anything of a call has run, so the call can be made again on another program."""

    def __init__(self, errors: dict[Segment, Exception]) -> None:
        super().__init__(*errors.values())
        self.errors = errors


def device_of(step: Segment) -> torch.device:
    return step.buffers[-1].device


class Executor:
    def __init__(self, program: Program, generators: Generators, options: Options) -> None:
        with scope("segment"):
            self.program = segment(program, lambda device, summary: generators(device).refusal(summary))
        self.options = options
        self._plans: dict[tuple, tuple] = {}
        self._planning = new_lock()
        self.script = Script(self.program, self._plans, self._plan)
        self.run = self.script.run
        shared: dict[tuple, KernelCache] = {}
        self._caches: list[KernelCache] = []
        for step in self.script.segments:
            key = (device_of(step), step.fusion.structure)
            if key not in shared:
                shared[key] = KernelCache(step.fusion, generators(device_of(step)), options)
                dump(options, "fusion_ir", f"segment {len(self._caches)}", step.fusion.__str__)
                dump(options, "graphviz", f"segment {len(self._caches)}", partial(graphviz, step, program))
            self._caches.append(shared[key])
        dump(options, "segments", "program", self._describe)
        # Where a view that eager made starts is known only once it has run.
        views = [step.result for step in program.steps if isinstance(step, Call) and step.aliases]
        self._unaligned: dict[Slot, int] = dict.fromkeys(views, 1)

    def variants(self, sizes: Sizes, alignments: Mapping[Slot, int]) -> list[SizedVariant]:
        """Each segment's compiled kernels for these sizes."""
        alignments = {**self._unaligned, **alignments}
        found: dict[tuple, SizedVariant] = {}
        chosen: dict[Segment, SizedVariant] = {}
        errors: dict[Segment, Exception] = {}
        for step, cache in zip(self.script.segments, self._caches):
            own = tuple(max(alignments.get(b, VECTOR_BYTES), b.dtype.itemsize) for b in step.buffers)
            try:
                if (cache, own) not in found:
                    found[cache, own] = cache.find(sizes, own)
                    found[cache, own].specs()
                chosen[step] = found[cache, own]
            except Exception as error:  # a compiler's bug too: the caller decides between eager and raising
                found.pop((cache, own), None)
                errors[step] = error
        compile_variants([sized.variant for sized in chosen.values()])
        errors |= {step: sized.variant.error for step, sized in chosen.items() if sized.variant.error}
        for failure in errors.values():
            if isinstance(failure, CudaError):  # a missing driver or NVRTC is no fault of one segment
                raise failure
        if errors:
            raise SegmentsFailed(errors)
        return list(chosen.values())

    def _plan(self, key: tuple) -> tuple:
        with self._planning, scope("plan", signature=key):
            if key in self._plans:
                return self._plans[key]
            sizes = self.program.bind(key[:-1])
            variants = self.variants(sizes, dict(zip(self.script.watched, key[-1] or ())))
            distinct = {id(sized): (sized, step) for sized, step in zip(variants, self.script.segments)}
            prepared = {}
            for number, (sized, step) in distinct.items():
                try:
                    prepared[number] = autotune.prepare(sized, device_of(step), self.options)
                except ScheduleError as error:  # as compiled, it doesn't fit the device
                    alike = [s for other, s in zip(variants, self.script.segments) if other is sized]
                    raise SegmentsFailed(dict.fromkeys(alike, error)) from None
            if len(self._plans) >= MAX_PLANS:
                del self._plans[next(iter(self._plans))]
            self._plans[key] = self.script.constants(sizes), [prepared[id(sized)] for sized in variants]
            return self._plans[key]

    def _describe(self) -> str:
        lines = []
        for step in self.program.steps:
            if isinstance(step, Segment):
                nodes = map(str, self.program.nodes_of(step))
                lines.append(f"segment {self.script.segments.index(step)}: {', '.join(nodes)}")
                lines += [f"  cut from a neighbour: {reason}" for reason in step.cuts]
            elif isinstance(step, Call) and step.role != "plain":
                lines.append(f"{step.role}: {step.name}" + f" ({step.reason})" * bool(step.reason))
        return "\n".join(lines)
