"""Foreign PTX: the simulator must agree with a compiler that shares none of this project's assumptions."""

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton", reason="needs Triton's compiler")

from . import triton_kernels as kernels
from .triton_kernels import compile_kernel, launch

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(("dtype", "arch", "n"), list(zip(DTYPES, [75, 100, 90], [1000, 37, 4096])))
def test_softmax(dtype, arch, n):
    x, out = torch.randn(6, n, dtype=dtype), torch.empty(6, n, dtype=dtype)
    kernel = compile_kernel(kernels.softmax, [x, out, n], arch, BLOCK=1 << (n - 1).bit_length())
    launch(kernel, (6,), [x, out, n], unwritten=[out])
    torch.testing.assert_close(out, x.softmax(1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_layer_norm(dtype):
    x, weight, out = (
        torch.randn(5, 768).to(dtype),
        torch.randn(768).to(dtype),
        torch.empty(5, 768, dtype=dtype),
    )
    args = [x, weight, out, 768, 1e-5]
    launch(compile_kernel(kernels.layer_norm, args, 80, BLOCK=1024), (5,), args, unwritten=[out])
    torch.testing.assert_close(out, F.layer_norm(x.float(), (768,), weight.float()).to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gelu(dtype):
    x, out = torch.randn(3008, dtype=dtype), torch.empty(3008, dtype=dtype)
    counters = launch(compile_kernel(kernels.gelu, [x, out, 3008], BLOCK=1024), (3,), [x, out, 3008])
    torch.testing.assert_close(out, F.gelu(x))
    assert counters.requested_bytes == counters.memory_bytes == 2 * x.nbytes


@pytest.mark.parametrize("dtype", [torch.int32, torch.float16])
def test_layout_conversions(dtype):
    x, out = torch.randint(-9, 9, (64, 32)).to(dtype), torch.empty(32, 64, dtype=dtype)
    launch(compile_kernel(kernels.transpose_and_scan, [x, out], ROWS=64, COLUMNS=32), (1,), [x, out])
    assert torch.equal(out, x.cumsum(0).T.to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_atomics(dtype):
    x, keys = torch.randint(-5, 9, (1024,)).to(dtype), torch.randint(50, (1024,), dtype=torch.int32)
    args = [x, keys, torch.zeros(50, dtype=dtype), torch.zeros(1)]
    launch(compile_kernel(kernels.scatter, args, BLOCK=256), (4,), args)
    assert torch.equal(args[2], torch.zeros(50, dtype=dtype).index_add(0, keys, x))
    assert args[3] == 8


def test_a_spin_lock():
    args = [torch.randn(5, 256), torch.zeros(256), torch.zeros(1, dtype=torch.int32)]
    launch(compile_kernel(kernels.sum_under_a_lock, args, BLOCK=256), (5,), args)
    torch.testing.assert_close(args[1], args[0].sum(0))
