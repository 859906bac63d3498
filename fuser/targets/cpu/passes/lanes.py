"""Maps a GPU-shaped kernel onto what the printer knows: one vector of lanes, and two dimensions of tasks.

Lanes run each statement in lockstep, so shared memory needs no barriers.
"""

from __future__ import annotations

from collections.abc import Sequence

from fuser.ir.index import ONE, axis, product
from fuser.lower import kernel_ir as ir
from fuser.lower.builder import Builder
from fuser.schedule.stage import BLOCKS, THREADS


def map_to_lanes(b: Builder) -> None:
    _collapse(b, THREADS)
    _collapse(b, BLOCKS[1:])
    _spill_indexed_locals(b)


def _collapse(b: Builder, names: Sequence[str]) -> None:
    """The first of these dimensions takes in the others, as its higher digits."""
    kernel, parts = b.kernel, [b.kernel.dimensions[name] for name in names]
    if all(part.extent == ONE for part in parts[1:]):
        return
    whole = axis(names[0], product(part.extent for part in parts))
    digits = {
        part: whole.expr // product(lower.extent for lower in parts[:k]) % part.extent
        for k, part in enumerate(parts)
    }
    kernel.body = tuple(b.substituted(statement, digits) for statement in kernel.body)
    kernel.dimensions = kernel.dimensions | {name: axis(name, 1) for name in names} | {names[0]: whole}


def _spill_indexed_locals(b: Builder) -> None:
    """A local buffer is an array of whole vectors. Where lanes index it differently, it has to be memory."""
    kernel, lane = b.kernel, b.kernel.dimensions["thread.x"]
    accesses = (node for node in ir.walk(*kernel.body) if isinstance(node, ir.Read | ir.Assign))
    spilled = {x.buffer for x in accesses if x.buffer.memory == "local" and lane in x.index.axes}
    for buffer in spilled:
        buffer.memory, buffer.size = "shared", buffer.size * lane.extent

    def interleaved(node: ir.KernelNode) -> ir.KernelNode | None:
        if isinstance(node, ir.Read | ir.Assign) and node.buffer in spilled:
            return b.changed(node, index=node.index * lane.extent + lane.expr)
        return None

    if spilled:
        kernel.body = tuple(b.replace_nodes(statement, interleaved) for statement in kernel.body)
