"""A pytest plugin for the GPU check: tests that pin the simulator run their kernels on the GPU too."""

from __future__ import annotations

from collections.abc import Iterator

import pytest
import torch

from tools.checks.mirror import mirrored


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    items[:] = [item for item in items if not hasattr(getattr(item, "function", None), "is_about_standin")]


@pytest.fixture(autouse=True, scope="session")
def simulated_launches_are_mirrored() -> Iterator[None]:
    if torch.cuda.is_available():
        with mirrored():
            yield
    else:
        yield
