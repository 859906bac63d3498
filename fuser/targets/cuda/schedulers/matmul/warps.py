"""Products by `mma.sync`.

What an operand loads goes through a pipeline of shared tiles as it is, packed or not. Any work on it is done
in registers, after each thread has read the elements that it gives to the instruction.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from fuser.gpu import VECTOR_BYTES, Gpu
from fuser.ir.fusion import Load, Value
from fuser.ir.index import Axis, Variable, divides
from fuser.schedule.problem import Problem, Traits, clamp, divide_up, power_of_two_above
from fuser.schedule.schedule import Schedule
from fuser.schedule.stage import UNROLL, VECTOR, Nest, Stage, Use
from fuser.schedule.tensor_cores import K_BYTES
from fuser.schedule.tiling import SPLITS, tile
from fuser.targets.cuda.schedulers.matmul.decoding import in_pairs
from fuser.targets.cuda.schedulers.matmul.product import (
    block_tiles,
    dot_of,
    finish_product,
    loads_of,
    oriented,
    result_bytes,
    step_along,
    thread_levels,
    unroll_all,
)

BANK_BYTES = 128
RUN = 8  # adjacent elements of k that a thread takes, where the order of k is permuted
MIN_CHUNKS_PER_SPLIT = 4


def _tiled_loads(operand: Value, k: Axis) -> list[Load]:
    """Not those that stand still along k, such as a group's scale: they come from the cache."""
    return [load for load in loads_of(operand) if not load.operands and step_along(load, k, 4)]


def _element_bytes(load: Load, k: Axis) -> float:
    return load.dtype.itemsize / (1 if step_along(load, k) else 2)


@dataclass(frozen=True)
class Warps:
    """`rows` go with the instruction's 16 and `cols` with its 8: m and n, unless they are `swapped`.

    With `permuted`, a thread takes runs of k, which suits packed weights. Both operands agree on the order.
    """

    rows: int
    cols: int
    depth: int
    warp_rows: int
    warp_cols: int
    slots: int
    swapped: bool
    permuted: bool
    across_blocks: bool = False
    sizes: dict[Variable, int] = field(default_factory=dict, compare=False)
    name = "matmul"

    def shared_bytes(self, traits: Traits) -> int:
        assert traits.dot
        k, sides = traits.main[3], (self.cols, self.rows) if self.swapped else (self.rows, self.cols)
        slot = sum(
            side * self.depth * _element_bytes(load, k)
            for operand, side in zip(traits.dot.operands, sides)
            for load in _tiled_loads(operand, k)
        )
        return max(int(slot) * self.slots, result_bytes(self.rows, self.cols))

    def apply(self, traits: Traits) -> Schedule:
        return _Scheduler(self, traits).run()


