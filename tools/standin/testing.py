"""Decorators that run a test's body where there are "cuda" tensors.

Importing torch is slow, so all such tests share one child process. A test's arguments must pickle,
which parameters and `tmp_path` do, and its result comes back.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import importlib.util
import inspect
import io
import os
import subprocess
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest
import torch

from tools.standin.build import LIBRARY_VARIABLE, environment, why_unavailable

Test = Callable[..., Any]
TIMEOUT_SECONDS = 600


def under_standin(test: Test) -> Test:
    """Run `test` under the stand-in, even where there is a GPU."""
    test.is_about_standin = True  # the GPU check leaves it out
    if LIBRARY_VARIABLE in os.environ:
        return test

    @functools.wraps(test)
    def remote(*args: Any, **kwargs: Any) -> Any:
        if reason := why_unavailable():
            pytest.skip(reason)
        process, connection = _child()
        try:
            connection.send((inspect.getfile(test), test.__name__, args, kwargs))
            if not connection.poll(TIMEOUT_SECONDS):
                process.kill()
            outcome, result, output = connection.recv()
        except (EOFError, OSError):
            _child.cache_clear()
            pytest.fail(f"the process under the stand-in ended with code {process.wait()}", pytrace=False)
        print(output, end="")
        if outcome == "skipped":
            pytest.skip(result)
        if outcome == "failed":
            pytest.fail(result, pytrace=False)
        return result

    return remote


def on_cuda(test: Test) -> Test:
    """Run `test` on the GPU if there is one, else under the stand-in."""
    return test if torch.cuda.is_available() else under_standin(test)


@functools.cache
def _child() -> tuple[subprocess.Popen[bytes], Connection]:
    ours, theirs = Pipe()
    with theirs:
        command = [sys.executable, "-m", __name__, str(theirs.fileno())]
        process = subprocess.Popen(command, env=environment(), pass_fds=[theirs.fileno()])
    atexit.register(process.wait)
    atexit.register(ours.close)  # runs first, and ends the child's loop
    return process, ours


@functools.cache
def _import(path: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"standin_{Path(path).stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _serve(connection: Connection) -> None:
    while True:
        try:
            path, name, args, kwargs = connection.recv()
        except EOFError:
            return
        with contextlib.redirect_stderr(io.StringIO()) as output, contextlib.redirect_stdout(output):
            try:
                torch.compiler.reset()
                torch.manual_seed(0)
                reply = "passed", getattr(_import(path), name)(*args, **kwargs)
            except pytest.skip.Exception as skip:
                reply = "skipped", skip.msg
            except BaseException:
                reply = "failed", traceback.format_exc()
        connection.send((*reply, output.getvalue()))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
