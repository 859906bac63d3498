"""A child that is forked while other threads compile can compile too."""

import os
import re
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
from llvmlite import binding

import fuser
from fuser import forks
from fuser.cache import binaries
from fuser.ir import index
from fuser.runtime import llvm
from fuser.targets.cuda import nvrtc
from tests.cpu.native import check

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def succeeds_in_a_child(work):
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def holding(*locks):
    """A thread that has the first lock, and is about to take each of the others inside it."""
    entered = threading.Event()

    def hold(first, *rest):
        with first:
            entered.set()
            time.sleep(0.1)
            if rest:
                hold(*rest)

    thread = threading.Thread(target=hold, args=locks)
    thread.start()
    entered.wait()
    return thread


def test_a_child_compiles_whichever_locks_another_thread_held():
    check(torch.sin, torch.randn(77))
    thread = holding(index._interning, llvm._lock, binaries._memory_lock, binding.ffi.lib._lock)
    assert succeeds_in_a_child(lambda: check(lambda x: x.cos() * 77, torch.randn(77)))
    thread.join()


@pytest.mark.parametrize("order", [1, -1])
def test_locks_may_nest_in_any_order_and_the_forking_thread_may_hold_one(order):
    own, *locks = (forks.new_lock() for _ in range(4))
    thread = holding(*locks[::order])
    with own:
        assert succeeds_in_a_child(lambda: holding(*locks).join())
    thread.join()
    holding(own, *locks).join()


def test_a_fork_waits_for_nvrtc(monkeypatch):
    inside, compile_source, finished = threading.Event(), nvrtc.compile_source, []

    def slowly(*args):
        inside.set()
        time.sleep(0.2)
        finished.append(compile_source(*args))
        return finished[0]

    monkeypatch.setattr(nvrtc, "compile_source", slowly)
    source = 'extern "C" __global__ void forked() {}'
    thread = threading.Thread(target=fuser.simulate, args=(source, "forked", (1,), (1,), []))
    thread.start()
    assert inside.wait(60) and succeeds_in_a_child(finished.pop)
    thread.join()


def test_forks_know_of_every_lock():
    bare = re.compile(r"(?<!awaited\()threading\.(R?Lock|Condition|Semaphore)\(")
    files = [path for path in Path(fuser.__file__).parent.rglob("*.py") if path.name != "forks.py"]
    assert not [path.name for path in files if bare.search(path.read_text())]


def test_a_child_compiles_although_another_thread_was_in_dynamo():
    fuser.jit(torch.sin)
    thread = holding(torch._dynamo.convert_frame.compile_lock)
    assert succeeds_in_a_child(lambda: fuser.jit(lambda x: x + 78, target="auto")(torch.ones(3)))
    thread.join()