class _Scheduler:
    def __init__(self, tiles: Warps, traits: Traits) -> None:
        self.tiles, self.traits = tiles, traits
        self.batch, m, n, k = traits.main
        self.sides = (n, m) if tiles.swapped else (m, n)
        self.s = s = Schedule(traits.fusion)
        s.rewrite(oriented, m, n, tiles.swapped)
        s.rewrite(in_pairs)
        s.cheaper_arithmetic()
        loads = [load for operand in dot_of(s.fusion).operands for load in _tiled_loads(operand, k)]
        self.ks: tuple[Axis, ...] = (k,)
        if tiles.permuted and not all(step_along(load, k) for load in loads):  # two weights to a byte
            self.ks = s.cut(k, 2, names=("k", "nibble"))
        self.per_word = 4 // dot_of(s.fusion).operands[0].dtype.itemsize
        self.dot = next(stage for stage in self.s.stages if stage.is_reduction)

    def _nest(self, *, with_k: bool = True) -> tuple[Nest, tuple[Axis, Axis]]:
        """A block's loops: its tile, the chunks of k, and the axes within them."""
        s, tiles = self.s, self.tiles
        nest = s.nest(self.batch, *self.sides, *self.ks * with_k)
        within = block_tiles(s, nest, self.batch, *self.sides, tiles.rows, tiles.cols)
        if with_k:
            levels = [("split", SPLITS.expr, "block.y")] * tiles.across_blocks
            self.chunk, *_, self.depth = tile(
                s, nest, self.ks[0], ("chunk", None), *levels, ("depth", tiles.depth // len(self.ks), None)
            )
        return nest, within

    def _warp_nest(self) -> tuple[Nest, list[Axis], list[Axis], list[Axis]]:
        """A warp's loops. Returns those over its instructions, those of one, and the digits of one's k."""
        s, tiles = self.s, self.tiles
        nest, within = self._nest()
        steps, own = [], []
        for loop, warps, size, dimension in zip(within, (tiles.warp_rows, tiles.warp_cols), (16, 8), "zy"):
            warp, part = s.split(nest, loop, parts=warps, names=(f"warp_{dimension}", f"{loop}_of_warp"))
            s.parallelize(nest, warp, f"thread.{dimension}")
            step, inner = s.split(nest, part, size, names=(f"step_{dimension}", f"mma_{dimension}"))
            steps.append(step)
            own.append(inner)
        span = 4 * RUN // len(self.ks) if tiles.permuted else 8 * self.per_word
        step_k, within_step = s.split(nest, self.depth, span, names=("step_k", "mma_k"))
        s.unroll(nest, step_k)
        s.reorder(nest, self.chunk, step_k, *steps)
        return nest, [step_k, *steps], own, [within_step]

    def _k_digits(self, nest: Nest, within_step: Axis) -> tuple[list[Axis], Axis, Axis, Axis]:
        """Further steps, then which word of the instruction, which thread of four, and which of a
        word's pair.
        """
        s = self.s
        if not self.tiles.permuted:
            word, rest = s.split(nest, within_step, 4 * self.per_word, names=("word", "in_word"))
            return [], word, *s.split(nest, rest, self.per_word, names=("k_quad", "k_pair"))
        quad, run = s.split(nest, within_step, parts=4, names=("k_quad", "run"))
        if len(self.ks) == 2:  # a pair is two bytes apart, so that one mask and shift serves both
            pair, step = s.split(nest, run, 2, names=("k_pair", "substep"))
            return [step], self.ks[1], quad, pair
        rest, pair = s.split(nest, run, 2, names=("word_of_run", "k_pair"))
        step, word = s.split(nest, rest, 2, names=("substep", "word"))
        return [step], word, quad, pair

    def run(self) -> Schedule:
        s, dot = self.s, self.dot
        nest, steps, own, (depth,) = self._warp_nest()
        if self.tiles.permuted:
            substeps, word, quad, pair = self._k_digits(nest, depth)
            depth = s.merge(nest, s.merge(nest, word, quad), pair, name="permuted_k")
            steps[1:1] = substeps
        unroll_all(s, nest, *steps)
        s.reorder(nest, self.chunk, *steps, *own, depth)
        ends = [
            s.cache_read(use.stage, consumers=[dot]) if isinstance(use, Use) else None for use in dot.operands
        ]
        for side, end in enumerate(ends):
            if end:
                s.recompute([end])
                self._operand(side, [stage for stage in s.stages if stage in s.flow.upstream([end])], nest)
        s.transform_like(nest, [dot])
        s.tensorize(dot, own[0], own[1], depth)
        return finish_product(s, self.traits, dot, *self._nest(with_k=False), [])

    def _operand(self, side: int, stages: list[Stage], warp_nest: Nest) -> None:
        s, k = self.s, self.ks[0]
        tiled = [stage for stage in stages if stage.value and stage.value in _tiled_loads(stage.value, k)]
        tiled = [
            load for load in tiled if self.sides[side] in load.axes or self.sides[side].extent.value == 1
        ]
        reads = [s.cache_read(load) for load in tiled]
        for load, read in zip(tiled, reads):
            self._stage_tile(load, side, warp_nest)
            s.transform_like(self._fragment_nest(side, read, in_runs=self.tiles.permuted), [read])
        rest = [stage for stage in stages if stage not in tiled]
        s.transform_like(self._fragment_nest(side, None, False), rest)
        for stage in rest:
            if stage.computes_in_pairs and stage.serial and stage.serial[-1].name == "k_pair":
                s.vectorize(stage, stage.serial[-1], required=False)

    def _fragment_nest(self, side: int, read: Stage | None, in_runs: bool) -> Nest:
        """Loops in which each thread has the elements that it gives. A `read` has them as one vector."""
        s = self.s
        nest, steps, own, (depth,) = self._warp_nest()
        half, row = s.split(nest, own[side], 8, names=("operand_half", "operand_row"))
        order = [steps[0], steps[1 + side], half]
        if read and in_runs:
            quad, lane = s.split(nest, depth, parts=4, names=("k_quad", "run"))
            lane = s.merge(nest, lane, self.ks[1]) if self.ks[1:] and self.ks[1] in read.axes else lane
        else:
            substeps, word, quad, lane = self._k_digits(nest, depth)
            order[1:1] = substeps
            if read:
                order.remove(half)
                if side and steps[2].extent.constant % 2 == 0:  # two instructions' worth makes four matrices
                    order[-1], twin = s.split(nest, steps[2], 2, names=("step_twins", "twin"))
                    word = s.merge(nest, twin, word)
                lane = s.merge(nest, s.merge(nest, word, half), lane, name="fragment")
            else:
                order.append(word)
        s.parallelize(nest, s.merge(nest, row, quad, name="operand_lane"), "thread.x")
        unroll_all(s, nest, *order, lane)
        s.reorder(nest, self.chunk, *order, lane)
        if read:
            s.reorder(nest, *(loop for loop in nest.loops if loop != lane), lane)
            s.vectorize(nest, lane, required=False)
        return nest

    def _stage_tile(self, load: Stage, side: int, warp_nest: Nest) -> None:
        """All threads copy the tile, along the axis that is contiguous in memory."""
        s, value = self.s, load.value
        assert isinstance(value, Load)
        nest, within = self._nest()
        depth = (
            s.merge(nest, self.depth, self.ks[1]) if self.ks[1:] and self.ks[1] in load.axes else self.depth
        )
        is_across = step_along(value, self.sides[side]) == 1 and step_along(value, self.ks[0]) > 2
        outer, inner = (depth, within[side]) if is_across else (within[side], depth)
        size = value.dtype.itemsize
        levels = [*thread_levels(warp_nest), ("thread_x", 32, "thread.x")]
        s.reorder(nest, self.chunk, outer, inner)
        tile(
            s,
            nest,
            s.merge(nest, outer, inner),
            ("copy", UNROLL),
            *levels,
            ("lane", min(VECTOR_BYTES // size, inner.extent.constant), VECTOR),
        )
        s.transform_like(nest, [load])
        s.set_memory(load, "shared")
        # What four threads read of a row is one unit. Rotating by it spreads adjacent rows over the banks.
        row_bytes = inner.extent.constant * size
        unit = (
            row_bytes * 4 * RUN // self.tiles.depth
            if self.tiles.permuted
            else VECTOR_BYTES * (2 if is_across and size == 4 else 1)
        )
        s.set_layout(load, outer, inner, skew=unit // size, period=max(BANK_BYTES // row_bytes, 1))
        s.pipeline(load, self.tiles.slots)


def _packed_side(traits: Traits) -> int | None:
    """The operand that is decoded from bytes, if every tile is contiguous along k."""
    assert traits.dot
    k, narrow = traits.main[3], traits.dot.operands[0].dtype.itemsize == 2
    loads = [_tiled_loads(operand, k) for operand in traits.dot.operands]
    is_along_k = all(step_along(load, k, 2) in (1, 2) for own in loads for load in own)
    packed = [side for side, own in enumerate(loads) if own and all(load.dtype.itemsize == 1 for load in own)]
    return packed[-1] if packed and narrow and is_along_k and divides(2, k.extent) else None


def _shrunk(tiles: Warps, least_depth: int) -> Warps | None:
    """The next smaller need of shared memory. A third slot is worth more than depth or area."""
    if tiles.slots > 3:
        return replace(tiles, slots=3)
    if tiles.depth > 2 * least_depth:
        return replace(tiles, depth=tiles.depth // 2)
    if smaller := _halved(tiles, 16 * tiles.warp_rows, 8 * tiles.warp_cols):
        return smaller
    if tiles.depth > least_depth:
        return replace(tiles, depth=tiles.depth // 2)
    return replace(tiles, slots=2) if tiles.slots > 2 else None


def _halved(tiles: Warps, least_rows: int, least_cols: int) -> Warps | None:
    if tiles.cols > least_cols and (tiles.cols >= tiles.rows or tiles.rows <= least_rows):
        return replace(tiles, cols=tiles.cols // 2, warp_cols=min(tiles.warp_cols, tiles.cols // 16))
    if tiles.rows > least_rows:
        return replace(tiles, rows=tiles.rows // 2, warp_rows=min(tiles.warp_rows, tiles.rows // 32))
    return None


def choose(problem: Problem, gpu: Gpu) -> Warps:
    traits = problem.traits
    assert traits.dot
    batch, m, n, k = map(problem.extent, traits.main)
    packed, size = _packed_side(traits), traits.dot.operands[0].dtype.itemsize
    swapped = m <= 8 < n  # the instruction is 16 x 8, so the few rows of a GEMV go on its short side
    long, short = (n, m) if swapped else (m, n)
    rows, cols = clamp(power_of_two_above(long), 16, 128), clamp(power_of_two_above(short), 8, 128)
    if packed is None:
        least_depth, depth, warps = (
            K_BYTES // size,
            BANK_BYTES // size,
            (min(rows // 16, 2), min(cols // 8, 4)),
        )
    elif packed == swapped:  # every warp decodes weights of its own
        least_depth, depth, cols, warps = 4 * RUN, 128, min(cols, 64), (min(rows // 16, 4), 1)
    else:
        least_depth, depth, rows, warps = 4 * RUN, 128, min(rows, 64), (1, min(cols // 8, 4))
    depth = clamp(power_of_two_above(k), least_depth, depth)
    tiles = Warps(rows, cols, depth, *warps, 4, swapped, packed is not None)

    def blocks() -> int:
        return batch * divide_up(long, tiles.rows) * divide_up(short, tiles.cols)

    least = 32 if min(rows, cols) < 64 else 64
    while blocks() < gpu.sms and (smaller := _halved(tiles, least, least)):
        tiles = smaller
    # Half an SM's shared memory lets a second block hide the first one's waits.
    while tiles.shared_bytes(traits) > gpu.shared_bytes // (2 if tiles.slots > 3 else 1):
        if not (smaller := _shrunk(tiles, least_depth)):
            break
        tiles = smaller
    # Each split writes and reads the whole result once more, which must stay small beside the operands.
    affordable = sum(problem.value(a.argument.span) * a.dtype.itemsize for a in traits.fusion.accesses)
    splits = min(
        2 * gpu.sms // blocks(), k // (tiles.depth * MIN_CHUNKS_PER_SPLIT), affordable // (48 * batch * m * n)
    )
    return replace(tiles, across_blocks=splits > 1, sizes={SPLITS: max(splits, 1)})
