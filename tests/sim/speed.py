"""Prints how long the simulator takes for some typical kernels: python -m tests.sim.speed"""

import time

import torch

from . import triton_kernels as kernels
from .triton_kernels import compile_kernel, launch


def measure(label, function, grid, args, arch=90, **constants):
    kernel, seconds = compile_kernel(function, args, arch, **constants), []
    for _ in range(3):
        start = time.process_time()
        launch(kernel, grid, args)
        seconds.append(time.process_time() - start)
    print(f"{label:50} {min(seconds):8.3f} s")


if __name__ == "__main__":
    x, y = torch.randn(2, 8192, 1024, dtype=torch.bfloat16)
    a, b, out = x[:1024], x[1024:2048], torch.empty(1024, 1024)
    measure("softmax, 4 × 1024", kernels.softmax, (4,), [x[:4], y[:4], 1024], BLOCK=1024)
    measure("softmax, 8192 × 1024", kernels.softmax, (8192,), [x, y, 1024], BLOCK=1024)
    measure("GELU, 8192 × 1024", kernels.gelu, (8192,), [x, y, x.numel()], BLOCK=1024)
    for label, arch in (("mma.sync", 80), ("wgmma", 90)):
        args = [a, b, out, 1024, 1024, 1024]
        measure(
            f"1024³ product, {label}", kernels.product, (8, 8), args, arch, TILE=128, DEPTH=64, LAYOUT="nn"
        )
