import pytest
import torch

import fuser

REVERSE = """extern "C" __global__ void reverse(float* x) {
    extern __shared__ float tile[];
    tile[threadIdx.x] = x[threadIdx.x];
    __syncthreads();
    x[threadIdx.x] = tile[63 - threadIdx.x];
}"""


def test_cuda_source_runs():
    x = torch.randn(64)
    expected = x.flip(0)
    assert fuser.simulate(REVERSE, "reverse", (1,), (64,), [x], 256, arch="sm_80").barriers == 1
    assert torch.equal(x, expected)


def test_a_fault_quotes_the_source():
    with pytest.raises(fuser.sim.Race, match=r"line 5: x\[threadIdx.x\] = tile"):
        fuser.simulate(
            REVERSE.replace("__syncthreads();", ""), "reverse", (1,), (64,), [torch.randn(64)], 256
        )


@pytest.mark.parametrize(("old", "message"), [("float tile[]", "tile"), ('extern "C"', 'no extern "C"')])
def test_source_that_doesnt_compile(old, message):
    with pytest.raises(fuser.CompileError, match=message):
        fuser.simulate(REVERSE.replace(old, ""), "reverse", (1,), (64,), [torch.randn(64)], 256)
