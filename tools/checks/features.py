"""Checks of what a workload doesn't reach. Each takes a device, and a function that compiles for it."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fuser
from tools.checks.judging import Failed, Skipped, require, require_close
from tools.workloads import as_tuple

Compile = Callable[..., Callable[..., Any]]  # takes a function, `dynamic`, and fuser's options
Feature = Callable[[str, Compile], None]
FEATURES: dict[str, Feature] = {}
SPIN_CYCLES = 50_000_000  # about 25 ms, in which work that forgot to wait runs ahead


def feature(check: Feature) -> Feature:
    FEATURES[check.__name__] = check
    return check


def _needs_cuda(device: str) -> None:
    if device != "cuda":
        raise Skipped("it needs CUDA tensors")


def _require_eagers(got: Any, fn: Callable[..., Any], *args: Tensor) -> None:
    wide = [x.double() if x.is_floating_point() else x for x in args]
    for k, (result, reference) in enumerate(zip(as_tuple(got), as_tuple(fn(*wide)), strict=True)):
        require_close(result, reference, f"result {k} for shape {list(args[0].shape)}")


def _normalized(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each kernel reads what other blocks of the one before it wrote. Two end in a grid reduction."""
    y = (x - x.mean(0)).softmax(1)
    z = y / y.square().sum(0).sqrt()
    return y, z, z.square().sum()


