"""The road from a graph of Dynamo's to a function that launches kernels."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import fx

from fuser.capture.aot import compile_phases
from fuser.capture.pieces import compile_pieces, has_cuts
from fuser.capture.torch_compat.frames import hook_in
from fuser.capture.translate import translate
from fuser.debug.dump import dump
from fuser.debug.trace import scope
from fuser.errors import FallbackError, FuserError, ScheduleError, summary
from fuser.executor import Executor, SegmentsFailed, device_of
from fuser.ir.program import Call, Program, Segment
from fuser.ir.summary import ProductSummary
from fuser.options import Options, resolve_options
from fuser.report.reproducer import write_reproducer
from fuser.targets.cuda.launcher import CudaTarget
from fuser.targets.cuda.schedulers.matmul.policy import is_worth_generating
from fuser.targets.cuda.simulated import SimTarget
from fuser.targets.cuda.target import CudaGenerator, Generator

Generators = Callable[[torch.device], Generator | None]


def compile_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
    **other_keywords: Any,  # torch.compile passes on its `name`, for one
) -> Callable[..., Any]:
    hook_in(compile_graph)
    settled = resolve_options(options, mode)
    compiler = partial(CompiledGraph, generators=generators_for(settled), options=settled)
    compile_whole = partial(compile_phases, compiler=compiler, fallback=settled.fallback)
    replays = settled.mode in ("reduce-overhead", "max-autotune")
    with scope("capture"):
        if has_cuts(module):
            if replays:
                warnings.warn(
                    "fuser doesn't replay a graph that it has to cut, as at a stream.", stacklevel=2
                )
            return compile_pieces(module, example_inputs, compile_whole, settled.fallback)
        if not replays:
            return compile_whole(module, example_inputs)
        from fuser.capture.cuda_graphs import Replaying  # it imports much of Inductor

        replaying = Replaying(compiler)
        return compile_whole(module, example_inputs, compiler=replaying, on_backward=replaying.on_backward)


def generators_for(options: Options) -> Generators:
    @cache
    def generator(device: torch.device) -> Generator | None:
        if device.type == "cuda" and torch.version.cuda:
            return CudaGenerator(CudaTarget(device.index, options), options)
        if device.type == "cpu" and options.target == "sim":
            return CudaGenerator(SimTarget(options), options)
        if device.type == "cpu":
            from fuser.targets.cpu.target import CpuGenerator  # a GPU's user never pays for loading LLVM

            return CpuGenerator(options)
        _warn_once(f"fuser makes no kernels for {device.type} tensors, so they run in eager.")
        return None

    return generator


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)


class CompiledGraph:
    """One ATen graph. If a kernel fails to compile, the graph is planned again with its ops in eager."""

    def __init__(self, module: fx.GraphModule, phase: str, generators: Generators, options: Options) -> None:
        self.module, self.phase, self.generators, self.options = module, phase, generators, options
        self._refused: set[fx.Node] = set()
        dump(options, "fx", phase, lambda: module.print_readable(print_output=False))
        self.executor = self._build()

    def _build(self) -> Executor:
        try:
            return self._plan()
        except Exception as error:
            is_for_the_user = isinstance(error, FuserError) and not isinstance(error, ScheduleError)
            if is_for_the_user or not self.options.fallback:
                raise
            warnings.warn(
                f"fuser couldn't compile a graph, so it runs in eager: {summary(error)}", stacklevel=2
            )
        self._refused.update(self.module.graph.nodes)
        return self._plan()

    def _plan(self) -> Executor:
        with scope("translate", phase=self.phase):
            program = translate(
                self.module,
                lambda device: self.generators(device) is not None,
                self._refused,
                self._takes_product,
            )
        for step in program.steps:
            if isinstance(step, Call) and step.role == "fallback" and not self.options.fallback:
                raise FallbackError(f"{step.name} would run in eager, and fallback is off: {step.reason}")
        return Executor(program, self.generators, self.options)  # type: ignore[arg-type]

    def _takes_product(self, device: torch.device, product: ProductSummary) -> bool:
        generator = self.generators(device)
        return isinstance(generator, CudaGenerator) and is_worth_generating(
            product, generator.target.gpu, self.options.matmul
        )

    def __call__(self, args: list) -> Any:
        executor = self.executor
        try:
            return executor.run(args)
        except SegmentsFailed as failure:
            self.give_up(executor, failure)
        return self(args)

    def give_up(self, executor: Executor, failure: SegmentsFailed) -> None:
        reported = set()
        for segment, error in failure.errors.items():
            nodes = executor.program.nodes_of(segment)
            if not self.options.fallback or not nodes:
                if nodes and not hasattr(error, "__notes__"):  # a kernel's error is raised at every call
                    error.add_note(self._reproducer(segment, executor.program, error))
                raise error from error.__cause__
            # Identical layers fail alike, and another thread may have been here first.
            if str(error) not in reported and not self._refused.issuperset(nodes):
                reported.add(str(error))
                advice = self._reproducer(segment, executor.program, error)
                message = (
                    f"fuser couldn't compile a kernel, so its ops run in eager. {advice}\n{summary(error)}"
                )
                warnings.warn(message, stacklevel=2)
            self._refused.update(nodes)
        self.executor = self._build()

    def _reproducer(self, segment: Segment, program: Program, error: Exception) -> str:
        generator = self.generators(device_of(segment))
        gpu = generator.target.gpu if isinstance(generator, CudaGenerator) else None
        try:
            return f"To reproduce it: python {write_reproducer(segment, program, error, gpu, self.options)}"
        except OSError as refusal:
            return f"No reproducer could be written: {refusal}"
