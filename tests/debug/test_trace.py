import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from fuser.debug import trace

# Each worker traces from two threads. The package's own __init__ is left out, since it takes seconds to
# import torch and the trace needs none of it.
SCRIPT = f"""
import multiprocessing, os, subprocess, sys, threading, types

def import_trace():
    package = sys.modules.setdefault("fuser", types.ModuleType("fuser"))
    package.__path__ = [{str(Path(trace.__file__).parents[1])!r}]
    from fuser.debug import trace
    return trace

def work(label):
    trace, together = import_trace(), threading.Barrier(2)
    def record():
        together.wait()
        for _ in range(200):
            with trace.scope(label):
                pass
    threads = [threading.Thread(target=record, name=f"thread {{i}}") for i in range(2)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]

if __name__ == "__main__":
    how, label, *flags = sys.argv[1:]
    if "import" in flags:
        import_trace()
    if how == "alone":
        work(label)
        if "linger" in flags:
            print(flush=True)
            sys.stdin.read()
    elif how == "subprocess":
        for _ in range(2):
            subprocess.run([sys.executable, __file__, "alone", label], check=True)
    else:
        workers = [multiprocessing.get_context(how).Process(target=work, args=[label]) for _ in range(2)]
        for worker in workers:
            worker.start()
            if "in_turn" in flags:
                worker.join()
        [worker.join() for worker in workers]
"""


@pytest.fixture
def path(tmp_path):
    yield tmp_path / "trace.json"
    trace.stop()


@pytest.fixture
def start_script(path):
    script = path.with_name("script.py")
    script.write_text(SCRIPT)

    def start(*arguments, launcher=(), **keywords):
        variables = {name: value for name, value in os.environ.items() if name != "_FUSER_TRACE_RUN"}
        command = [sys.executable, *launcher, script, *arguments]
        return subprocess.Popen(command, env=variables | {"FUSER_TRACE": str(path)}, **keywords)

    return start


def events(path, phase="X"):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    everything = json.loads(path.read_text(), parse_constant=refuse)["traceEvents"]
    return [event for event in everything if event["ph"] == phase]


def assert_two_processes_of_two_threads(path, label):
    recorded = events(path)
    assert [event["name"] for event in recorded] == [label] * 800
    threads = {(event["pid"], event["tid"]) for event in recorded}
    assert len(threads) == 4 and len({pid for pid, _ in threads}) == 2
    assert threads == {(e["pid"], e["tid"]) for e in events(path, "M") if e["name"] == "thread_name"}


def test_scopes_nest_and_text_stays_text(path):
    hostile = '"}]}\n\\ \udc80 é'
    trace.start(path)
    assert events(path) == []
    with (
        pytest.raises(KeyError),
        trace.scope(hostile, name=hostile),
        trace.scope("inner", n=3, x=float("nan")),
    ):
        raise KeyError
    inner, outer = events(path)
    assert (outer["name"], outer["args"], inner["args"]) == (hostile, {"name": hostile}, {"n": 3, "x": "nan"})
    assert outer["ts"] <= inner["ts"] and inner["dur"] <= outer["dur"]


def test_a_scope_does_nothing_while_the_trace_is_off(path):
    trace.start(path)
    trace.stop()
    with trace.scope("unseen"):
        assert trace.scope("a") is trace.scope("b", detail=1)
    assert events(path) == []


def test_a_variable_set_after_import_is_followed(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("PYTORCH_CUDA_FUSER_TRACE", str(path))
        trace.follow_environment()
        with trace.scope("seen"):
            pass
    trace.follow_environment()
    assert [event["name"] for event in events(path)] == ["seen"] and not trace.active


def test_a_file_that_cannot_be_written_is_a_warning(path):
    with pytest.warns(UserWarning, match="can't write a trace"):
        trace.start(path / "no such folder" / "trace.json")
    assert not trace.active


@pytest.mark.parametrize(
    "arguments",
    [
        "fork import",
        "fork in_turn",
        "spawn import",
        "spawn in_turn",
        "forkserver in_turn",
        "subprocess import",
    ],
)
def test_a_runs_processes_share_the_file_and_the_next_run_replaces_it(path, start_script, arguments):
    how, flag = arguments.split()
    path.write_text("whatever was here " * 10_000)
    for label in "first", "second":
        assert start_script(how, label, flag).wait() == 0
        assert_two_processes_of_two_threads(path, label)


def test_torchruns_ranks_share_the_file(path, start_script):
    assert start_script("alone", "earlier").wait() == 0
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    assert start_script("alone", "ranks", launcher=torchrun).wait() == 0
    assert_two_processes_of_two_threads(path, "ranks")
    assert {"rank 0", "rank 1"} <= {event["args"]["name"] for event in events(path, "M")}


def test_unrelated_processes_that_overlap_share_the_file_even_if_one_is_killed(path, start_script):
    with start_script("alone", "both", "linger", stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        first.stdout.readline()
        assert start_script("alone", "both").wait() == 0
        first.kill()
    assert_two_processes_of_two_threads(path, "both")
