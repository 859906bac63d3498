"""AOTAutograd: from Dynamo's graph to functional ATen graphs for the forward and backward passes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition

from fuser.capture.decompositions import decompositions

# Takes a graph and its phase. What it returns is called with one list of arguments, which it may empty.
GraphCompiler = Callable[[fx.GraphModule, str], Callable[[list], Any]]


def compile_phases(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    compiler: GraphCompiler,
    on_backward: Callable[[fx.GraphModule], object] = lambda graph: None,
) -> Callable[..., Any]:
    """The backward graph is compiled when it first runs, but `on_backward` sees it as soon as it exists."""

    def for_phase(phase: str) -> Callable[..., Any]:
        def compile_graph(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[[list], Any]:
            compiled = compiler(graph, phase)
            compiled._boxed_call = True  # type: ignore[attr-defined]
            return compiled

        return compile_graph

    def partition(*args: Any, **kwargs: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
        forward, backward = min_cut_rematerialization_partition(*args, **kwargs)
        on_backward(backward)
        return forward, backward

    return aot_autograd(
        fw_compiler=for_phase("forward"),
        bw_compiler=for_phase("backward"),
        partition_fn=partition,
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )(module, example_inputs)
