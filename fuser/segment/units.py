"""Units: the smallest pieces of work that could be kernels. A unit is a root with all inlined into it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from fuser.ir.fusion import Argument, Load, Value
from fuser.ir.graph import Full, IndexMap, Input, Reduce, Relayout, Scan, Scatter, Tensor
from fuser.ir.index import ZERO, Expr
from fuser.ir.instantiate import Instantiator
from fuser.ir.layout import Indices, at, axes_of, dense_strides, identity, offset_of, substitute_all
from fuser.ir.mask import ALWAYS, NEVER, Mask
from fuser.ir.program import Sizes
from fuser.segment.inlining import Inlining, is_view

MAX_GATHERED_PIECES = 4
MAX_PIECES_PER_OPERAND = 3
MAX_SPARE_BOUNDS = 4  # in a piece's mask, beyond those of a box


@dataclass(eq=False)
class Unit:
    """Computes `tensors` (several only for the parts of a reduction) by a loop over `shape`.

    With a `target`, it writes its one tensor into that buffer, through `write` unless it scatters.
    `reads` and `writes` give the indices at which it touches each buffer; None is for any but plain ones.
    """

    tensors: list[Tensor]
    shape: Indices
    target: Input | None = None
    write: IndexMap | None = None
    order: tuple[int, ...] = ()  # the loop's dimensions, outermost in memory first
    reads: list[tuple[Input, Indices | None]] = field(default_factory=list)
    writes: list[tuple[Input, Indices | None]] = field(default_factory=list)
    inlined: list[Tensor] = field(default_factory=list)

    @property
    def accumulates(self) -> tuple[int, ...]:
        """The dimensions that it reduces or scans."""
        match self.tensors[0] if self.target is None else None:
            case Reduce(dims=dims):
                return dims
            case Scan(dim=dim):
                return (dim,)
        return ()

    @property
    def scatters(self) -> bool:
        return self.target is not None and self.write is None


def memory_order(strides: Indices, hints: Sizes) -> tuple[int, ...]:
    steps = [stride.evaluate(hints) for stride in strides]
    return tuple(sorted(range(len(steps)), key=lambda dim: (steps[dim] != 0, -steps[dim])))


class UnitMaker:
    """Makes the units of each root, in order. `buffers` gains one for every root that has none."""

    def __init__(self, inlining: Inlining, buffers: dict[Tensor, Input], hints: Sizes) -> None:
        self.inlining, self.buffers, self.hints = inlining, buffers, hints
        self._reductions: dict[tuple, Unit] = {}

    def buffer_of(self, tensor: Tensor) -> Input:
        return tensor if isinstance(tensor, Input) else self.buffers[tensor]

    def for_root(self, root: Tensor, template: Input) -> list[Unit]:
        """`template` is any buffer on the root's device."""
        if isinstance(root, Scatter) or self._writes_in_pieces(root):
            if root not in self.buffers:
                self._add_buffer(root, tuple(range(root.rank)), template)
            return self._piecewise(root, self.buffers[root])
        key = (root.kind, root.dims, root.operands) if isinstance(root, Reduce) else None
        if key in self._reductions:
            unit, made = self._reductions[key], []
            unit.tensors.append(root)
        else:
            unit = Unit([root], root.operands[0].shape if key else root.shape)
            self._find_reads(unit, None if unit.accumulates else self.buffers.get(root))
            made = [unit]
            if key:
                self._reductions[key] = unit
        kept = [dim for dim in range(len(unit.shape)) if not key or dim not in unit.accumulates]
        if root not in self.buffers:
            self._add_buffer(root, tuple(kept.index(dim) for dim in unit.order if dim in kept), template)
        unit.writes.append((self.buffers[root], tuple(identity(unit.shape)[dim] for dim in kept)))
        return made

    def for_copy(self, tensor: Tensor, target: Input, write: IndexMap | None = None) -> list[Unit]:
        if tensor.numel == ZERO:
            return []
        unit = Unit([tensor], tensor.shape, target, write or IndexMap(identity(tensor.shape)))
        unit.writes.append((target, None if write else identity(tensor.shape)))
        self._find_reads(unit, None if write else target)
        return [unit]

    def _add_buffer(self, root: Tensor, order: tuple[int, ...], template: Input) -> None:
        self.buffers[root] = Input(
            root.shape, root.dtype, (), dense_strides(root.shape, order), template.device
        )

    def _piecewise(self, root: Tensor, buffer: Input) -> list[Unit]:
        whole = IndexMap(identity(root.shape))
        if not isinstance(root, Scatter):
            pieces = [piece for piece in self._pieces(root) or () if piece[0] is not buffer]
            return [unit for source, write in pieces for unit in self.for_copy(source, buffer, write)]
        base, updates = root.operands[:2]
        scatter = Unit([root], updates.shape, buffer, writes=[(buffer, None)])
        self._find_reads(scatter, None)
        return [*([] if base is buffer else self.for_copy(base, buffer, whole)), scatter]

    def _pieces(self, root: Tensor) -> list[tuple[Tensor, IndexMap]] | None:
        """The sources under a chain of relayouts, each with the map that writes it into the result.

        None if they are too many or too intricate, as where strided overwrites cut each other's pieces up.
        """
        pieces: list[tuple[Tensor, IndexMap]] = []
        pending, opened = [(root, IndexMap(identity(root.shape)))], set[Tensor]()
        allowed = 0
        while pending:
            tensor, write = pending.pop()
            if not self._can_invert(tensor) or (tensor is not root and self.inlining.is_boundary(tensor)):
                pieces.append((tensor, write))
                continue
            assert isinstance(tensor, Relayout)
            allowed += MAX_PIECES_PER_OPERAND * len(tensor.pieces) * (tensor not in opened)
            opened.add(tensor)
            for source, piece in reversed(list(zip(tensor.operands, tensor.pieces))):
                assert piece.write is not None
                here = at(tensor.shape, piece.write.indices)
                mask = piece.write.mask & write.mask.substitute(here)
                if len(mask.bounds) > 2 * root.rank + MAX_SPARE_BOUNDS:
                    return None
                if mask != NEVER:
                    pending.append((source, IndexMap(substitute_all(write.indices, here), mask)))
            if len(pieces) + len(pending) > allowed:
                return None
        return pieces

    def _can_invert(self, tensor: Tensor) -> bool:
        numel = self.inlining.numel
        if not isinstance(tensor, Relayout) or not all(piece.write for piece in tensor.pieces):
            return False
        return not is_view(tensor) or 4 * numel[tensor] >= numel[tensor.operands[0]]

    def _writes_in_pieces(self, root: Tensor) -> bool:
        """Storing each piece from where it is computed beats gathering, if that spares it a kernel."""
        if not self._can_invert(root) or (pieces := self._pieces(root)) is None:
            return False
        sources = [source for source, _ in pieces if not isinstance(source, Full)]
        if len(pieces) == 1 and pieces[0][1].mask == ALWAYS and pieces[0][0].numel != root.numel:
            return False
        if len(sources) > MAX_GATHERED_PIECES or self.buffers.get(root) in sources:
            return True
        return any(
            not isinstance(leaf, Input)
            for source in sources
            for leaf in self.inlining.read_cost(source).reads
        ) and (len(pieces) > 1 or pieces[0][1].mask != ALWAYS or not self._is_permutation(pieces[0][1]))

    @staticmethod
    def _is_permutation(write: IndexMap) -> bool:
        """Whether the map only regroups digits, which merging can undo by itself. Rolls and flips do more."""
        return all(index.evaluate(defaultdict(int)) == 0 for index in write.indices)

    def _find_reads(self, unit: Unit, written: Input | None) -> None:
        own_axes = frozenset(axes_of(unit.shape))
        offsets: list[tuple[int, int, Expr]] = []

        def boundary(tensor: Tensor, indices: Indices, mask: Mask) -> Value | None:
            if not self.inlining.is_boundary(tensor):
                return None
            buffer = self.buffer_of(tensor)
            is_plain = mask == ALWAYS and all(index.axes <= own_axes for index in indices)
            unit.reads.append((buffer, indices if is_plain else None))
            offset = offset_of(indices, buffer.strides)
            offsets.append((len(offset.axes), self.inlining.bytes_of(tensor), offset))
            return Load(tensor.dtype, (), Argument(str(len(offsets)), tensor.dtype, ZERO), ZERO, ALWAYS)

        instantiator, tensor, here = Instantiator(boundary), unit.tensors[0], identity(unit.shape)
        if unit.scatters or unit.accumulates:
            for operand in tensor.operands[unit.scatters :]:
                instantiator.value(operand, here)
        elif unit.target is None:
            instantiator.compute(tensor, here)
        else:
            instantiator.value(tensor, here)
        unit.inlined = [t for t, _, _ in instantiator.instances if not self.inlining.is_boundary(t)]
        widest = max(offsets, key=lambda entry: entry[:2], default=(0, 0, ZERO))[2]
        if unit.write and not offsets and unit.target:
            widest = offset_of(unit.write.indices, unit.target.strides)
        unit.order = memory_order(written.strides if written else self._steps(widest, unit.shape), self.hints)

    def _steps(self, offset: Expr, shape: Indices) -> Indices:
        """How far a step along each axis moves the offset. Two are tried, since a roll wraps at one."""
        steps = []
        for axis in axes_of(shape):
            at_0, at_1, at_2 = (offset.evaluate(defaultdict(int, self.hints | {axis: k})) for k in range(3))
            moves = [abs(move) for move in (at_1 - at_0, at_2 - at_1) if move]
            steps.append(ZERO + min(moves, default=0))
        return tuple(steps)
