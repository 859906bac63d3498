"""Lines up two loop nests that touch one buffer, by reading their offsets as mixed-radix numbers."""

from __future__ import annotations

from collections.abc import Sequence

from fuser.ir.digits import Digit, digits_of
from fuser.ir.index import ONE, ZERO, Axis, Expr, Variable, divides, product, recombine


def _missing_digits(axis: Axis, digits: Sequence[Digit]) -> list[Digit] | None:
    """The digits of an axis along which the offset stands still, low ones first."""
    own, missing, reach = [digit for digit in digits if digit.axis == axis], [], ONE
    while own or reach != axis.extent:
        lowest = next((d for d in own if all(divides(d.unit * d.base, o.unit) for o in own if o != d)), None)
        start = lowest.unit if lowest else axis.extent
        if (own and not lowest) or not divides(reach, start):
            return None
        if start != reach:
            missing.append(Digit(axis, reach, start // reach, ZERO))
        reach = start * lowest.base if lowest else start
        own = [digit for digit in own if digit != lowest]
    return missing


def match(
    guest_axes: Sequence[Axis], guest: Expr, host_axes: Sequence[Axis], host: Expr, numel: Expr
) -> dict[Variable, Expr] | None:
    """The guest's axes in terms of the host's, so that the two offsets become equal.

    The result maps the guest's domain one to one onto some whole axes of the host.
    """
    guest_digits, host_digits = digits_of(guest, numel), digits_of(host, numel)
    if guest_digits is None or host_digits is None:
        return None
    if any(_missing_digits(axis, host_digits) != [] for axis in host.axes):
        return None
    values = dict.fromkeys(guest_axes, ZERO)
    for digit in guest_digits:
        values[digit.axis] += host // digit.stride % digit.base * digit.unit
    missing = [_missing_digits(axis, guest_digits) for axis in reversed(guest_axes)]
    if None in missing:
        return None
    if broadcast := [digit for digits in missing for digit in digits or ()]:
        extent = product(digit.base for digit in broadcast)
        spare = next((a.expr for a in host_axes if a not in host.axes and a.extent == extent), None)
        if spare is None:
            return None
        for digit in broadcast:
            values[digit.axis] += spare % digit.base * digit.unit
            spare //= digit.base
    return {axis: recombine(value) for axis, value in values.items()}
