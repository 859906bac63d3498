import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fuser.__main__ import main
from fuser.cache.binaries import clear_memory_cache
from fuser.ir.launch import Source
from fuser.targets.cuda import nvrtc
from tests.support import compile_cuda
from tools.standin.testing import under_standin


def test_info_names_the_versions(capsys):
    assert main(["info"]) == 0
    printed = capsys.readouterr().out
    assert torch.__version__ in printed and "NVRTC         {}.{}".format(*nvrtc.version()) in printed


def test_info_lists_the_devices(capsys):
    assert run_info() == 0
    assert "cuda:1        Stand-in GPU, sm_90, 132 SMs, kernels built for sm_90" in capsys.readouterr().out


@under_standin
def run_info():
    return main(["info"])


def test_the_cache_is_measured_and_cleared(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path))
    (tmp_path / "notes.txt").write_text("the user's")
    clear_memory_cache()
    compile_cuda([Source("k", 'extern "C" __global__ void k() {}')])
    for arguments, count in (["cache"], 1), (["cache", "size"], 1), (["cache", "clear"], 0):
        assert main(arguments) == 0
        assert f"{tmp_path}: {count} kernels" in capsys.readouterr().out
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_a_mistake_gets_a_message_and_no_traceback(monkeypatch, capsys):
    monkeypatch.setenv("FUSER_CACHE_MIB", "lots")
    assert main(["cache"]) == 1
    assert capsys.readouterr().err.startswith("fuser: FUSER_CACHE_MIB can't be 'lots'")
    with pytest.raises(SystemExit):
        main(["cache", "burn"])


def test_fuser_imports_without_the_bindings_and_names_the_remedy():
    script = "import sys, torch; sys.modules['cuda.bindings'] = None\n"
    script += "from fuser.__main__ import main; main(['info'])"
    root = Path(__file__).parent.parent
    printed = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True).stdout
    assert "Run pip install cuda-bindings nvidia-cuda-nvrtc" in printed
    assert "Launching kernels needs cuda-bindings" in printed


@pytest.mark.skipif(Path("/dev/nvidiactl").exists() or torch.cuda.is_available(), reason="there is a driver")
def test_a_missing_driver_names_the_remedy(capsys):
    main(["info"])
    assert 'Without a GPU, pass CPU tensors and options={"target": "sim"}' in capsys.readouterr().out
