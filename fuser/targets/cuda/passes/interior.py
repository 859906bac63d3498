"""Gives a streaming loop with ragged vectors a second body, with no masks, for a thread that is far
from an edge.
"""

from __future__ import annotations

from fuser.ir.index import ZERO, Axis, Expr, by_index
from fuser.ir.mask import NEVER, Mask, nonnegative
from fuser.lower import kernel_ir as ir
from fuser.lower.builder import Body, Builder
from fuser.lower.kernel_ir import Node, Statement


def split_interior(b: Builder) -> None:
    def rule(loop: Statement) -> Body | None:
        if isinstance(loop, ir.Loop) and loop.kind == "serial" and (body := _versions(b, loop.body)):
            return (b.changed(loop, body=body),)
        return None

    b.kernel.body = b.rewrite(b.kernel.body, rule)


def _is_own_business(node: Node) -> bool:
    """Threads take different branches, so nothing in them may involve another thread."""
    if isinstance(node, ir.Read | ir.Write):
        return node.buffer.memory != "shared" and not node.buffer.contended
    is_shuffle = isinstance(node, ir.Call) and node.op.startswith("shuffle")
    is_serial = isinstance(node, ir.Loop) and node.kind == "serial"
    return not (is_shuffle or is_serial or isinstance(node, ir.Intrinsic | ir.Bind))


def _at_worst(bound: Expr, inner: set[Axis]) -> Expr | None:
    """The bound's least value over the inner loops, if it is linear in them."""
    steps = {a: by_index(bound).get((a,), ZERO).constant for a in inner & bound.axes}
    if not (bound - sum(a.expr * step for a, step in steps.items())).axes.isdisjoint(inner):
        return None
    return bound.substitute({a: a.extent - 1 if step < 0 else ZERO for a, step in steps.items()})


def _versions(b: Builder, body: Body) -> Body | None:
    nodes = list(ir.walk(*body))
    loops = [node for node in nodes if isinstance(node, ir.Loop)]
    lanes, inner = (
        {loop.axis for loop in loops if loop.kind.endswith("vector")},
        {loop.axis for loop in loops},
    )
    masks = [node.mask for node in nodes if isinstance(node, ir.Read | ir.Write | ir.Test)]
    worst = {bound: _at_worst(bound, inner) for mask in masks for bound in mask.bounds}
    lifted = {bound: least for bound, least in worst.items() if least}
    interior = nonnegative(*lifted.values())
    if (
        not any(bound.axes & lanes for bound in lifted)
        or interior == NEVER
        or not all(map(_is_own_business, nodes))
    ):
        return None

    def unmasked(node: Node) -> Node | None:
        if isinstance(node, ir.Read | ir.Write | ir.Test):
            return b.changed(
                node, mask=Mask(tuple(bound for bound in node.mask.bounds if bound not in lifted))
            )
        return None

    return b.branches(interior, tuple(b.replace_nodes(statement, unmasked) for statement in body), body)
