"""What the executor asks of whatever runs kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from fuser.gpu import Gpu

Dim3 = tuple[int, int, int]


@dataclass(frozen=True)
class Source:
    """One kernel's text. `name` is its `extern "C"` entry point."""

    name: str
    text: str


@dataclass(frozen=True, eq=False)
class Binary:
    """A compiled kernel. `cubin` is empty where only the driver can finish the PTX."""

    name: str
    source: str
    ptx: str
    cubin: bytes
    registers: int
    spill_bytes: int


@dataclass(frozen=True)
class Pointer:
    """A tensor parameter. A `fresh` one holds nothing yet; a `zeroed` one is cleared before the launch."""

    fresh: bool = False
    zeroed: bool = False


@dataclass(frozen=True)
class MappedTensor(Pointer):
    """A tensor of 16-bit elements that the kernel gets as a TMA descriptor, with the 128-byte swizzle.

    Axes go from the innermost, which has no stride. The offset and the strides count bytes.
    """

    offset: int = 0
    sizes: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    box: tuple[int, ...] = ()


@dataclass(frozen=True)
class Scalar:
    """A by-value parameter, in `struct`'s notation. With no `value`, each call brings one."""

    format: str
    value: int | float | None = None


@dataclass(frozen=True)
class LaunchSpec:
    """All of a launch that stays the same from call to call."""

    grid: Dim3
    block: Dim3
    shared_bytes: int
    parameters: tuple[Pointer | Scalar, ...]
    cluster: Dim3 = (1, 1, 1)
    overlaps: bool = False  # the kernel itself waits for the one before it


# Takes, in the parameters' order, a tensor for each Pointer and a number for each Scalar without a value.
Launch = Callable[..., None]


class Target(Protocol):
    def compile(self, sources: Sequence[Source]) -> list[Binary | Exception]:
        """Compile in parallel. A kernel that fails gives its CompileError and doesn't stop the others."""

    def prepare(self, binary: Binary, spec: LaunchSpec) -> Launch:
        """Do once whatever need not be done at each launch."""


class GpuTarget(Target, Protocol):
    gpu: Gpu
