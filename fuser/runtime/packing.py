"""A launch's arguments as bytes, eight to each."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

from fuser.ir.index import Expr, Variable
from fuser.ir.launch import ByValue, Pointer
from fuser.runtime.expressions import as_python, size_names

SLOT_BYTES = 8


def packer(parameters: Sequence[Pointer | ByValue], sizes: Sequence[Variable]) -> Callable[..., bytes]:
    """A function of a call's arguments and sizes, which computes the other parameters."""
    names, values, arguments, fixed = size_names(sizes), [], [], dict[str, Any]()
    for k, item in enumerate(parameters):
        if isinstance(item, Pointer) or item.value is None:
            arguments.append(f"a{k}")
            values.append(f"a{k}.data_ptr()" if isinstance(item, Pointer) else f"a{k}")
            continue
        if isinstance(item.value, Expr):
            value = as_python(item.value, names)
        else:
            fixed[value := f"constant{k}"] = item.value
        if item.convert:
            fixed[f"convert{k}"] = item.convert
        values.append(f"convert{k}({value})" if item.convert else value)
    formats = tuple("P" if isinstance(item, Pointer) else item.format for item in parameters)
    source = f"lambda {', '.join(fixed)}: lambda {', '.join([*arguments, *names.values()])}: "
    return _compiled(f"{source}pack({', '.join(values)})", formats)(*fixed.values())


@functools.lru_cache(maxsize=1024)
def _compiled(source: str, formats: tuple[str, ...]) -> Callable[..., Any]:
    # Generated, because a loop over the arguments would cost more than the rest of the launch.
    layout = struct.Struct("".join(f"{code}{SLOT_BYTES - struct.calcsize(code)}x" for code in formats))
    return eval(source, {"pack": layout.pack})
