"""Finds a kernel's parameters, and leaves to the host what it can compute once for all threads."""

from __future__ import annotations

from collections.abc import Iterator
from enum import Enum, auto
from functools import lru_cache

import torch

from fuser.ir.index import Atom, BinaryAtom, Expr, Variable, is_nonnegative, size
from fuser.ir.mask import Mask
from fuser.lower import kernel_ir as ir
from fuser.lower.builder import Builder
from fuser.lower.kernel_ir import HostValue, LoweredKernel


def _expressions(kernel: LoweredKernel) -> Iterator[Expr]:
    yield from (buffer.offset for buffer in kernel.shared)
    for node in ir.walk(*kernel.body):
        if isinstance(node, ir.Loop):
            yield node.axis.extent
        for part in node.parts().values():
            yield from part.bounds if isinstance(part, Mask) else [part] if isinstance(part, Expr) else []


class Division(Enum):
    """How a quotient or remainder of indices is computed."""

    MULTIPLYING = auto()  # by a multiplier that the host prepares, since dividers are slow or absent
    UNSIGNED = auto()
    FLOORED = auto()


def division_for(atom: BinaryAtom, may_multiply: bool = True) -> Division:
    if not is_nonnegative(atom.left):
        return Division.FLOORED
    return Division.MULTIPLYING if may_multiply and atom.right.value is None else Division.UNSIGNED


def collect_parameters(b: Builder) -> None:
    kernel = b.kernel
    used: dict[ir.Buffer, None] = {}
    for node in ir.walk(*kernel.body):
        used.update({p: None for p in node.parts().values() if isinstance(p, ir.Buffer)})
    external = [buffer for buffer in used if buffer.memory in ("global", "parameter", "tensor map")]
    kernel.buffers = sorted(external, key=lambda x: (0, *x.argument.rank) if x.argument else (1,))
    declared = [node.buffer for node in ir.walk(*kernel.body) if isinstance(node, ir.Declare)]
    kernel.scratch = [buffer for buffer in kernel.buffers if buffer.zeroed or buffer in declared]
    seen: set[Atom] = set()
    values: dict[HostValue, str] = {}

    def visit(expr: Expr) -> None:
        for atom in (atom for monomial in expr.terms for atom in monomial if atom not in seen):
            seen.add(atom)
            if atom.is_size:
                values[HostValue(atom.expr)] = atom.name if isinstance(atom, Variable) else b.unique("size")
            elif isinstance(atom, BinaryAtom):
                visit(atom.left)
                visit(atom.right)
                multiplies = atom.kind in ("//", "%") and division_for(atom) is Division.MULTIPLYING
                if multiplies and HostValue(atom.right, "shift") not in values:
                    name = b.unique("divisor")
                    values.update({HostValue(atom.right, r): f"{name}_{r}" for r in ("multiplier", "shift")})

    for expr in _expressions(kernel):
        visit(expr)
    kernel.scalars = {size(name): value for value, name in values.items()}


@lru_cache(maxsize=1024)
def divider(role: str, index_dtype: torch.dtype, divisor: int) -> int:
    """The "multiplier" or "shift" of `multiply_to_divide` (Granlund and Montgomery, 1994), signed."""
    bits, divisor = 8 * index_dtype.itemsize, max(divisor, 1)
    shift = (divisor - 1).bit_length()
    multiplier = (((1 << shift) - divisor) << bits) // divisor + 1
    return shift if role == "shift" else multiplier - (multiplier >> (bits - 1) << bits)
