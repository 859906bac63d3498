"""`fuser.explain`: what a function compiles to, without a GPU and without running it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from fuser.cache.variants import SizedVariant
from fuser.capture.rehearsal import Graphs, graphs_of
from fuser.executor import SegmentsFailed
from fuser.gpu import Gpu
from fuser.options import Options, resolve_options
from fuser.pipeline import CompiledGraph, generators_for
from fuser.report.report import Report
from fuser.report.steps import KernelReport, Step, steps_of
from fuser.runtime.tensors import alignments


def explain(
    fn: Callable[..., Any], *args: Any, arch: str | Gpu | None = None, backward: bool = False, **options: Any
) -> Report:
    """Compile `fn(*args)` for `arch` (by default FUSER_ARCH, or sm_90). Tensors may be real or meta.

    `arch="cpu"` stands for this machine's CPU: `source` is then LLVM IR, and `cubin` an object file.
    With `backward`, floating-point arguments count as needing gradients, and backward kernels are listed too.
    """
    dynamic = bool(options.pop("dynamic", False))
    _options_for(arch, options)  # a bad option is refused before the slow part
    graphs = [graph for graph in graphs_of(fn, args, backward, dynamic) if backward or graph[0] == "forward"]
    return report_on(graphs, getattr(fn, "__name__", type(fn).__name__), arch, options)


def report_on(graphs: Graphs, title: str, arch: str | Gpu | None, options: dict[str, Any]) -> Report:
    settled = _options_for(arch, options)
    generator = generators_for(settled)(torch.device("cpu"))
    report = Report("cpu" if arch == "cpu" else settled.gpu.arch, title)
    for phase, module in graphs:
        report.steps += _steps(CompiledGraph(module, phase, lambda device: generator, settled))
    return report


def _options_for(arch: str | Gpu | None, options: dict[str, Any]) -> Options:
    return resolve_options(
        options | ({"target": "auto"} if arch == "cpu" else {"target": "sim", "arch": arch})
    )


def _variants(graph: CompiledGraph) -> list[SizedVariant]:
    examples = [node.meta.get("val") for node in graph.module.graph.nodes if node.op == "placeholder"]
    while True:
        program = graph.executor.program
        starts = {
            slot: alignments(int(example.storage_offset()) * example.element_size())[0]
            for slot, example in zip(program.inputs, examples)
            if isinstance(example, torch.Tensor) and isinstance(example.storage_offset(), int)
        }
        try:
            return graph.executor.variants(program.hints, starts)
        except SegmentsFailed as failure:
            graph.give_up(graph.executor, failure)


def _steps(graph: CompiledGraph) -> Iterator[Step]:
    variants = _variants(graph)  # first, since a failure gives the graph another executor
    kernels = {
        segment: [
            KernelReport(
                name=binary.name,
                phase=graph.phase,
                scheduler=sized.variant.scheduler,
                source=binary.source,
                ptx=binary.ptx,
                cubin=binary.cubin,
                grid=spec.grid,
                block=spec.block,
                shared_bytes=spec.shared_bytes,
                registers=binary.registers,
                spill_bytes=binary.spill_bytes,
            )
            for binary, spec in zip(sized.variant.binaries, sized.specs())
        ]
        for segment, sized in zip(graph.executor.script.segments, variants, strict=True)
    }
    return steps_of(graph.executor.program, graph.phase, kernels)
