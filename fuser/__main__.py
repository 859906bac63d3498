"""The command line: `python -m fuser info | cache | demo`."""

from __future__ import annotations

import argparse
import importlib
import importlib.metadata
import platform
import sys
from collections.abc import Iterator, Sequence

import torch

from fuser.cache.disk import disk_cache
from fuser.errors import CudaError, FuserError
from fuser.options import VARIABLES, read_variable, resolve_options
from fuser.targets.cuda import driver, nvrtc
from fuser.targets.cuda.launcher import DriverLauncher


def info() -> None:
    for name, value in _facts():
        print(f"{name:<14}{value}")
    cache()


def _facts() -> Iterator[tuple[str, str]]:
    yield "fuser", _installed("fuser-jit")
    yield "Python", platform.python_version()
    yield "torch", f"{torch.__version__}, built with CUDA {torch.version.cuda or 'off'}"
    yield "cuda-bindings", _installed("cuda-bindings")
    try:
        known = nvrtc.capabilities()
        yield "NVRTC", "{}.{}, for sm_{} to sm_{}".format(*nvrtc.version(), known[0], known[-1])
    except CudaError as error:
        yield "NVRTC", str(error)
    try:
        yield "driver", "supports CUDA {}.{}".format(*driver.version())
        for index in range(driver.call("cuDeviceGetCount")):
            yield f"cuda:{index}", _describe_device(index)
    except CudaError as error:
        yield "driver", str(error)
    for variable in filter(None, map(read_variable, VARIABLES)):
        yield "environment", "=".join(variable)


def _installed(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "not installed by pip"


def _describe_device(index: int) -> str:
    device = driver.device(index)
    text = f"{device.name}, {device.gpu.arch}, {device.gpu.sms} SMs"
    try:
        DriverLauncher(index, resolve_options())
    except CudaError as error:
        return f"{text}. {error}"
    return f"{text}, kernels built for {nvrtc.architecture(device.gpu.capability)}"


def cache(clear: bool = False) -> None:
    options = resolve_options()
    kernels = disk_cache(options.cache_dir, options.cache_mib)
    if clear:
        kernels.shrink(0)
    entries = kernels.entries()
    size = f"{sum(entry.size for entry in entries) / 2**20:.2f} of at most {options.cache_mib} MiB"
    print(f"{'cache':<14}{options.cache_dir}: {len(entries)} kernels, {size}")
    if clear and entries:
        raise FuserError(f"not allowed to delete the files in {options.cache_dir}")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m fuser", description="A fusion JIT for PyTorch graphs.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="versions, devices and NVRTC")
    cache_parser = commands.add_parser("cache", help="the disk cache of compiled kernels")
    cache_parser.add_argument("action", nargs="?", choices=["size", "clear"], default="size")
    commands.add_parser("demo", help="fuse a transformer block, on the GPU or else in the simulator")
    chosen = parser.parse_args(arguments)
    try:
        if chosen.command == "info":
            info()
        elif chosen.command == "cache":
            cache(clear=chosen.action == "clear")
        else:
            importlib.import_module("fuser.demo").main()
    except FuserError as error:
        print(f"fuser: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
