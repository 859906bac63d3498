"""One case of the GPU check. As a program, this serves the cases that arrive on its standard input."""

from __future__ import annotations

import itertools
import json
import math
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._inductor.codecache import PyCodeCache

import fuser
from fuser.runtime import driver
from fuser.runtime.cuda_target import DEFAULT_SHARED_BYTES
from fuser.runtime.timing import median_seconds
from tools.checks.workers import REPLY, Record
from tools.workloads import WORKLOADS, Workload, as_tuple, gradients, trainable

# Of ‖result - reference‖ / ‖reference‖. Twice eager's own error passes too.
LIMITS = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}
PAST_L2_BYTES = 256 << 20
Contender = tuple[Callable[..., Any], Sequence[Tensor]]


class Failed(Exception):
    """A wrong result, as against a crash."""


@dataclass(frozen=True)
class Case:
    action: str  # the name of the method that runs it
    device: str
    name: str = ""
    dtype: str = "bfloat16"
    size: str = "check"
    training: bool = False  # forward and backward
    shape: Sequence[int] = ()  # in place of the size's
    against: Sequence[str] = ()

    @property
    def workload(self) -> Workload:
        plain = WORKLOADS[self.name]
        return replace(plain, shapes={self.size: tuple(self.shape)}) if self.shape else plain

    @property
    def options(self) -> Record:
        return {"target": "sim" if self.device == "cpu" else "auto", "fallback": False, "matmul": "fused"}

    def inputs(self) -> list[Tensor]:
        return list(self.workload.inputs(self.size, getattr(torch, self.dtype), self.device))

    def fused(self, **options: Any) -> Callable[..., Any]:
        return torch.compile(
            self.workload.fn, backend="fuser", fullgraph=True, options=self.options | options
        )

    def upstream(self) -> list[Tensor]:
        outputs = self.workload.fn(*self.workload.inputs(self.size, getattr(torch, self.dtype), "meta"))
        return [torch.randn_like(y, device=self.device) for y in as_tuple(outputs) if self.training]

    def step(self, fn: Callable[..., Any], inputs: Sequence[Tensor], upstream: Sequence[Tensor]) -> tuple:
        """The outputs and the gradients. A function with no outputs works in place."""
        outputs = as_tuple(fn(*inputs)) or tuple(inputs)
        return (*outputs, *gradients(outputs, inputs, upstream)) if self.training else outputs

    def results(self, fn: Callable[..., Any], inputs: Sequence[Tensor], upstream: Sequence[Tensor]) -> list:
        copies = [x.clone() for x in inputs]
        return [y.detach() for y in self.step(fn, trainable(copies) if self.training else copies, upstream)]

    def compare(self) -> Record:
        """With eager in a wider type. The rivals run too, which leaves their kernels in their disk caches."""
        inputs, upstream, fused = self.inputs(), self.upstream(), self.fused()
        with fuser.profile() as seen:
            spent = self.results(fused, inputs, upstream)
        first = [y.clone() for y in spent]
        # The allocator gives these blocks to the second run, where whatever stays unwritten then shows.
        while spent:
            poisoned = spent.pop()
            poisoned.fill_(math.nan if poisoned.is_floating_point() else 125)
            del poisoned
        got = self.results(fused, inputs, upstream)
        wide = torch.float64 if self.dtype == "float32" else torch.float32
        widened = ([x.to(wide) if x.is_floating_point() else x for x in xs] for xs in (inputs, upstream))
        reference = self.results(self.workload.fn, *widened)
        eager = self.results(self.workload.fn, inputs, upstream)
        errors = [
            (_error(y, exact), _error(e, exact)) for y, e, exact in zip(got, eager, reference, strict=True)
        ]
        for k, (error, eagers) in enumerate(errors):
            if (
                not error <= max(LIMITS[getattr(torch, self.dtype)], 2 * eagers)
                or got[k].dtype != eager[k].dtype
            ):
                raise Failed(f"result {k} ({got[k].dtype}) has error {error:.1e}, and eager's {eagers:.1e}")
        if not all(map(torch.equal, first, got)):
            raise Failed("two runs on the same inputs differ")
        most = self.workload.kernels + (self.workload.backward or 0) * self.training
        if not 0 < len(seen.launches) <= most:
            raise Failed(f"it took {len(seen.launches)} launches, and should take 1 to {most}")
        if "inductor" in self.against:
            _attempt(lambda: self.results(*self.rival("inductor", inputs), upstream))
        return {"error": max(error for error, _ in errors), "launches": len(seen.launches)}

    def launch(self) -> Record:
        """Only fuser's kernels, for a sanitizer to watch."""
        with fuser.profile() as seen:
            self.results(self.fused(), self.inputs(), self.upstream())
        return {"launches": len(seen.launches)}

    def rival(self, name: str, inputs: Sequence[Tensor]) -> Contender:
        if name == "eager":
            return self.workload.fn, inputs
        if name == "inductor":
            # Its choices among launch shapes aren't kept, since `compare` makes them on a busy GPU.
            PyCodeCache.cache_clear()
            return torch.compile(self.workload.fn, options={"autotune_local_cache": False}), inputs
        return _int4pack(*inputs) if name == "int4pack" else _product_alone(self.name, inputs)

    def seconds(self, fn: Callable[..., Any], inputs: Sequence[Tensor]) -> float:
        """Calls take turns among enough copies of the inputs that none is still in the cache."""
        timed = self.size == "gpu"
        count = math.ceil(PAST_L2_BYTES / sum(x.nbytes for x in inputs)) if timed else 1
        copies = [[x.clone() for x in inputs] for _ in range(count)]
        turns = itertools.cycle(map(trainable, copies) if self.training else copies)
        upstream = self.upstream()
        self.step(fn, next(turns), upstream)
        batches = {} if timed else {"calls": 1, "repeats": 1}
        return median_seconds(
            lambda: self.step(fn, next(turns), upstream), torch.device(self.device), **batches
        )

    def time(self) -> Record:
        inputs, dtype = self.inputs(), getattr(torch, self.dtype)
        times: Record = {"fuser": self.seconds(self.fused(), inputs)}
        for name in self.against:
            times[name] = _attempt(lambda name=name: self.seconds(*self.rival(name, inputs)))
        ideal = self.workload.ideal_bytes(self.size, dtype)
        ideal += self.workload.ideal_backward_bytes(self.size, dtype) if self.training else 0
        return {"times": times, "ideal_bytes": ideal}

    def time_shared(self) -> Record:
        inputs = self.inputs()
        gpu = driver.device(0).gpu if self.device == "cuda" else None
        kernels = fuser.explain(self.workload.fn, *inputs, arch=gpu, **self.options).kernels
        used = max(kernel.shared_bytes for kernel in kernels)
        if not 0 < used <= DEFAULT_SHARED_BYTES:
            return {"status": "skipped", "problem": f"it uses {used} bytes of shared memory"}
        forms = {"dynamic": self.fused(static_shared=False), "static": self.fused(static_shared=True)}
        return {"times": {name: self.seconds(fn, inputs) for name, fn in forms.items()}, "shared_bytes": used}

    def time_copy(self) -> Record:
        source = torch.randn(1 << (28 if self.size == "gpu" else 16), device=self.device)
        seconds = median_seconds(partial(torch.empty_like(source).copy_, source), source.device)
        return {"bytes_per_second": 2 * source.nbytes / seconds}


