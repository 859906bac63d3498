"""Judges one call's results.

Exact values must equal eager's. The others are compared with float64, within a multiple of the error that
eager makes, or that noise of rounding's size makes when it is injected at every step.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from tools.fuzz.program import Program
from tools.fuzz.trace import Refused, Trace, evaluate, overlaps_itself, same_values, share_storage

NOISY_RUNS = 4
GRADIENT = "grad of "

Results = dict[str, Tensor]


class Failure(NamedTuple):
    kind: str
    detail: str


def results_of(program: Program, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Results:
    """What a call leaves behind, by name: its outputs, its inputs, and their gradients."""
    found = dict(zip(program.outputs, outputs)) | {x.name: value for x, value in zip(program.inputs, inputs)}
    roots = [y for y in outputs if y.requires_grad]
    leaves = {GRADIENT + x.name: value for x, value in zip(program.inputs, inputs) if x.grad}
    if roots and leaves:
        generator = torch.Generator().manual_seed(0)
        seeds = [(torch.randint(-4, 5, y.shape, generator=generator) / 4).to(y.dtype) for y in roots]
        grads = torch.autograd.grad(
            roots, [*leaves.values()], seeds, allow_unused=True, materialize_grads=True
        )
        found |= dict(zip(leaves, grads))
    return {name: value.detach() for name, value in found.items()}


def _noise(x: Tensor, eps: float, generator: torch.Generator) -> Tensor:
    size = x.detach().abs().nan_to_num(0, 0, 0)
    size = size + size.mean() + 1e-2 if x.numel() else size
    return eps * size * torch.randn(x.shape, generator=generator, dtype=torch.float64)


def _disturbed(eps: float, generator: torch.Generator, x: Tensor | None) -> Tensor | None:
    return None if x is None else x + _noise(x, eps, generator)


def _in_float64(trace: Trace, call: int, noise_seed: int = 0) -> Results:
    """With a seed for noise, each step, forward and backward, is disturbed by about its rounding error."""
    program, eager, generator = trace.program, trace.eager[call], torch.Generator().manual_seed(noise_seed)
    inputs = {x.name: x.make(call, double=True) for x in program.inputs}
    scope = program.scope(call, double=True) | inputs
    for statement in program.statements:
        floats = [name for name in statement.operands if scope[name].is_floating_point()]
        dtypes = [eager[name].dtype for name in [*floats, statement.name]]
        eps = max([torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point] + [1e-14])
        disturbed = partial(_disturbed, eps, generator)
        rounds = noise_seed and statement.name in trace.rounding
        is_view = any(share_storage(eager[name], eager[statement.name]) for name in floats)
        noisy_operands = {}
        if rounds and not is_view and not (statement.kind == "kinked" and program.grad):
            noisy_operands = {name: disturbed(scope[name]) for name in floats}
        y = scope[statement.name] = evaluate(statement.code, scope | noisy_operands, double=True)
        if rounds and (statement.writes or not is_view) and not overlaps_itself(y):
            y.data.add_(_noise(y, eps, generator))
        for value in (y, *(scope[name] for name in floats)):
            if noise_seed and value.requires_grad:
                value.register_hook(disturbed)
    try:
        return results_of(program, [*inputs.values()], [scope[name] for name in program.outputs])
    except RuntimeError as error:  # a cast makes no copy here, so an update may spoil a saved value
        raise Refused from error


def _beyond_rounding(got: Tensor, eager: Tensor, true: Tensor, noisy: Sequence[Tensor]) -> Tensor:
    info = torch.finfo(eager.dtype)
    spread = torch.stack([(other - true).abs() for other in [*noisy, eager.double()]]).amax(0)
    allowed = 8 * spread + 4 * spread.nan_to_num(0, 0, 0).max() + 4 * info.eps * (true.abs() + info.tiny)
    return ~((got.double() - true).abs() <= allowed) & spread.isfinite() & (true.abs() < info.max / 2)


def differences(trace: Trace, call: int, results: Results, expected: Results) -> Iterator[Failure]:
    in_float64: Callable[[int], Results] = cache(partial(_in_float64, trace, call))
    for name, want in expected.items():
        got, is_gradient = results.get(name), name.startswith(GRADIENT)
        if got is None:
            if want.any():
                yield Failure("wrong", f"{name} is missing")
            continue
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            yield Failure("wrong", f"{name} is {got.shape, got.dtype}, not {want.shape, want.dtype}")
            continue
        if (is_gradient or name in trace.inexact) and not same_values(got, want):
            true, *noisy = (in_float64(seed)[name] for seed in range(1 + NOISY_RUNS))
            bad = _beyond_rounding(got, want, true, noisy)
        else:
            bad = (got != want) & ~(got.isnan() & want.isnan())
        if bad.any():
            at = tuple(bad.nonzero()[0].tolist())
            extent = f"{int(bad.sum())} of {bad.numel()} in call {call}"
            yield Failure("wrong", f"{name}: {extent}; at {at} it is {got[at].item()}, not {want[at].item()}")
        elif (
            not is_gradient
            and want.numel()
            and any(n > 1 and a != b for n, a, b in zip(want.shape, got.stride(), want.stride()))
        ):
            yield Failure("strides", f"{name} {tuple(want.shape)} has {got.stride()}, not {want.stride()}")
