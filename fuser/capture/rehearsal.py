"""Finds the ATen graphs of a function without running it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import fx
from torch._dynamo.exc import Unsupported
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
)
from torch.utils._pytree import tree_map_only

from fuser.capture.aot import compile_phases
from fuser.errors import FuserError


class _Captured(Exception):
    """Ends the call, before the graph or any side effect of the function."""


def graphs_of(
    function: Callable[..., Any], args: Sequence[Any], backward: bool, dynamic: bool = False
) -> list[tuple[str, fx.GraphModule]]:
    """Each graph with its phase. Meta tensors count as CPU ones, since the meta device gives other graphs."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)

    def stand_in(tensor: torch.Tensor) -> torch.Tensor:
        wants_grad = tensor.requires_grad or (backward and tensor.is_floating_point())
        if not tensor.is_meta:
            return tensor.detach().requires_grad_() if wants_grad and not tensor.requires_grad else tensor
        with mode:
            length = tensor.untyped_storage().nbytes() // tensor.element_size()
            fake = torch.empty(length, dtype=tensor.dtype).as_strided(
                tensor.shape, tensor.stride(), tensor.storage_offset()
            )
            return fake.detach().requires_grad_(wants_grad)

    function = _off_meta(function, mode)
    args = tree_map_only(torch.Tensor, stand_in, tuple(_off_meta(arg, mode) for arg in args))
    with torch.enable_grad() if backward else nullcontext():
        with suppress(Unsupported):
            return _rehearse(function, args, dynamic, None)
        # It breaks into several graphs, and the Python between them has to run, on fake tensors.
        try:
            return _rehearse(
                function, tree_map_only(torch.Tensor, lambda t: _faked(t, mode), args), dynamic, mode
            )
        except (DataDependentOutputException, DynamicOutputShapeException) as error:
            raise FuserError(
                f"the function's course depends on its data ({error}), so it can't be followed without running it. "
                "Run it under fuser.profile(), or explain its parts"
            ) from None


def _faked(tensor: torch.Tensor, mode: FakeTensorMode) -> torch.Tensor:
    return tensor if mode.is_our_fake(tensor) else mode.from_tensor(tensor)


def _off_meta(module: Any, mode: FakeTensorMode) -> Any:
    tensors = [*module.parameters(), *module.buffers()] if isinstance(module, torch.nn.Module) else []
    replacements = {}
    for tensor in (tensor for tensor in tensors if tensor.is_meta):
        with mode:
            fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            replacements[id(tensor)] = (
                torch.nn.Parameter(fake, tensor.requires_grad) if is_parameter else fake
            )
    return copy.deepcopy(module, replacements) if replacements else module


def _rehearse(
    function: Callable[..., Any], args: Sequence[Any], dynamic: bool, mode: FakeTensorMode | None
) -> list[tuple[str, fx.GraphModule]]:
    forward: list[fx.GraphModule] = []
    backward: list[fx.GraphModule] = []

    def compiler(graph: fx.GraphModule, phase: str) -> Callable[[list], Any]:
        forward.append(graph)
        return lambda inputs: graph(*inputs)

    def stop(*inputs: Any) -> None:
        raise _Captured

    def backend(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        compiled = compile_phases(module, example_inputs, compiler, backward.append)
        return compiled if mode else stop

    def call(*inputs: Any) -> Any:
        return function(*inputs)

    call.__code__ = call.__code__.replace()  # Dynamo keeps its cache, and counts its limit, by code object
    with suppress(_Captured), mode or nullcontext():
        torch.compile(call, backend=backend, fullgraph=mode is None, dynamic=dynamic)(*args)
    return [
        *(("forward", graph) for graph in forward),
        *(("backward", graph) for graph in reversed(backward)),
    ]
