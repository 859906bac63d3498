"""Code that is compiled while the process flushes subnormal numbers doesn't keep that mode."""

import contextlib

import pytest
import torch

import fuser
from fuser import lang
from fuser.ir import ops


@contextlib.contextmanager
def flushing():
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU can't flush subnormals")
    try:
        yield
        assert torch.tensor(1e-30) * 1e-10 == 0, "compiling changed the mode"
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize("target", ["auto", "sim"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_constants_survive(dtype, target):
    def fn(x):
        tiny = torch.full_like(x, 3e-39)
        return x * 1e-39 * 1e30, torch.where(x > 4, tiny, x), tiny.double() + x.double() * 1e-39, tiny.bool()

    x = torch.arange(1.0, 9.0).to(dtype)
    compiled = torch.compile(fn, backend="fuser", options={"target": target})
    with flushing():
        compiled(x)
    with fuser.profile() as profile:
        torch.testing.assert_close(compiled(x), fn(x), rtol=0, atol=0)
    assert profile.launches and not profile.compiles


def test_float64_constants_survive_and_stay_apart():
    x, values = lang.tensor([8], torch.float64), torch.arange(8.0, dtype=torch.float64)
    with flushing():
        assert ops.convert(5e-324, torch.bool)
        kernel = lang.Schedule([x], [x * 1e-310, x * 3e-320]).compile(target="sim")
        kernel(values)
    torch.testing.assert_close(kernel(values), (values * 1e-310, values * 3e-320), rtol=0, atol=0)
