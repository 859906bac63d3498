"""What users stored with the first release (d1441e2, on torch 2.11). Never write these files again."""

import shutil
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch

import fuser
from fuser.cache.disk import DiskCache
from fuser.ir.launch import Source

HERE = Path(__file__).parent


@pytest.fixture
def stored():
    return torch.load(HERE / "format1.pt", weights_only=False)


def test_a_pickled_module_is_compiled_with_its_options(stored):
    with fuser.profile() as seen:
        torch.testing.assert_close(stored["module"](stored["input"]), stored["output"])
    assert seen.launches and all(launch.counters for launch in seen.launches)


def test_a_quantized_state_dict_gives_the_same_weights(stored):
    layer = fuser.QuantizedLinear(torch.nn.Linear(16, 8), 4, 8, symmetric=False)
    layer.load_state_dict(stored["quantized"])
    assert torch.equal(layer.dequantized(), stored["dequantized"])


def test_a_cache_file_is_read(tmp_path):
    shutil.copy(HERE / f"{'0' * 64}.kernel", tmp_path)
    binary = DiskCache(tmp_path, 1 << 20).load("0" * 64, Source("k", "source"))
    assert (binary.ptx, binary.code, binary.registers, binary.spill_bytes) == ("ptx", b"\x7fELF\ncode", 24, 8)


def test_the_released_names_resolve():
    backend = EntryPoint("fuser", "fuser.backend:compile_graph", "torch_dynamo_backends").load()
    with fuser.profile() as seen:
        torch.testing.assert_close(torch.compile(torch.neg, backend=backend)(torch.ones(3)), -torch.ones(3))
    assert seen.launches and fuser.debug.trace.start and fuser.debug.trace.stop and fuser.debug.trace.scope
    errors = "CompileError CudaError FallbackError FuserError OptionError ScheduleError"
    released = f"{errors} Gpu QuantizedLinear explain jit lang profile sim simulate".split()
    assert set(released) <= set(fuser.__all__)
    for package in fuser, fuser.lang, fuser.sim:
        assert all(hasattr(package, name) for name in package.__all__)
