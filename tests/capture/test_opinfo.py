"""A slice of OpInfo, with an entry from each family. `make opinfo` runs all of it."""

import pytest

from tests.support import DEVICE

pytest.importorskip("expecttest", reason="OpInfo imports it")

from tools import opinfo

SLICE = {
    "float32": "remainder var_mean cumprod index_add nn.functional.interpolate.bilinear nn.functional.elu",
    "bfloat16": "lerp logsumexp nn.functional.gelu nn.functional.avg_pool2d",
    "int64": "floor_divide pow argmax gather",
    "gradient": "nn.functional.group_norm nn.functional.nll_loss nn.functional.pad.replicate",
}


@pytest.mark.parametrize(("mode", "name"), [(mode, name) for mode in SLICE for name in SLICE[mode].split()])
def test_entry_is_generated_and_right(mode, name):
    assert opinfo.run_entry(name, mode, "sim" if DEVICE == "cpu" else "auto", DEVICE) == ("generated", "")


def test_a_wrong_lowering_is_caught(monkeypatch):
    from fuser.capture.registry import LOWERINGS, aten

    monkeypatch.setitem(LOWERINGS, aten.cos.default, LOWERINGS[aten.sin.default])
    assert [opinfo.run_entry("sin", mode, "sim")[0] for mode in ("float32", "gradient")] == [
        "generated",
        "wrong",
    ]


def test_a_run_resumes_from_its_log(tmp_path, monkeypatch):
    log, page = tmp_path / "log", tmp_path / "page.md"
    log.write_text('["neg", "float32", "crash", "the process ended here"]\n')
    page.write_text("Prose.\n")
    command = ["opinfo", "neg", "sqrt", "--modes", "float32", "--log", str(log), "--table", str(page)]
    for extra, status in ([], 1), (["--redo", "crash"], 0):
        monkeypatch.setattr("sys.argv", command + extra)
        assert opinfo.main() == status
    assert page.read_text().startswith("Prose.") and "| generated | 2 |" in page.read_text()
