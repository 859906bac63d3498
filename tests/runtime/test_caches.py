import json
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from fuser.cache import binaries, disk
from fuser.cache.binaries import clear_memory_cache
from fuser.ir.launch import Binary, Source
from fuser.profile import profile
from fuser.targets.cuda import nvrtc
from tests.support import compile_cuda

fork = multiprocessing.get_context("fork")  # a new interpreter would spend seconds importing torch
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def kernel(number=1):
    return Source("k", f'extern "C" __global__ void k(float* x) {{ x[0] = x[1] * x[2] + {number}; }}')


def obtain(folder, sources=None, **options):
    """As a new process would. Gives the binaries, and the counts of compiles and disk hits."""
    clear_memory_cache()
    with profile() as seen:
        results = compile_cuda(sources or [kernel()], cache_dir=folder, **options)
    assert all(isinstance(result, Binary) for result in results)
    return results, (seen.compiles, seen.disk_hits)


def test_memory_comes_before_disk_and_disk_before_nvrtc(tmp_path):
    [first], counts = obtain(tmp_path)
    assert counts == (1, 0)
    [second], counts = obtain(tmp_path)
    assert counts == (0, 1) and vars(first) == vars(second)
    with profile() as seen:
        assert compile_cuda([kernel()], cache_dir=tmp_path) == [second]
    assert (seen.compiles, seen.disk_hits) == (0, 0)


def test_whatever_changes_the_code_changes_the_key(tmp_path, monkeypatch):
    [plain], _ = obtain(tmp_path, arch="sm_90")
    for options in {"arch": "sm_80"}, {"fma": False}, {"opt_level": 0}, {"sources": [kernel(2)]}:
        [other], counts = obtain(tmp_path, **{"arch": "sm_90"} | options)
        assert counts == (1, 0) and other.code != plain.code
        assert ("fma." in other.ptx) == options.get("fma", True)
    major, minor = nvrtc.version()
    monkeypatch.setattr(nvrtc, "version", lambda: (major, minor + 1))
    assert obtain(tmp_path, arch="sm_90")[1] == (1, 0)


def test_spills_are_counted(tmp_path):
    hungry = """extern "C" __global__ void __launch_bounds__(1024, 2) k(volatile float* x) {
      float held[64];
      _Pragma("unroll") for (int i = 0; i < 64; i++) held[i] = x[i];
      _Pragma("unroll") for (int i = 0; i < 64; i++) x[i] = held[63 - i];
    }"""
    for _ in "compiled", "from disk":
        [binary], _ = obtain(tmp_path, [Source("k", hungry)], arch="sm_90")
        assert binary.registers == 32 and binary.spill_bytes >= 4 * 32


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_kernels_compile_in_parallel(tmp_path, monkeypatch):
    both_started, compile_source = threading.Barrier(2, timeout=60), nvrtc.compile_source
    monkeypatch.setattr(
        nvrtc, "compile_source", lambda *args: (both_started.wait(), compile_source(*args))[1]
    )
    assert obtain(tmp_path, [kernel(1), kernel(2), kernel(1)])[1] == (2, 0)


def test_the_memory_cache_drops_the_least_recently_used(tmp_path, monkeypatch):
    monkeypatch.setattr(binaries, "MEMORY_CACHE_KERNELS", 2)
    clear_memory_cache()
    with profile() as seen:
        for number in 1, 2, 1, 3, 1, 2:
            compile_cuda([kernel(number)], cache_dir=tmp_path)
    assert (seen.compiles, seen.disk_hits) == (3, 1)


@pytest.mark.parametrize(
    "damage",
    [
        lambda content, other: b"",
        lambda content, other: content[:-1],
        lambda content, other: content[:-50] + bytes([content[-50] ^ 1]) + content[-49:],
        lambda content, other: content.replace(b"kernel 1", b"kernel 0", 1),
        lambda content, other: b"\x80\x04N.",
        lambda content, other: other,
    ],
    ids=["empty", "truncated", "one bit", "another format", "a pickle", "another kernel"],
)
def test_a_damaged_file_costs_one_recompile(tmp_path, damage):
    [good], _ = obtain(tmp_path / "cache")
    obtain(tmp_path / "other", [kernel(2)])
    [path], [other] = (tmp_path / "cache").iterdir(), (tmp_path / "other").iterdir()
    path.write_bytes(damage(path.read_bytes(), other.read_bytes()))
    [again], counts = obtain(tmp_path / "cache")
    assert counts == (1, 0) and again.ptx == good.ptx
    assert obtain(tmp_path / "cache")[1] == (0, 1)


