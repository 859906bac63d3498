"""Emits a load as one copy by the tensor memory accelerator (TMA), which gives 0 where out of range."""

from __future__ import annotations

from fuser.errors import ScheduleError
from fuser.ir.fusion import Load
from fuser.ir.index import ONE, ZERO
from fuser.ir.vectors import tiled_strides
from fuser.lower.builder import Builder
from fuser.lower.indexing import Indexer
from fuser.lower.kernel_ir import Buffer, BulkCopy, TensorMap
from fuser.lower.tensor_cores import SWIZZLE_ROW
from fuser.schedule.stage import Stage

SWIZZLE_BYTES = 1024  # the pattern repeats after eight rows


def copy_in_bulk(b: Builder, indexer: Indexer, stage: Stage, target: Buffer) -> None:
    load, (rows, cols) = stage.value, stage.serial[-2:]
    assert isinstance(load, Load)
    values, corner = indexer.walk(stage).values, {rows: ZERO, cols: ZERO}
    strides = tiled_strides(load) or {}
    moved = [
        [a for a in strides if values[a] - values[a].substitute({loop: ZERO}) == loop.expr]
        for loop in (cols, rows)
    ]
    place = indexer.own_place(stage)[0]
    is_box = (
        place - place.substitute(corner) == rows.expr * SWIZZLE_ROW + cols.expr
        and cols.extent == ONE * SWIZZLE_ROW
    )
    if not (is_box and all(moved) and strides[moved[0][0]] == ONE and rows.extent.high <= 256):
        raise ScheduleError(
            f"{stage} can't be copied in bulk: axis {cols} must step through 64 adjacent 16-bit elements, "
            f"axis {rows} through at most 256 aligned rows, and the buffer must be laid out by the two"
        )
    order = list(dict.fromkeys([moved[0][0], moved[1][0], *strides]))
    box = (SWIZZLE_ROW, int(rows.extent.high), *[1] * (len(order) - 2))
    offset = load.index.substitute(dict.fromkeys(order, ZERO))
    tiled = TensorMap(offset, tuple(a.extent for a in order), tuple(strides[a] for a in order[1:]), box)
    name = b.unique(f"{load.argument.name}_map")
    source = Buffer(name, load.dtype, "tensor map", ONE, argument=load.argument, tensor_map=tiled)
    target.alignment, target.in_bulk = SWIZZLE_BYTES, True
    start = b.address(target, place.substitute(corner), writes=True)
    coordinates = (values[a].substitute(corner) for a in order)
    b.intrinsic(f"copy_box{len(order)}", start, b.address(source), *coordinates, cls=BulkCopy)
