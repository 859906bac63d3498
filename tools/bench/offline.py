"""Inductor's CUDA backend without a GPU. Import this only under the stand-in driver.

Inductor generates and calls its kernels as usual. Only the loading and launching of a Triton kernel are
replaced. Where Inductor would time several launch shapes, this takes the first.
"""

from __future__ import annotations

import re
import subprocess
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import triton
from torch._inductor import config
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner, GridExpr
from triton.backends.compiler import GPUTarget

from fuser import sim
from tools.bench.launches import GPU, describe
from tools.standin.library import host_bytes


@dataclass(frozen=True)
class TritonLaunch:
    kernel: Any
    grid: tuple[int, int, int]
    args: list[Any]

    def simulate(self) -> sim.Counters:
        ptx, name = self.kernel.asm["ptx"], self.kernel.name
        signature = sim.signature(ptx, name)
        args = [_on_host(arg) if isinstance(arg, torch.Tensor) else arg for arg in self.args]
        args += [None] * (len(signature.parameters) - len(args))  # Triton appends pointers of its own
        return sim.launch(ptx, name, self.grid, signature.required_threads, args, self.kernel.metadata.shared)

    def describe(self) -> dict[str, Any]:
        kernel, log = self.kernel, self._assembler_log()
        registers, spills = (int(re.findall(p, log)[0]) for p in (r"(\d+) registers", r"(\d+) bytes spill"))
        resources = 32 * kernel.metadata.num_warps, kernel.metadata.shared, registers, spills
        moved = sum(arg.nbytes for arg in self.args if isinstance(arg, torch.Tensor))
        return describe(kernel.name, kernel.asm["cubin"], self.grid, *resources, moved)

    def _assembler_log(self) -> str:
        """Triton learns a kernel's registers and spills only by loading it on a GPU."""
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "kernel.ptx").write_text(self.kernel.asm["ptx"])
            command = [triton.knobs.nvidia.ptxas.path, "-v", f"--gpu-name={GPU.arch}a", "kernel.ptx"]
            return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stderr


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    storage = tensor.untyped_storage()
    return host_bytes(storage.data_ptr(), storage.nbytes())[tensor.data_ptr() - storage.data_ptr() :]


@contextmanager
def inductor(on_launch: Callable[[TritonLaunch], object]) -> Iterator[None]:
    """Inside, Inductor hands each launch to `on_launch`, and uses no cache of earlier compilations."""

    def precompile(tuner: Any, *args: Any, **kwargs: Any) -> None:
        tuner.compile_results = [tuner._precompile_config(tuner.configs[0])]

    def run(tuner: Any, *args: Any, **kwargs: Any) -> None:
        [compiled] = tuner.compile_results
        named = dict(zip(tuner.fn.arg_names, args))
        grid = GridExpr.from_meta(tuner.inductor_meta, compiled.config).eval_slow(named)
        passed = [value for name, value in named.items() if name not in compiled.compile_meta["constants"]]
        on_launch(TritonLaunch(compiled.kernel, grid, passed))

    target = GPUTarget("cuda", GPU.capability, 32)
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: target))
    settings = {"compile_threads": 1, "use_static_cuda_launcher": False, "force_disable_caches": True}
    with ExitStack() as stack:
        stack.enter_context(config.patch(settings))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "dynamo_pgo force disabled")
        stack.enter_context(patch.object(triton_helpers, "set_driver_to_gpu", lambda: None))
        stack.enter_context(patch.multiple(CachingAutotuner, precompile=precompile, run=run))
        yield