def _error(result: Tensor, reference: Tensor) -> float:
    exact = reference if reference.is_floating_point() else reference.float()
    return ((result.to(exact.dtype) - exact).norm() / exact.norm()).item()


def _attempt(run: Callable[[], Any]) -> Any:
    """A rival that can't run leaves a gap in the table, and its traceback in the log."""
    try:
        return run()
    except Exception:
        traceback.print_exc()
        return None


def _product_alone(name: str, inputs: Sequence[Tensor]) -> Contender:
    """cuBLAS with no work before or after it. Quantized weights are given to it already wide."""
    x, weight = inputs[:2]
    if name == "int4_linear":
        weight = torch.randn(weight.shape[0], x.shape[1], dtype=x.dtype, device=x.device)
    return torch.bmm if x.dim() == 3 else F.linear, [x, weight]


def _int4pack(x: Tensor, packed: Tensor, scales: Tensor) -> Contender:
    """torch's own int4 product. It takes bfloat16, the high half of a byte first, and a layout of its own."""
    tiled = torch._convert_weight_to_int4pack(packed << 4 | packed >> 4, 8)
    scales_and_zeros = torch.stack((scales.t(), torch.zeros_like(scales.t())), -1).bfloat16()
    return lambda a, b, c: torch._weight_int4pack_mm(a, b, 128, c), [x.bfloat16(), tiled, scales_and_zeros]


def _synchronized(device: str) -> bool:
    """A kernel's fault shows only when the host waits."""
    if device == "cuda":
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # other workers share the memory
    return True


def serve(lines: Iterator[str]) -> None:
    for line in lines:
        case = Case(**json.loads(line))
        torch.compiler.reset()
        try:
            result = {"status": "passed"} | getattr(case, case.action)()
            _synchronized(case.device)
        except Exception as error:
            traceback.print_exc()
            summary = str(error) if isinstance(error, Failed) else f"{type(error).__name__}: {error}"
            result = {"status": "failed", "problem": " ".join(summary.splitlines()[:2])}
            result["device_works"] = _attempt(partial(_synchronized, case.device))
        sys.stderr.flush()
        print(REPLY + json.dumps(result), flush=True)


if __name__ == "__main__":
    serve(sys.stdin)
