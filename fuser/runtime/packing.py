"""A launch's arguments as bytes, eight to each."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

from fuser.ir.launch import Pointer, Scalar

SLOT_BYTES = 8


def packer(parameters: Sequence[Pointer | Scalar]) -> Callable[..., bytes]:
    """A function of a call's arguments, which puts the constant scalars in their places."""
    formats = tuple("P" if isinstance(item, Pointer) else item.format for item in parameters)
    constants = {
        position: item.value
        for position, item in enumerate(parameters)
        if isinstance(item, Scalar) and item.value is not None
    }
    return _packer_factory(formats, tuple(constants))(*constants.values())


@functools.lru_cache(maxsize=1024)
def _packer_factory(formats: tuple[str, ...], constants: tuple[int, ...]) -> Callable[..., Any]:
    # Generated, because a loop over the arguments would cost more than the rest of the launch.
    layout = struct.Struct("".join(f"{code}{SLOT_BYTES - struct.calcsize(code)}x" for code in formats))
    fixed = "".join(f"a{i}, " for i in constants)
    varying = "".join(f"a{i}, " for i in range(len(formats)) if i not in constants)
    values = "".join(f"a{i}.data_ptr(), " if code == "P" else f"a{i}, " for i, code in enumerate(formats))
    return eval(f"lambda {fixed}: lambda {varying}: pack({values})", {"pack": layout.pack})
