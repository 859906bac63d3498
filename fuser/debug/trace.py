"""FUSER_TRACE: a Chrome trace of every compile stage, cache look-up and launch.

with scope("segment", ops=len(graph)):
    ...
"""

from __future__ import annotations

import json
import multiprocessing
import os
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from fuser.forks import new_lock
from fuser.options import read_variable

_RUN_VARIABLE = "_FUSER_TRACE_RUN"  # how a process tells its children which run they belong to
_TAIL = b"\n]}\n"
_WRITING, _ALIVE = 0, 1  # the bytes of the file whose locks mean these

active: list[_TraceFile] = []  # the open trace, if any; hot paths test this
_OFF = nullcontext()


def scope(name: str, /, **details: Any) -> AbstractContextManager[None]:
    """Record the time spent in a `with` block. Details that JSON lacks are written with `str`."""
    return _record(active[0], name, details) if active else _OFF


@contextmanager
def _record(file: _TraceFile, name: str, details: dict[str, Any]) -> Iterator[None]:
    start = time.monotonic_ns()  # one clock for all of a machine's processes
    try:
        yield
    finally:
        duration = time.monotonic_ns() - start
        # Floats become text too, since JSON has no NaN.
        args = {key: value if isinstance(value, int | None) else str(value) for key, value in details.items()}
        file.append({"name": name, "ph": "X", "ts": start / 1000, "dur": duration / 1000, "args": args})


class _TraceFile:
    """A file that many processes append to. Each event overwrites the closing brackets and brings new ones,
    so the file is valid at all times, however a process ends."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        self.enter_process()
        head = json.dumps({"otherData": {"run": _name_run()}})[:-1].encode() + b', "traceEvents": [\n'
        with self._writing():
            ours = os.pread(self.descriptor, len(head), 0) == head
            # Siblings of a launcher that we don't know have no name in common, but are alive together.
            if not (ours or self._has_other_writers()):
                os.ftruncate(self.descriptor, 0)
                os.pwrite(self.descriptor, head + _encode(_process_name()) + _TAIL, 0)
            self._lock("LOCK_SH", _ALIVE)

    def enter_process(self) -> None:
        self.thread_lock = new_lock()
        self.thread = threading.local()  # has `named` once this thread's name is in the file

    def append(self, event: dict[str, Any]) -> None:
        events = [event]
        try:
            with self._writing():
                if not hasattr(self.thread, "named"):
                    self.thread.named = True
                    self._lock("LOCK_SH", _ALIVE)  # a forked child inherits no locks
                    events += [_process_name(), _label("thread_name", threading.current_thread().name)]
                text = b"".join(b",\n" + _encode(event) for event in events) + _TAIL
                os.pwrite(self.descriptor, text, os.fstat(self.descriptor).st_size - len(_TAIL))
        except OSError as error:
            if self in active:
                active.clear()
                warnings.warn(f"fuser stops tracing: can't write {self.path}: {error}", stacklevel=1)

    def __del__(self, close: Any = os.close) -> None:
        # Not in `stop`: scopes that are still open will write to this descriptor.
        if hasattr(self, "descriptor"):
            close(self.descriptor)

    def _has_other_writers(self) -> bool:
        try:
            self._lock("LOCK_EX", _ALIVE, wait=False)
        except (BlockingIOError, PermissionError):
            return True
        return False

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with self.thread_lock:
            self._lock("LOCK_EX", _WRITING)
            try:
                yield
            finally:
                self._lock("LOCK_UN", _WRITING)

    def _lock(self, kind: str, byte: int, wait: bool = True) -> None:
        import fcntl  # POSIX only, and importing fuser shouldn't need it

        fcntl.lockf(self.descriptor, getattr(fcntl, kind) | (0 if wait else fcntl.LOCK_NB), 1, byte)


def _encode(event: dict[str, Any]) -> bytes:
    return json.dumps({**event, "pid": os.getpid(), "tid": threading.get_native_id()}).encode()


def _label(kind: str, name: str) -> dict[str, Any]:
    return {"name": kind, "ph": "M", "args": {"name": name}}


def _process_name() -> dict[str, Any]:
    rank = os.environ.get("RANK")
    return _label("process_name", f"rank {rank}" if rank else multiprocessing.current_process().name)


def _name_run() -> str:
    """A name that the processes of one run share, even if the one that started them never imports fuser."""
    if _RUN_VARIABLE not in os.environ:
        if parent := multiprocessing.parent_process():
            root = parent.pid
        elif "TORCHELASTIC_RUN_ID" in os.environ or "--multiprocessing-fork" in sys.orig_argv:
            root = os.getppid()
        else:
            root = os.getpid()
        try:  # in a container every run may have the same pid, but not the same start time
            started = Path(f"/proc/{root}/stat").read_bytes().rpartition(b")")[2].split()[19].decode()
        except OSError:
            started = ""
        os.environ[_RUN_VARIABLE] = f"{root}.{started}"
    return os.environ[_RUN_VARIABLE]


def start(path: str | os.PathLike[str]) -> None:
    """Trace to `path` from now on, in place of what an earlier run left there."""
    stop()
    try:
        active.append(_TraceFile(os.path.expanduser(path)))
    except OSError as error:
        warnings.warn(f"fuser can't write a trace to {path}: {error}", stacklevel=2)


def stop() -> None:
    active.clear()


_followed: tuple[str, str] | None = None


def follow_environment() -> None:
    """Start or stop, if FUSER_TRACE has changed since the last look."""
    global _followed
    if (found := read_variable("TRACE")) != _followed:
        _followed = found
        if found:
            start(found[1])
        else:
            stop()


def _after_fork() -> None:
    for file in active:
        file.enter_process()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
follow_environment()
