"""Finds torch's private names, and decides whether the shortcuts that are built on them may be taken."""

from __future__ import annotations

import pkgutil
import warnings
from functools import cache
from typing import Any

import torch

NEWEST_TESTED = (2, 16)

looked_up: list[str] = []
missing: list[str] = []


def torch_version() -> tuple[int, ...]:
    return tuple(map(int, torch.__version__.split(".")[:2]))


def private(path: str) -> Any:
    """The object at "module:attribute", or None if this torch has none."""
    looked_up.append(path)
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        missing.append(path)
        return None


def holder_of(path: str) -> Any:
    """The module of a private variable or setting, which has to be read through it. None if it is missing."""
    private(path)
    return None if path in missing else pkgutil.resolve_name(path.partition(":")[0])


def shortcuts_are_on() -> bool:
    """A shortcut relies on how torch works inside, which only the tested versions have shown."""
    if missing or torch_version() > NEWEST_TESTED:
        _warn_once()
        return False
    return True


@cache
def _warn_once() -> None:
    problem = f"lacks {', '.join(missing)}" if missing else "is newer than those that fuser was tested with"
    warnings.warn(
        f"torch {torch.__version__} {problem}, so fuser takes none of its shortcuts through torch's private "
        "API. Results are the same, but calls cost more, and no mode replays CUDA graphs.",
        stacklevel=2,
    )
