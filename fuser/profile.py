"""`fuser.profile()`: what ran, and what was compiled, inside a `with` block."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from fuser.forks import new_lock


@dataclass(frozen=True)
class Fallback:
    """An op that runs in eager, and why."""

    op: str
    reason: str


@dataclass(frozen=True)
class KernelLaunch:
    """A generated kernel that ran. Only the simulator gives `counters`."""

    name: str
    counters: Any = None


@dataclass(eq=False)
class Profile:
    launches: list[KernelLaunch] = field(default_factory=list)
    compiles: int = 0
    disk_hits: int = 0
    library_calls: list[str] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)


# The open profiles of all threads, because autograd runs backward passes on threads of its own.
active: list[Profile] = []
_counting = new_lock()


@contextmanager
def profile() -> Iterator[Profile]:
    """Record what fuser does on any thread while the block runs. Profiles may nest."""
    opened = Profile()
    active.append(opened)
    try:
        yield opened
    finally:
        active.remove(opened)


def record_launch(name: str, counters: Any) -> None:
    for opened in active.copy():
        opened.launches.append(KernelLaunch(name, counters))


def record_library_call(name: str) -> None:
    for opened in active.copy():
        opened.library_calls.append(name)


def record_fallback(fallback: Fallback) -> None:
    for opened in active.copy():
        opened.fallbacks.append(fallback)


def record_binary(from_disk: bool) -> None:
    with _counting:
        for opened in active.copy():
            opened.disk_hits += from_disk
            opened.compiles += not from_disk
