"""AOTAutograd: from Dynamo's graph to functional ATen graphs for the forward and backward passes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd

from fuser.capture.decompositions import decompositions
from fuser.capture.partition import partition
from fuser.capture.randomness import draw_seeds
from fuser.capture.translate import DETERMINISTIC

# Takes a graph and its phase. What it returns is called with one list of arguments, which it may empty.
GraphCompiler = Callable[[fx.GraphModule, str], Callable[[list], Any]]


def compile_phases(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    compiler: GraphCompiler,
    on_backward: Callable[[fx.GraphModule], object] = lambda graph: None,
) -> Callable[..., Any]:
    """The backward graph is compiled when it first runs, but `on_backward` sees it as soon as it exists."""
    deterministic = torch.are_deterministic_algorithms_enabled()
    wants_grad = any(isinstance(x, torch.Tensor) and x.requires_grad for x in example_inputs)

    def for_phase(phase: str) -> Callable[..., Any]:
        def compile_graph(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[[list], Any]:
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

    return aot_autograd(
        fw_compiler=for_phase("forward"),
        bw_compiler=for_phase("backward"),
        partition_fn=split,
        decompositions=decompositions(module, training=wants_grad and torch.is_grad_enabled()),
        keep_inference_input_mutations=True,
    )(module, example_inputs)
