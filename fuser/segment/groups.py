"""Groups of units that share a kernel, and the test of whether two can become one.

A group loops over one flat axis, or if it reduces, over two: `row`, and `col`, which is inner in memory.
A matrix product has four: `batch`, `m`, `n` and `k`. Every member's indices are expressions in those axes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from fuser.ir.graph import Input, Scan, is_dot
from fuser.ir.index import ONE, Axis, Expr, Variable, axis, product
from fuser.ir.layout import Indices, at, dense_strides, offset_of, substitute_all, unflatten
from fuser.ir.program import Sizes
from fuser.ir.summary import Summary
from fuser.segment.matching import match
from fuser.segment.units import Unit, memory_order

MAX_TENSORS = 1200  # NVRTC's time grows faster than the source
MAX_UNITS = 48
MAX_BUFFERS = 160  # a launch takes 4 KiB of parameters

Touches = dict[Input, dict[Expr | None, None]]  # the offsets in order, as a set


@dataclass(frozen=True)
class Placement:
    """A unit's indices in its group's axes, and the axis that it reduces or scans."""

    indices: Indices
    over: Axis | None

    @property
    def axes(self) -> frozenset[Axis]:
        return frozenset().union(*(index.axes for index in self.indices))


@dataclass(eq=False)
class Group:
    """`sides` are unrelated pointwise groups that ride along in the same launch."""

    axes: tuple[Axis, ...]
    members: dict[Unit, Placement]
    reads: Touches
    writes: Touches
    sides: list[Group] = field(default_factory=list)

    @property
    def is_pointwise(self) -> bool:
        return len(self.axes) == 1

    @property
    def numel(self) -> Expr:
        return product(a.extent for a in self.axes)

    @property
    def units(self) -> list[Unit]:
        return [unit for group in (self, *self.sides) for unit in group.members]


def is_too_large(units: list[Unit]) -> bool:
    buffers = {buffer for unit in units for buffer, _ in (*unit.reads, *unit.writes)}
    return len(buffers) > MAX_BUFFERS or sum(len(unit.inlined) + 1 for unit in units) > MAX_TENSORS


def group_of(unit: Unit, hints: Sizes, bases: dict[Input, Input]) -> Group:
    """`bases` has the input that each eagerly made view shares memory with."""
    order = [dim for dim in unit.order if unit.shape[dim] != ONE]
    reduced = [dim for dim in order if dim in unit.accumulates]
    kept = [dim for dim in order if dim not in reduced]
    runs = {"i": kept} if not reduced else dict(zip(("row", "col"), (kept, reduced)))
    if reduced and order[-1] not in reduced:
        runs = {"row": reduced, "col": kept}
    if unit.accumulates and is_dot(unit.tensors[0]):
        *batch, m, n, _ = range(len(unit.shape))
        runs = {"batch": batch, "m": [m], "n": [n], "k": reduced}
    axes, over = [], None
    indices = [axis("", 1).expr] * len(unit.shape)
    for name, dims in runs.items():
        extents = [unit.shape[dim] for dim in dims]
        axes.append(axis(name, product(extents)))
        over = axes[-1] if dims is reduced else over
        for dim, index in zip(dims, unflatten(axes[-1].expr, extents)):
            indices[dim] = index
    here = at(unit.shape, indices)

    def touches(accesses: list[tuple[Input, Indices | None]]) -> Touches:
        found: Touches = {}
        for buffer, where in accesses:
            strides = dense_strides(buffer.shape, memory_order(buffer.strides, hints))
            offset = None if where is None else offset_of(substitute_all(where, here), strides)
            found.setdefault(buffer, {})[offset] = None
            if buffer in bases:
                found.setdefault(bases[buffer], {})[None] = None
        return found

    members = {unit: Placement(tuple(indices), over)}
    return Group(tuple(axes), members, touches(unit.reads), touches(unit.writes))


class Merger:
    """`refusal` asks the target's schedulers; `position` orders units so that producers come first."""

    def __init__(
        self,
        hints: Sizes,
        position: dict[Unit, int],
        inputs: set[Input],
        refusal: Callable[[Summary], str | None],
    ) -> None:
        self.hints, self.position, self.inputs, self.refusal = hints, position, inputs, refusal

    def merge(self, a: Group, b: Group) -> Group | str:
        """The merged group, or the reason why there is none."""
        if len(a.members) + len(b.members) > MAX_UNITS or is_too_large(a.units + b.units):
            return "the kernel would be too large"
        host, guest = sorted((a, b), key=lambda g: (g.is_pointwise, -len(g.members)))
        reason = "their loops can't be lined up"
        for values in self._alignments(host, guest):
            merged = _combine(host, guest, values, self.position)
            if merged is None:
                reason = "they reduce over different axes"
            elif not (reason := _hazard(merged, host, guest) or self._unschedulable(merged) or ""):
                return merged
        return reason

    def _alignments(self, host: Group, guest: Group) -> Iterator[dict[Variable, Expr]]:
        theirs, ours = guest.reads | guest.writes, host.reads | host.writes
        shared = [buffer for buffer in theirs if buffer in ours]
        shared.sort(key=lambda buffer: -buffer.numel.evaluate(self.hints))
        tried = []
        for buffer in shared[:4]:
            for guest_offset in list(theirs[buffer])[:2]:
                for host_offset in list(ours[buffer])[:2]:
                    if guest_offset is not None and host_offset is not None:
                        values = match(guest.axes, guest_offset, host.axes, host_offset, buffer.numel)
                        if values and values not in tried:
                            tried.append(values)
                            yield values

    def _unschedulable(self, group: Group) -> str | None:
        if group.is_pointwise:
            one_each = all(placement.axes == group.axes[0].expr.axes for placement in group.members.values())
            return None if one_each else "their sizes differ"
        if any(unit.accumulates and is_dot(unit.tensors[0]) for unit in group.members):
            first, *rest = sorted(group.members.values(), key=lambda placement: not placement.over)
            result = first.axes - {first.over}
            is_epilogue = (
                first.over and len(group.axes) == 4 and all(p.axes == result and not p.over for p in rest)
            )
            if not is_epilogue:
                return "a matrix product takes only pointwise work on its result"
            # Where k is split, only work on the result waits for the other blocks.
            if any(unit.target in self.inputs for unit in _before_accumulation(group)):
                return "other blocks might still read what it overwrites"
            return None
        reduced_before: dict[Input, frozenset[Axis]] = {}
        reduced, scanned, needed_again = set[Axis](), set[Axis](), set[Axis]()
        for unit, placement in group.members.items():
            upstream = frozenset().union(*(reduced_before.get(buffer, ()) for buffer, _ in unit.reads))
            needed_again |= upstream & placement.axes
            if placement.over and isinstance(unit.tensors[0], Scan):
                scanned.add(placement.over)
            elif placement.over:
                reduced.add(placement.over)
                upstream |= {placement.over}
            reduced_before.update((buffer, upstream) for buffer, _ in unit.writes)
            lacking = {a for a in group.axes if a.extent != ONE} - placement.axes
            if not lacking <= upstream:
                # Blocks along an axis that nothing upstream reduces don't wait for each other.
                if unit.target in self.inputs:
                    return "other blocks might still read what it overwrites"
                if not lacking <= {p.over for p in group.members.values()}:
                    return "it would be repeated for every row"
        row, col = group.axes
        names = [frozenset(a.name for a in axes) for axes in (reduced, scanned, needed_again)]
        extents = (row.extent.evaluate(self.hints), col.extent.evaluate(self.hints))
        return self.refusal(Summary(*extents, col.extent.value is not None, *names))


