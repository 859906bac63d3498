import json
import os
import subprocess
import sys
import time

import pytest
import torch
from torch._subclasses import FakeTensorMode

from tools import gpu_check
from tools.checks import cases, tables, workers
from tools.standin.testing import under_standin
from tools.workloads import INT4_SHAPES, WORKLOADS

SMALL = ["--size", "check", "--dtypes", "bfloat16", "--workers", "1"]


def results(folder):
    return json.loads((folder / "gpu_check.json").read_text())


def test_it_runs_in_the_simulator_from_a_plain_checkout(tmp_path):
    command = [sys.executable, gpu_check.__file__, "--device", "cpu", *SMALL, "--against", "eager", "cublas"]
    command += ["--workloads", "layer_norm", "adamw_step", "int4_linear", "--sanitizer", "not-installed"]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for line in "correct: 4 passed", "sanitize: 1 skipped", "layer_norm +backward", "timings mean nothing":
        assert line in done.stdout
    records = results(tmp_path / "results")["cases"]
    assert all(record["launches"] for record in records if record["action"] == "compare")
    timed = {(r["part"], r["name"]): set(filter(r["times"].get, r["times"])) for r in records if "times" in r}
    assert timed["time", "layer_norm"] == timed["time", "adamw_step"] == {"fuser", "eager"}
    assert timed["matmul", "int4_linear"] == {"fuser", "eager", "cublas"}


@under_standin
def test_it_runs_on_cuda_tensors(tmp_path):
    arguments = [
        *SMALL,
        "--workloads",
        "swiglu",
        "transpose_add",
        "--against",
        "eager",
        "--out",
        str(tmp_path),
    ]
    assert gpu_check.main([*arguments, "--parts", "correct", "time", "shared"]) == 0
    written = results(tmp_path)
    assert written["machine"]["device"] == "Stand-in GPU" and not written["machine"]["is_gpu"]
    assert {record["device"] for record in written["cases"]} == {"cuda"}
    assert set(written["cases"][-1]["times"]) == {"static", "dynamic"}
    assert sum(record["action"] == "time" for record in written["cases"]) == 3


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda y: y * 1.001, "has error"),
        (lambda y: y.index_fill(0, torch.tensor(3), torch.nan), "has error nan"),
        (lambda y: y.double(), "torch.float64"),
        (lambda y: y + 1e-5 * torch.rand_like(y), "two runs"),
        (lambda y: y, "0 launches"),
    ],
)
def test_a_wrong_result_fails(spoil, message, monkeypatch):
    monkeypatch.setattr(cases.Case, "fused", lambda self: lambda x: spoil(x.sum(1)))
    with pytest.raises(cases.Failed, match=message):
        cases.Case("compare", "cpu", "sum_inner", "float32").compare()


def test_an_exception_doesnt_stop_the_next_case(capsys):
    lines = [json.dumps({"action": "compare", "device": "cpu", "name": name}) for name in ("no", "sum_inner")]
    cases.serve(iter(lines))
    replies = [json.loads(line.removeprefix(workers.REPLY)) for line in capsys.readouterr().out.splitlines()]
    assert [reply["status"] for reply in replies] == ["failed", "passed"]


FAKE_SERVER = """
import json, os, sys, time
for line in sys.stdin:
    name = json.loads(line)["name"]
    if name == "crashes": os._exit(7)
    if name == "hangs": time.sleep(600)
    if name == "softmax" and "racecheck" in sys.argv: print("========= Error: Race reported between")
    print('reply: {"status": "passed"}', flush=True)
print("========= ERROR SUMMARY: 0 errors")
"""


def test_a_crash_or_a_hang_doesnt_stop_the_next_case():
    worker = workers.Worker([sys.executable, "-c", FAKE_SERVER])
    assert worker.run({"name": "crashes"}, 60)["problem"] == "its process ended with 7"
    assert worker.run({"name": "hangs"}, 0.5)["problem"].startswith("no answer")
    assert worker.run({"name": "works"}, 60)["status"] == "passed"
    late = []
    workers.drain(worker, iter([{"name": "works"}]), time.monotonic(), late.append)
    assert late[0]["status"] == "unfinished" and "SUMMARY" in worker.close()


def test_a_sanitizers_finding_fails_its_case_alone(tmp_path, capsys):
    sanitizer = tmp_path / "sanitizer"
    sanitizer.write_text(f"#!{sys.executable}\nprint('========= COMPUTE-SANITIZER'){FAKE_SERVER}")
    sanitizer.chmod(0o755)
    arguments = ["--device", "cpu", "--parts", "sanitize", "--workloads", "softmax", "rope"]
    assert gpu_check.main([*arguments, "--sanitizer", str(sanitizer), "--out", str(tmp_path)]) == 1
    failed = {(r["name"], r["tool"]) for r in results(tmp_path)["cases"] if r["status"] == "failed"}
    assert failed == {("softmax", "racecheck")}
    assert "FAILED softmax (sanitize racecheck bfloat16): Error: Race reported" in capsys.readouterr().out


def test_every_int4_shape_is_planned_beside_every_rival(monkeypatch):
    planned = []
    monkeypatch.setattr(gpu_check.Check, "check_then_time", lambda self, cases: planned.extend(cases))
    gpu_check.Check(gpu_check.parse(["--device", "cpu"])).matmul()
    assert [case["shape"] for case in planned[3:]] == list(INT4_SHAPES)
    assert planned[-1]["against"] == ["eager", "inductor", "cublas", "int4pack"]
    assert cases.Case(**planned[-1]).workload.inputs("gpu", torch.float16, "meta")[0].shape == (128, 28672)


def test_torchs_int4_product_takes_the_repacked_weights():
    with FakeTensorMode():
        function, inputs = cases._int4pack(*WORKLOADS["int4_linear"].inputs("check", torch.float16))
        assert function(*inputs).shape == (16, 256) and inputs[2].shape == (512 // 128, 256, 2)


def test_the_aims_are_worked_out():
    def timed(name, fuser, inductor):
        times = {"fuser": fuser, "inductor": inductor}
        return {"part": "time", "status": "passed", "name": name, "training": False, "times": times}

    records = [{"part": "time", "status": "passed", "bytes_per_second": 3e12}]
    records += [r | {"ideal_bytes": 3e8} for r in (timed("a", 1e-4, 4e-4), timed("b", 2e-4, 2e-4))]
    text = "\n".join(tables.summary(records))
    assert "at least 0.9: 1 of 2, the lowest 0.50" in text and "Inductor: 2.00 over 2 workloads" in text


@pytest.mark.parametrize(
    ("name", "elements"),
    [
        ("bias_gelu", 2 * 200 * 768 + 768),
        ("adamw_step", 7 * 100_003),
        ("batch_norm_relu", 3 * 8 * 32 * 28 * 28 + 2 * 32),
        ("embed_layer_norm", 4 * 200 + (200 + 100 + 2 + 200) * 256),
    ],
)
def test_ideal_bytes(name, elements):
    assert WORKLOADS[name].ideal_bytes("check", torch.bfloat16) == 2 * elements