def test_a_cache_that_cannot_be_written_costs_only_recompiles(tmp_path):
    (tmp_path / "file").touch()  # permissions wouldn't stop root
    assert [obtain(tmp_path / "file" / "cache")[1] for _ in range(2)] == [(1, 0)] * 2
    obtain(tmp_path / "cache")
    [path] = (tmp_path / "cache").iterdir()
    path.unlink()
    path.mkdir()
    assert obtain(tmp_path / "cache")[1] == (1, 0) and list(path.parent.iterdir()) == [path]


def test_a_limit_of_zero_turns_the_cache_off(tmp_path):
    assert obtain(tmp_path, cache_mib=0)[1] == (1, 0) and not list(tmp_path.iterdir())


def test_the_disk_cache_stays_in_bounds_and_keeps_what_is_used(tmp_path):
    cache = disk.DiskCache(tmp_path, limit_bytes=20_000)
    binary, keys = Binary("k", "", "ptx", bytes(1000), 1, 0), [f"{number:064x}" for number in range(100)]
    (tmp_path / "notes.txt").write_text("the user's")
    abandoned = tmp_path / f"{keys[1]}.abc_1.partial"
    abandoned.write_bytes(bytes(500))
    os.utime(abandoned, (0, 0))
    for age, key in enumerate(keys, 1):
        cache.store(key, binary)
        os.utime(tmp_path / f"{key}.kernel", (age, age))
        assert cache.load(keys[0], kernel()).code == binary.code
        assert sum(entry.size for entry in cache.entries()) <= 20_000
    assert cache.load(keys[-2], kernel()) and not cache.load(keys[1], kernel())
    assert (tmp_path / "notes.txt").exists() and not abandoned.exists()


def test_eight_processes_share_an_empty_cache_after_one_is_killed_in_mid_write(tmp_path):
    sources, together = [kernel(number) for number in range(3)], fork.Barrier(8)

    def die_in_mid_write():
        def replace(partial, _):
            os.truncate(partial, os.path.getsize(partial) // 2)
            os.kill(os.getpid(), signal.SIGKILL)

        os.replace = replace
        obtain(tmp_path, sources[:1])

    def work():
        together.wait(60)
        results, counts = obtain(tmp_path, sources)
        assert sum(counts) == 3 and all(result.code[:4] == b"\x7fELF" for result in results)

    def exit_codes(function, count):
        processes = [fork.Process(target=function, daemon=True) for _ in range(count)]
        for process in processes:
            process.start()
        return [process.join(120) or process.exitcode for process in processes]

    assert exit_codes(die_in_mid_write, 1) == [-signal.SIGKILL]
    assert [path.suffix for path in tmp_path.iterdir()] == [".partial"]
    assert exit_codes(work, 8) == [0] * 8
    assert obtain(tmp_path, sources)[1] == (0, 3)


def test_a_second_process_running_the_same_model_compiles_nothing(tmp_path):
    script = """
import torch, fuser
device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.LayerNorm(16)).to(device)
x = torch.randn(4, 8, device=device, requires_grad=True)
with fuser.profile() as seen:
    got, want = [(y := run(x), torch.autograd.grad(y[0, 0], x)) for run in (fuser.jit(model), model)]
torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)
print(seen.compiles, seen.disk_hits)
"""
    variables = os.environ | {"FUSER_CACHE_DIR": str(tmp_path), "FUSER_TRACE": str(tmp_path / "trace.json")}
    variables.pop("_FUSER_TRACE_RUN", None)

    def run(hash_seed):
        command, seeded = [sys.executable, "-c", script], variables | {"PYTHONHASHSEED": hash_seed}
        counts = subprocess.check_output(command, env=seeded, cwd=Path(__file__).parents[2]).split()
        spans = {event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]}
        return *map(int, counts), spans

    kernels, disk_hits, spans = run("1")
    assert kernels >= 2 and disk_hits == 0 and {"dynamo", "memory cache", "disk cache", "nvrtc"} <= spans
    compiles, disk_hits, spans = run("2")
    assert (compiles, disk_hits) == (0, kernels) and "nvrtc" not in spans
