"""Ops that are broken into others while AOTAutograd traces. Importing a module registers its ops."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fuser.capture.decompositions import borrowed, distributions, for_training, foreach
from fuser.capture.decompositions.table import ALWAYS, FOR_TRAINING

__all__ = ["borrowed", "decompositions", "distributions", "for_training", "foreach"]


def decompositions(training: bool) -> dict[Any, Callable[..., Any]]:
    return ALWAYS | FOR_TRAINING if training else dict(ALWAYS)
