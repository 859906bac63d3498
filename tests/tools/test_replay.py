import sys

from tools import replay


def run(monkeypatch, tmp_path, action):
    monkeypatch.setattr(
        sys, "argv", ["replay", action, "swiglu gpu", "--file", str(tmp_path / "kernels.json")]
    )
    return replay.main()


def test_it_lists_the_kernels_that_a_change_alters_and_no_others(monkeypatch, tmp_path, capsys):
    assert run(monkeypatch, tmp_path, "record") == run(monkeypatch, tmp_path, "compare") == 0
    monkeypatch.setattr("fuser.targets.cuda.schedulers.pointwise.THREADS", 256)
    assert run(monkeypatch, tmp_path, "compare") == 1
    output = capsys.readouterr().out
    assert "swiglu gpu, sm_90" in output and "swiglu gpu, cpu" not in output and "1 of 2 cases" in output
