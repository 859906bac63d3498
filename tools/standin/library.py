"""The stand-in's Python half: it hands kernels to the simulator, and lets tests see what the driver saw.

Import it only in a process that is under the stand-in.
"""

from __future__ import annotations

import ctypes
import math
import os
import threading
import traceback
from collections import deque
from collections.abc import Callable
from ctypes import POINTER, Structure, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any, NamedTuple

import torch

from tools.standin.build import LIBRARY_VARIABLE
from tools.standin.image import Image, read_image

INVALID_IMAGE, NO_BINARY_FOR_GPU, UNSUPPORTED_PTX_VERSION, NOT_FOUND = 200, 209, 222, 500
ILLEGAL_ADDRESS, ASSERT, MISALIGNED_ADDRESS, LAUNCH_FAILED = 700, 710, 716, 719
_FAULT_CODES = {"OutOfBounds": ILLEGAL_ADDRESS, "DeviceAssert": ASSERT, "Misaligned": MISALIGNED_ADDRESS}


class _Gpu(Structure):
    _fields_ = [(name, c_int) for name in ("capability", "sms", "shared_bytes", "threads_per_sm")]


class _Settings(Structure):
    _fields_ = [("gpus", _Gpu * 2), ("driver_version", c_int), ("synchronizations", c_int)]


class _Allocation(Structure):
    _fields_ = [("start", c_void_p), ("size", c_size_t), ("device", c_int)]


class _Kernel(Structure):
    _fields_ = [
        *((name, c_int) for name in ("id", "max_threads", "static_shared_bytes", "parameter_count")),
        ("parameter_sizes", POINTER(c_int)),
    ]


class _Launch(Structure):
    _fields_ = [
        *(("kernel", c_int), ("device", c_int)),
        *((name, c_uint * 3) for name in ("grid", "block", "cluster")),
        *(("shared_bytes", c_uint), ("stream", c_void_p)),
    ]


class Launched(NamedTuple):
    name: str
    device: int
    stream: int  # as torch gives it: 0 for the default stream
    thread: int


library = ctypes.CDLL(os.environ[LIBRARY_VARIABLE])
library.standin_last_refusal.restype = c_char_p
library.standin_find_allocation.restype = ctypes.c_bool

settings = _Settings.in_dll(library, "standin_settings")  # a test may change these
launches: deque[Launched] = deque(maxlen=10_000)
modules: list[Image] = []
_kernels: list[tuple[str, Any, Any]] = []  # PTX, signature, and the sizes that the library points into
_appending = threading.Lock()


def last_refusal() -> str:
    """The rule that this thread broke last."""
    return library.standin_last_refusal().decode()


def host_bytes(address: int, size: int) -> torch.Tensor:
    """Device memory, as a CPU tensor."""
    if not size:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)


def callback(*parameter_types: Any) -> Callable[[Callable[..., int | None]], Any]:
    """Make a C function that returns a CUresult. An exception is printed, and becomes a code."""

    def decorate(function: Callable[..., int | None]) -> Any:
        @torch._disable_dynamo
        def guarded(*args: Any) -> int:
            try:
                return function(*args) or 0
            except BaseException as error:
                traceback.print_exc()
                return _FAULT_CODES.get(type(error).__name__, LAUNCH_FAILED)

        return ctypes.CFUNCTYPE(c_int, *parameter_types)(guarded)

    return decorate


def _register(table: list[Any], item: Any) -> int:
    with _appending:
        table.append(item)
        return len(table) - 1


@callback(c_void_p, c_int, POINTER(c_int))
def _load(address: int, device: int, module: Any) -> int | None:
    image, capability = read_image(address), settings.gpus[device].capability
    if image is None or (image.is_cubin and image.cuda_version // 1000 > settings.driver_version // 1000):
        return INVALID_IMAGE
    if not image.is_cubin and image.cuda_version > settings.driver_version:
        return UNSUPPORTED_PTX_VERSION
    # PTX runs on any later GPU; a cubin only on later ones of its own generation.
    if image.capability > capability or (image.is_cubin and image.capability // 10 != capability // 10):
        return NO_BINARY_FOR_GPU
    module[0] = _register(modules, image)
    return None


@callback(c_int, c_char_p, POINTER(_Kernel))
def _find(module: int, name: bytes, kernel: Any) -> int | None:
    from fuser import sim

    image = modules[module]
    if f".entry {name.decode()}(" not in image.ptx:
        return NOT_FOUND
    signature = sim.signature(image.ptx, name.decode())
    sizes = (c_int * len(signature.parameters))(*(parameter.size for parameter in signature.parameters))
    # Each of an SM's four quarters has 16,384 registers, and gives them to warps 256 at a time.
    warps = 4 * (64 // math.ceil(max(image.registers, 1) / 8))
    max_threads = min(1024, 32 * warps, math.prod(signature.max_threads or (1024,)))
    index = _register(_kernels, (image.ptx, signature, sizes))
    kernel[0] = _Kernel(index, max_threads, signature.static_shared_bytes, len(sizes), sizes)
    return None


@callback(POINTER(_Launch), c_void_p)
def _run(pointer: Any, address: int) -> None:
    from fuser import sim
    from fuser.sim.tensor_maps import SIZE as MAP_BYTES
    from fuser.sim.tensor_maps import TensorMap

    launch = pointer[0]
    ptx, signature, sizes = _kernels[launch.kernel]
    args, buffers = [], {}
    for size in sizes:
        args.append(ctypes.string_at(address, size))
        address += size
        # The kernel may touch those of its device's allocations that a parameter points into.
        mapped = TensorMap.from_bytes(args[-1]) if size == MAP_BYTES else None
        found, value = (
            _Allocation(),
            c_size_t(mapped.address if mapped else int.from_bytes(args[-1][:8], "little")),
        )
        if library.standin_find_allocation(value, ctypes.byref(found)) and found.device == launch.device:
            buffers[found.start] = host_bytes(found.start, found.size)
    stream = 0 if launch.stream in (None, 1) else launch.stream
    launches.append(Launched(signature.name, launch.device, stream, threading.get_ident()))
    cluster = None if max(launch.cluster) == 1 else tuple(launch.cluster)
    geometry = tuple(launch.grid), tuple(launch.block)
    sim.launch(
        ptx, signature.name, *geometry, args, launch.shared_bytes, buffers=buffers.values(), cluster=cluster
    )


def connect() -> None:
    hooks = (c_void_p * 3).in_dll(library, "standin_hooks")
    hooks[:] = [ctypes.cast(hook, c_void_p) for hook in (_load, _find, _run)]
