"""The result of `fuser.explain`."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from fuser.profile import Fallback
from fuser.runtime.target import Dim3


@dataclass(frozen=True)
class KernelReport:
    """One launch."""

    name: str
    phase: str
    scheduler: str
    source: str = field(repr=False)
    ptx: str = field(repr=False)
    cubin: bytes = field(repr=False)
    grid: Dim3
    block: Dim3
    shared_bytes: int
    registers: int
    spill_bytes: int


@dataclass(repr=False)
class Report:
    arch: str
    kernels: list[KernelReport] = field(default_factory=list)
    library_calls: list[str] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)

    def __repr__(self) -> str:
        rows = [("kernel", "phase", "scheduler", "grid", "block", "shared", "registers", "spills")]
        for k in self.kernels:
            shapes = ("x".join(map(str, dims)) for dims in (k.grid, k.block))
            rows.append(
                (
                    k.name,
                    k.phase,
                    k.scheduler,
                    *shapes,
                    *map(str, (k.shared_bytes, k.registers, k.spill_bytes)),
                )
            )  # type: ignore[arg-type]
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = [f"{len(self.kernels)} generated launch{'es' * (len(self.kernels) != 1)} for {self.arch}"]
        lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows if self.kernels]
        calls = ", ".join(f"{name} x{count}" for name, count in Counter(self.library_calls).items())
        lines += [f"library calls: {calls or 'none'}", f"fallbacks:{'' if self.fallbacks else ' none'}"]
        lines += [f"  {f.op} x{count}: {f.reason}" for f, count in Counter(self.fallbacks).items()]
        return "\n".join(lines)
