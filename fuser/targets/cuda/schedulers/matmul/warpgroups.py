"""Products by Hopper's `wgmma`, whose operands a producer warpgroup brings in by TMA.

No thread touches the operands, so they must be plain strided views. Other products go to `mma.sync`.
"""

from __future__ import annotations

from dataclasses import dataclass

from fuser.gpu import KIB, Gpu
from fuser.ir.fusion import Load
from fuser.ir.index import ONE, Axis
from fuser.ir.vectors import tiled_strides
from fuser.schedule.problem import Problem, Traits, clamp, divide_up, power_of_two_above
from fuser.schedule.schedule import Schedule
from fuser.schedule.stage import Nest
from fuser.targets.cuda.schedulers.matmul.product import block_tiles, finish_product, oriented, result_bytes

DEPTH = 64  # one swizzled row of 128 bytes
MIN_SLOTS, MAX_SLOTS = 3, 6
MBARRIER_BYTES = KIB


@dataclass(frozen=True)
class Warpgroups:
    """A `wgmma` product's tile and pipeline. Each 64 rows have a consumer warpgroup."""

    rows: int
    cols: int
    slots: int
    name = "wgmma matmul"

    def apply(self, traits: Traits) -> Schedule:
        batch, m, n, k = traits.main
        s = Schedule(traits.fusion)
        s.rewrite(oriented, m, n, False)
        s.cheaper_arithmetic()
        dot = next(stage for stage in s.stages if stage.is_reduction)

        def block_nest(*more: Axis) -> tuple[Nest, tuple[Axis, Axis]]:
            nest = s.nest(batch, m, n, *more)
            return nest, block_tiles(s, nest, batch, m, n, self.rows, self.cols)

        for side, load in enumerate(dot.producers):
            assert isinstance(load.value, Load)
            nest, within = block_nest(k)
            chunk, depth = s.split(nest, k, DEPTH, names=("chunk", "depth"))
            order = [within[side], depth]
            if (tiled_strides(load.value) or {})[k] != ONE:  # transposed, in strips of 64
                strip, across = s.split(nest, within[side], DEPTH, names=("strip", "across"))
                s.unroll(nest, strip)
                order = [strip, depth, across]
            s.reorder(nest, chunk, *order)
            s.transform_like(nest, [load])
            s.set_memory(load, "shared")
            s.pipeline(load, self.slots, bulk=True)
        nest, (rows, cols) = block_nest(k)
        chunk, depth = s.split(nest, k, DEPTH, names=("chunk", "depth"))
        group, own_rows = s.split(nest, rows, 64, names=("warpgroup", "mma_m"))
        step, own_depth = s.split(nest, depth, 16, names=("step_k", "mma_k"))
        s.parallelize(nest, group, "thread.y")
        s.unroll(nest, step)
        s.reorder(nest, chunk, step, own_rows, cols, own_depth)
        s.transform_like(nest, [dot])
        s.tensorize(dot, own_rows, cols, own_depth)
        return finish_product(s, traits, dot, *block_nest(), dot.producers)


def choose(problem: Problem, gpu: Gpu) -> Warpgroups | None:
    traits = problem.traits
    assert traits.dot
    (batch, m, n, k), depth_axis = map(problem.extent, traits.main), traits.main[3]
    for operand, side in zip(traits.dot.operands, traits.main[1:3]):
        strides = tiled_strides(operand) if isinstance(operand, Load) else None
        if (
            not strides
            or not {side, depth_axis} <= strides.keys()
            or ONE not in (strides[side], strides[depth_axis])
        ):
            return None
    if gpu.capability != 90 or traits.sides or min(m, n, k - 1) < DEPTH:
        return None
    rows, cols = clamp(power_of_two_above(m), 64, 128), clamp(power_of_two_above(n), 64, 256)

    def blocks() -> int:
        return batch * divide_up(m, rows) * divide_up(n, cols)

    def slots() -> int:
        return min((gpu.shared_bytes - MBARRIER_BYTES) // (2 * DEPTH * (rows + cols)), MAX_SLOTS)

    def fits() -> bool:
        return slots() >= MIN_SLOTS and result_bytes(rows, cols) <= gpu.shared_bytes - MBARRIER_BYTES

    while (blocks() < gpu.sms or not fits()) and rows + cols > 128:
        rows, cols = (rows, cols // 2) if cols >= rows else (rows // 2, cols)
    # Few tiles with a long k need it split, which only the mma.sync form does.
    return Warpgroups(rows, cols, slots()) if fits() and (2 * blocks() >= gpu.sms or k < 2048) else None