def _before_accumulation(group: Group) -> Iterator[Unit]:
    """The members that use no result of the group's reductions."""
    results: set[Input] = set()
    for unit, placement in group.members.items():
        if placement.over or any(buffer in results for buffer, _ in unit.reads):
            results.update(buffer for buffer, _ in unit.writes)
        else:
            yield unit


def _combine(
    host: Group, guest: Group, values: dict[Variable, Expr], position: dict[Unit, int]
) -> Group | None:
    new_axis: dict[Axis | None, Axis | None] = {None: None}
    if not guest.is_pointwise:
        for old in guest.axes:
            same = [a for a in host.axes if a.extent == old.extent and a.expr.axes == values[old].axes]
            if not same:
                return None
            new_axis[old] = same[0]
    members = dict(host.members)
    for unit, placement in guest.members.items():
        over = new_axis[placement.over]
        if (
            placement.over
            and over
            and isinstance(unit.tensors[0], Scan)
            and values[placement.over] != over.expr
        ):
            return None
        members[unit] = Placement(substitute_all(placement.indices, values), over)

    def joined(ours: Touches, theirs: Touches) -> Touches:
        moved = {b: {o and o.substitute(values): None for o in offsets} for b, offsets in theirs.items()}
        return ours | {buffer: ours.get(buffer, {}) | offsets for buffer, offsets in moved.items()}

    members = dict(sorted(members.items(), key=lambda member: position[member[0]]))
    return Group(host.axes, members, joined(host.reads, guest.reads), joined(host.writes, guest.writes))


def _hazard(merged: Group, a: Group, b: Group) -> str | None:
    """Within a kernel, a buffer that is written may be read only by the thread that writes each element."""
    for buffer, offsets in merged.writes.items():
        touched = offsets | merged.reads.get(buffer, {})
        if buffer in merged.reads and (None in touched or len(touched) > 1):
            return "one reads elements that other threads of the other write"
        if buffer in a.writes and buffer in b.writes and any(unit.scatters for unit in merged.members):
            return "a scatter needs its destination filled first"
    return None
