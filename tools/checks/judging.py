"""How the GPU check tells a right result from a wrong one."""

from __future__ import annotations

from collections.abc import Callable
from traceback import print_exc
from typing import Any

import torch
from torch import Tensor

# Of ‖result - reference‖ / ‖reference‖. Twice eager's own error passes too.
LIMITS = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}


class Failed(Exception):
    """A wrong result, as against a crash."""


class Skipped(Exception):
    """The case doesn't apply to this machine."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise Failed(problem)


def relative_error(result: Tensor, reference: Tensor) -> float:
    exact = reference if reference.is_floating_point() else reference.float()
    return ((result.to(exact.dtype) - exact).norm() / exact.norm()).item()


def require_close(result: Tensor, reference: Tensor, what: str) -> None:
    require(result.shape == reference.shape, f"{what} has shape {list(result.shape)}")
    if result.is_floating_point():
        error = relative_error(result, reference.double())
        require(error <= LIMITS[result.dtype], f"{what} has error {error:.1e}")
    else:
        require(torch.equal(result, reference), f"{what} differs")


def attempt(run: Callable[[], Any]) -> Any:
    """A rival that can't run leaves a gap in the table, and its traceback in the log."""
    try:
        return run()
    except Exception:
        print_exc()
        return None
