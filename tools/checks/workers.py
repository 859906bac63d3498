"""Runs cases in child processes, since a kernel's fault spoils its process for every later case."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
SERVER = (sys.executable, "-m", "tools.checks.cases")
REPLY = "reply: "  # starts a result's line; whatever else a worker prints is its log
CASE_SECONDS = 150  # a hung kernel costs this much
LONG_CASE_SECONDS = 420  # for a file of tests, or a model under every compiler

Record = dict[str, Any]


class Worker:
    """Takes cases as lines of JSON. After a failure or a timeout, the next case gets a new process."""

    def __init__(self, command: Sequence[str] = SERVER, environment: Mapping[str, str] | None = None) -> None:
        self.command, self.environment = command, {**os.environ, **(environment or {})}
        self.process: subprocess.Popen[str] | None = None

    def run(self, case: Record, seconds: float) -> Record:
        process = self.process = self.process or self._start()
        assert process.stdin and process.stdout
        timer, began, log = threading.Timer(seconds, _kill, [process]), time.monotonic(), []
        timer.start()
        result = None
        with suppress(OSError):
            print(json.dumps(case), file=process.stdin, flush=True)
        for line in process.stdout:
            before, marker, reply = line.partition(REPLY)
            log.append(before)
            if marker:
                result = json.loads(reply)
                break
        timer.cancel()
        if result is None:
            late = time.monotonic() - began >= seconds
            problem = f"no answer in {seconds:.0f} s" if late else f"its process ended with {process.wait()}"
            result = {"status": "failed", "problem": problem}
        if not result.pop("device_works", result["status"] != "failed"):
            log.append(self.close())
        return {**case, **result, "seconds": round(time.monotonic() - began, 2), "log": "".join(log)[-8000:]}

    def _start(self) -> subprocess.Popen[str]:
        return subprocess.Popen(
            self.command,
            cwd=ROOT,
            env=self.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,  # so that a sanitizer's or a compiler's children end with it
        )

    def close(self) -> str:
        """Returns what the process printed after its last result."""
        process, self.process = self.process, None
        if process is None:
            return ""
        try:
            return process.communicate(timeout=20)[0]
        except subprocess.TimeoutExpired:
            _kill(process)
            return process.communicate()[0]


def _kill(process: subprocess.Popen[str]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def drain(
    worker: Worker,
    cases: Iterator[Record],
    deadline: float,
    record: Callable[[Record], None],
    seconds: float = CASE_SECONDS,
) -> None:
    """Work until `cases`, which other threads may share, has none left. `deadline` is a monotonic time."""
    for case in cases:
        result = case
        if (left := deadline - time.monotonic()) > 0:
            result = worker.run(case, min(left, seconds))
            if result["status"] != "failed" or time.monotonic() < deadline:
                record(result)
                continue
        record({**result, "status": "unfinished", "problem": "out of time"})
