"""Locks that a forked child never finds held.

A child has only the thread that forked. Whatever another thread was in the middle of stays half done there,
be it a cache's update, an import, or a call of LLVM or NVRTC. So a fork waits until all these locks are free.
"""

from __future__ import annotations

# Hooks run in reverse order. This module's must come after ours: it stops compiles from starting threads.
import concurrent.futures.thread  # noqa: F401
import os
import threading
from contextlib import AbstractContextManager, ExitStack
from typing import Any, TypeVar
from weakref import WeakSet

Lock = TypeVar("Lock")

_locks: WeakSet[Any] = WeakSet()
_listing = threading.RLock()
_forking = threading.local()


def awaited(lock: Lock) -> Lock:
    """Make forks wait for this lock. If its holder may itself fork, it must be reentrant."""
    with _listing:
        _locks.add(lock)
    return lock


def new_lock() -> AbstractContextManager[Any]:
    """A reentrant lock that forks wait for. `with new_lock():` keeps out forks, and nothing else."""
    return awaited(threading.RLock())


def _take_all() -> None:
    """Never waits for one lock while it holds another, so the order in which they nest doesn't matter."""
    busy: Any = _listing
    while busy is not None:
        with ExitStack() as held:
            held.enter_context(first := busy)
            busy = _first_busy([_listing], held) or _first_busy([k for k in _locks if k is not first], held)
            if busy is None:
                _forking.held = held.pop_all()


def _first_busy(locks: list[Any], held: ExitStack) -> Any:
    for lock in locks:
        if not lock.acquire(blocking=False):
            return lock
        held.callback(lock.release)
    return None


def _release_all() -> None:
    vars(_forking).pop("held", ExitStack()).close()  # nothing is held if the wait was interrupted


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_take_all, after_in_parent=_release_all, after_in_child=_release_all)
