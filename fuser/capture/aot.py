"""AOTAutograd: from Dynamo's graph to functional ATen graphs for the forward and backward passes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext
from torch._subclasses import FakeTensor

from fuser.capture.decompositions import decompositions
from fuser.capture.partition import partition
from fuser.capture.randomness import draw_seeds
from fuser.capture.translate import DETERMINISTIC
from fuser.capture.unguarded import Overlaps, guarded

# Takes a graph and its phase. What it returns is called with one list of arguments, which it may empty.
GraphCompiler = Callable[[fx.GraphModule, str], Callable[[list], Any]]


def compile_phases(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    compiler: GraphCompiler,
    on_backward: Callable[[fx.GraphModule], object] = lambda graph: None,
    fallback: bool = True,
) -> Callable[..., Any]:
    """The backward graph is compiled when it first runs, but `on_backward` sees it as soon as it exists."""
    deterministic = torch.are_deterministic_algorithms_enabled()
    wants_grad = any(isinstance(x, torch.Tensor) and x.requires_grad for x in example_inputs)
    training = wants_grad and torch.is_grad_enabled()

    written: set[int] = set()

    def for_phase(phase: str) -> Callable[..., Any]:
        def compile_graph(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[[list], Any]:
            if phase == "forward":
                written.update(_written_inputs(len(example_inputs)))
            draw_seeds(graph)
            graph.meta[DETERMINISTIC] = deterministic or torch.are_deterministic_algorithms_enabled()
            compiled = compiler(graph, phase)
            compiled._boxed_call = True  # type: ignore[attr-defined]
            return compiled

        return compile_graph

    def split(joint: fx.GraphModule, inputs: Any, **kwargs: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
        draw_seeds(joint)
        forward, backward = partition(joint, inputs, **kwargs)
        backward.meta[DETERMINISTIC] = deterministic
        on_backward(backward)
        return forward, backward

    self_sufficient: list[Callable[[list], Any]] = []

    def for_inference(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[[list], Any]:
        compiled = for_phase("forward")(graph, inputs)
        if not training and not _needs_wrappers(module, example_inputs, graph):
            self_sufficient.append(compiled)
        return compiled

    wrapped = aot_autograd(
        fw_compiler=for_phase("forward"),
        bw_compiler=for_phase("backward"),
        inference_compiler=for_inference,
        partition_fn=split,
        decompositions=decompositions(module, training=training),
        keep_inference_input_mutations=True,
    )(module, example_inputs)
    run = self_sufficient[0] if self_sufficient else lambda args: wrapped(*args)
    return guarded(run, module, Overlaps(example_inputs, written) if written else None, fallback)


def _written_inputs(count: int) -> Iterable[int]:
    context = TracingContext.try_get()
    inputs = context.fw_metadata.input_info if context and context.fw_metadata else []
    written = [position for position, facts in enumerate(inputs) if facts.mutates_data]
    # Where AOTAutograd has merged inputs, its positions aren't the caller's.
    return range(count) if written and len(inputs) != count else written


def _needs_wrappers(module: fx.GraphModule, example_inputs: Sequence[Any], graph: fx.GraphModule) -> bool:
    """Whether AOTAutograd has anything to do around a call of `graph`, the inference form of `module`."""
    context = TracingContext.try_get()
    if context is None or (facts := context.fw_metadata) is None:
        return True
    results = [node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes]
    return bool(
        torch._C._is_any_autocast_enabled()
        or facts.grad_enabled_mutation is not None
        or any(type(x) not in (torch.Tensor, torch.nn.Parameter, torch.SymInt) for x in example_inputs)
        or any(type(x) is not FakeTensor for x in results)
        or module.graph.find_nodes(op="get_attr")
        or len(graph.graph.find_nodes(op="placeholder")) != len(example_inputs)
        or len(graph.graph.output_node().args[0]) != len(facts.output_info)  # type: ignore[arg-type]
        or any(x.mutates_data or x.mutates_metadata or x.mutates_storage_metadata for x in facts.input_info)
        or any(x.mutation_inductor_storage_resize for x in facts.input_info)
        or any(x.output_type.name != "non_alias" or x.dynamic_dims for x in facts.output_info)
    )
