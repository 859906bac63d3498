"""A value has the same bits in every kernel that computes it, whatever else that kernel does with it."""

import re

import pytest
import torch
import torch.nn.functional as F

import fuser
from tests.cpu import native
from tests.support import DEVICE, check

# Without a rounding mode, ptxas is free to contract these.
CONTRACTIBLE = re.compile(r"\b(?:mul|add|sub|mad)(?:\.ftz|\.sat)*\.b?f(?:16|32|64)(?:x2)?\s")


def run(fn, *args, **options):
    torch.compiler.reset()
    with fuser.profile() as profile:
        result = torch.compile(fn, backend="fuser", fullgraph=True, options=options)(*args)
    assert profile.launches
    return result


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def mixed(x, y):
    """Library functions that end in a product or start with a sum, and every kind of accumulation."""
    z = (x.exp().acosh() + x * y / 4 + y).sigmoid() + F.gelu(x) - F.silu(y)
    return F.layer_norm(z, z.shape[1:], x[0], y[0]).softmax(0), (z * y).var(1), (z * x).cumsum(1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_nothing_is_left_for_ptxas_to_contract(dtype):
    x, y = (torch.empty(40, 300, dtype=dtype, device="meta") for _ in range(2))
    kernels = fuser.explain(mixed, x, y).kernels
    assert kernels and not any(CONTRACTIBLE.search(kernel.ptx) for kernel in kernels)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_products_round_before_they_are_added(dtype):
    a, b, c, d = randn(4, 2000, dtype=dtype)
    check(lambda a, b, c, d: (a * b + c * d, c - a * d, b / 4 + d), a, b, c, d, tolerance=0)


def test_the_gradient_of_a_maximum_finds_its_recomputed_operand():
    def fn(a, b, c, d):
        product = a * b
        return (product + c * d).amax(-1), (product > 0).sum(-1)

    leaves = [x.requires_grad_() for x in randn(4, 32, 64)]
    got, want = (torch.autograd.grad(result[0].sum(), leaves) for result in (run(fn, *leaves), fn(*leaves)))
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("fn", [torch.exp, torch.sigmoid, F.gelu, lambda x: 3 / x])
def test_readers_dont_decide_how_a_value_is_computed(fn):
    x = randn(100_000) * 4
    narrow = run(lambda x: fn(x).half(), x)
    assert torch.equal(narrow, run(fn, x).half())


def test_16_bit_activations_approximate_beside_exact_work():
    x = torch.empty(4096, dtype=torch.float16, device="meta")
    [kernel] = fuser.explain(lambda x: (x.sigmoid(), x.float().sigmoid()), x).kernels
    assert "rcp.approx" in kernel.ptx and "expf(" in kernel.source


@pytest.mark.parametrize("fn", [lambda x, w: (x * w).sum(1), lambda x, w: F.batch_norm(x, w, w, w, w)])
def test_the_fma_option_decides_within_an_op_and_a_sum(fn):
    x, w = torch.empty(64, 256, device="meta"), torch.empty(256, device="meta")
    for fma in (True, False):
        [kernel] = fuser.explain(fn, x, w, fma=fma).kernels
        assert ("fma.rn.f32" in kernel.ptx) == fma


@pytest.mark.parametrize("fn", [torch.sin, torch.cos, torch.tan])
def test_a_large_angle_leaves_the_lanes_beside_it_alone(fn):
    x = torch.randn(4096) * 50
    beside_large = x.clone().index_fill(0, torch.arange(0, 4096, 4), 1e9)
    compiled = native.compiled(fn, x)
    [plain], [disturbed] = compiled(x), compiled(beside_large)
    assert torch.equal(plain.view(-1, 4)[:, 1:], disturbed.view(-1, 4)[:, 1:])
    torch.testing.assert_close(disturbed, fn(beside_large))


@pytest.mark.parametrize("cpu", native.CPUS)
def test_a_constant_gives_what_the_same_number_from_memory_gives(cpu):
    numbers = (torch.rand(12) + 0.1).tolist()

    def functions(x):
        return x.exp(), x.log(), x.atan(), x.asinh(), x.erfc()

    def both(x):
        constants = [torch.full((1,), number) for number in numbers]
        return *functions(x), *(torch.cat(parts) for parts in zip(*map(functions, constants)))

    x = torch.tensor(numbers)
    results = native.compiled(both, x, cpu=cpu)(x)
    torch.testing.assert_close(results[5:], results[:5], rtol=0, atol=0)