@feature
def recomputed_values(device: str, compiled: Compile) -> None:
    """amax's gradient compares a value with its own recomputation, and ptxas may contract the two apart."""

    def peak(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Tensor:
        return (a * b + c * d).amax(1)

    inputs = [torch.randn(300, 257, device=device, requires_grad=True) for _ in range(4)]
    got, want = (torch.autograd.grad(fn(*inputs).sum(), inputs) for fn in (compiled(peak), peak))
    for k, pair in enumerate(zip(got, want)):
        require_close(*pair, f"gradient {k}")


@feature
def overlap_launches(device: str, compiled: Compile) -> None:
    """The calls are queued behind a busy GPU, so that their kernels do run back to back."""
    fused, inputs = compiled(_normalized, overlap_launches=True), torch.randn(8, 500, 1000, device=device)
    fused(inputs[0])
    _keep_busy(device)
    for x, got in zip(inputs, [fused(x) for x in inputs]):
        _require_eagers(got, _normalized, x)


def _keep_busy(device: str) -> None:
    if device == "cuda":
        torch.cuda._sleep(SPIN_CYCLES)


@feature
def cuda_graphs(device: str, compiled: Compile) -> None:
    """By `mode="reduce-overhead"`, and in a graph of the caller's own."""
    _needs_cuda(device)
    replayed, x = compiled(_normalized, mode="reduce-overhead"), torch.empty(300, 1000, device=device)
    for _ in range(4):
        with fuser.profile() as seen:
            _require_eagers(replayed(x.normal_()), _normalized, x)
    require(not seen.launches, "the fourth call was no replay")
    for options in {}, {"overlap_launches": True}:
        fused = compiled(_normalized, **options)
        fused(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            got = fused(x)
        for _ in range(2):
            x.normal_()
            graph.replay()
            _require_eagers(got, _normalized, x)


@feature
def calls_on_streams(device: str, compiled: Compile) -> None:
    """A kernel on the wrong stream reads its input too early. Two that share scratch spoil each other."""
    _needs_cuda(device)
    fused, sources = compiled(_normalized), torch.randn(2, 300, 1000, device=device)
    inputs, results = [torch.zeros_like(source) for source in sources], []
    fused(sources[0])
    torch.cuda.synchronize()
    for x, source in zip(inputs, sources):
        with torch.cuda.stream(torch.cuda.Stream()):
            _keep_busy(device)
            results.append(fused(x.copy_(source)))
    torch.cuda.synchronize()
    for got, source in zip(results, sources):
        _require_eagers(got, _normalized, source)


@feature
def streams_in_a_graph(device: str, compiled: Compile) -> None:
    """The side stream is late, so a kernel that has moved across the wait reads what isn't there yet."""
    _needs_cuda(device)
    side = torch.cuda.Stream()

    def forked(x: Tensor) -> Tensor:
        y, ready, done = x.sin(), torch.cuda.Event(), torch.cuda.Event()
        ready.record()
        with torch.cuda.stream(side):
            ready.wait()
            z = y.softmax(1)
            done.record()
        done.wait()
        return z * y + z.amax(0)

    fused = compiled(forked)
    for x in torch.randn(3, 300, 1000, device=device):
        with torch.cuda.stream(side):
            _keep_busy(device)
        got = fused(x)
        torch.cuda.synchronize()
        _require_eagers(got, forked, x)
        torch.cuda.synchronize()


@feature
def dynamic_shapes(device: str, compiled: Compile) -> None:
    """One graph, on rows that take a warp, a block and a cluster, aligned or not."""

    def rows(x: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
        y = F.layer_norm(x, x.shape[1:], weight)
        return y.softmax(1), x.sum(0), (x * weight).t().contiguous()

    fused = compiled(rows, dynamic=True)
    for shape in (37, 64), (300, 1001), (5, 4096), (3, 70_001), (2000, 8), (37, 64):
        x, weight = torch.randn(shape, device=device), torch.randn(shape[1], device=device)
        _require_eagers(fused(x, weight), rows, x, weight)


@feature
def dropout(device: str, compiled: Compile) -> None:
    fused = compiled(lambda x: F.dropout(x.exp(), 0.3))
    x = torch.randn(500, 1001, device=device, requires_grad=True)
    torch.manual_seed(1)
    first, second = fused(x), fused(x)
    torch.manual_seed(1)
    require(torch.equal(fused(x), first), "the same seed gave another mask")
    kept = first != 0
    shares = {"kept": (kept, 0.7), "kept by two calls": (kept & (second != 0), 0.49)}
    shares["kept beside a kept one"] = kept[:, 1:] & kept[:, :-1], 0.49
    for what, (mask, wanted) in shares.items():  # the margin is five standard deviations
        require(abs((share := mask.float().mean().item()) - wanted) < 0.005, f"{share:.3f} are {what}")
    want = x.detach().exp() * kept / 0.7
    require_close(first.detach(), want, "the result")
    require_close(torch.autograd.grad(first.sum(), x)[0], want, "the gradient")


@feature
def scans(device: str, compiled: Compile) -> None:
    def running(x: Tensor, counts: Tensor) -> tuple[Tensor, ...]:
        return x.cumsum(1), x.cumsum(0), counts.cumsum(1), (1 + x / 1000).cumprod(1)

    fused = compiled(running)
    for shape in (300, 33), (3, 20_001):
        x, counts = torch.randn(shape, device=device), torch.randint(-(2**40), 2**40, shape, device=device)
        _require_eagers(fused(x, counts), running, x, counts)


@feature
def tuning(device: str, compiled: Compile) -> None:
    _needs_cuda(device)
    x = torch.randn(64, 1000, device=device)
    with tempfile.TemporaryDirectory() as folder:  # no verdict is kept there
        fused, counts = compiled(_normalized, mode="max-autotune-no-cudagraphs", cache_dir=folder), []
        for _ in range(2):
            with fuser.profile() as seen:
                _require_eagers(fused(x.normal_()), _normalized, x)
            counts.append(len(seen.launches))
    require(counts[0] > 2 * counts[1], f"nothing was timed: the calls took {counts} launches")


@feature
def device_assert(device: str, compiled: Compile) -> None:
    """It spoils the process for CUDA, as eager's does."""

    def pick(table: Tensor, index: Tensor) -> Tensor:
        return table[index] * 2

    table, index = torch.randn(50, 40, device=device), torch.randint(-50, 50, (1001,), device=device)
    fused = compiled(pick)
    _require_eagers(fused(table, index), pick, table, index)
    index[-1] = 50
    try:
        fused(table, index).cpu()
    except RuntimeError as error:
        require("assert" in repr(error).lower(), f"a bad index gave {error!r}")
    else:
        raise Failed("a bad index raised nothing")
