"""Takes the guards out of the iterations that don't need them, and ends loops that have overrun their axis.

for i:                          for i:
    out[i] = ... if guard   ->      if guard holds in all lanes: out[i] = ...
                                    elif it holds in some:       out[i] = ... if guard
                                    else:                        break
"""

from __future__ import annotations

from collections.abc import Collection

from fuser.ir.index import ZERO, Axis, Expr
from fuser.ir.mask import ALWAYS, NEVER, nonnegative
from fuser.lower import kernel_ir as ir
from fuser.lower.builder import Body, Builder
from fuser.lower.kernel_ir import Statement
from fuser.lower.peeling import unguarded, worst_case


def split_steady_state(b: Builder) -> None:
    def rule(loop: Statement) -> Body | None:
        if isinstance(loop, ir.Loop) and loop.kind == "serial":
            return (b.changed(loop, body=_versions(b, loop)),)
        return None

    b.kernel.body = b.rewrite(b.kernel.body, rule)


def _falls_along(bound: Expr, axes: Collection[Axis]) -> bool:
    """Whether the bound is linear in these axes, and never rises along them."""
    corner = worst_case(bound, axes)
    return corner is not None and ZERO not in corner.values()


def _versions(b: Builder, loop: ir.Loop) -> Body:
    nodes = list(ir.walk(*loop.body))
    loops = [node for node in nodes if isinstance(node, ir.Loop)]
    inner = {b.kernel.dimensions["thread.x"], *(nested.axis for nested in loops)}
    axes, looked_up = {loop.axis, *inner}, {node.variable for node in nodes if isinstance(node, ir.Bind)}
    writes = [node for node in nodes if isinstance(node, ir.Assign)]
    guards = [
        bound
        for bound in dict.fromkeys(bound for write in writes for bound in write.mask.bounds)
        if bound.axes & axes and not bound.axes & looked_up and _falls_along(bound, axes)
    ]
    own = {node.buffer for node in nodes if isinstance(node, ir.Declare)}
    common = [g for g in guards if all(g in write.mask.bounds for write in writes if write.buffer not in own)]
    some = nonnegative(*common).substitute(dict.fromkeys(inner, ZERO))
    last = {a: a.extent - 1 for a in inner}
    usual = [guard for guard in guards if nonnegative(guard.substitute(last)) != NEVER]
    has_steady_state = usual and all(nested.kind != "serial" for nested in loops)
    rest = _rolled_up(b, loop.body) if has_steady_state else loop.body
    if some != ALWAYS:
        rest = (b.make(ir.If, some, rest, (b.make(ir.Break),)),)
    if not has_steady_state:
        return rest
    return (b.make(ir.If, nonnegative(*usual).substitute(last), unguarded(b, loop.body, usual), rest),)


def _rolled_up(b: Builder, body: Body) -> Body:
    """Code that seldom runs isn't worth the time that compiling it unrolled takes."""
    return b.rewrite(body, lambda s: [b.changed(s, kind="serial")] if isinstance(s, ir.Loop) else None)
