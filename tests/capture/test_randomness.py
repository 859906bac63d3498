"""Philox against its published vectors, and what is built on it."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fuser
from fuser.capture.randomness import philox, random_bits
from tests.support import DEVICE, assert_matches, check
from tools.standin.testing import on_cuda

# The known answers of Random123 for philox4x32 with ten rounds: counter, key, result.
VECTORS = [
    ((0, 0, 0, 0), (0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
    ((0xFFFFFFFF,) * 4, (0xFFFFFFFF,) * 2, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
    (
        (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
        (0xA4093822, 0x299F31D0),
        (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
    ),
]


def run(fn, *args):
    with fuser.profile() as seen:
        result = torch.compile(fn, backend="fuser", fullgraph=True)(*args)
    assert seen.launches and not seen.library_calls
    return result


@pytest.mark.parametrize(("counter", "key", "result"), VECTORS)
def test_the_reference_gives_the_published_vectors(counter, key, result):
    assert tuple(map(int, philox(torch.tensor(key), torch.tensor(counter)))) == result


def test_kernels_give_the_published_vector_and_the_references_bits():
    seeds = torch.tensor([0, -1, 0x299F31D0A4093822])
    first = run(lambda seeds: random_bits(seeds, 0, [4]), seeds.to(DEVICE))
    assert [word % 2**32 for word in first.tolist()] == list(VECTORS[0][2])
    check(lambda seeds: [random_bits(seeds, 1, [3, 1001]), random_bits(seeds, 2, [64, 64])], seeds)


def test_values_follow_the_seed_and_are_fresh_at_each_call_and_use():
    def fn(x):
        return torch.rand_like(x), torch.rand_like(x)

    x, draws = torch.empty(1000, device=DEVICE), []
    for _ in range(2):
        torch.manual_seed(5)
        draws.append(torch.stack([*run(fn, x), *run(fn, x)]))
    assert torch.equal(*draws)
    assert (draws[0].corrcoef() - torch.eye(4, device=DEVICE)).abs().max() < 0.15


@pytest.mark.parametrize(
    ("sample", "cdf"),
    [
        (lambda x: torch.rand(x.shape, device=x.device), lambda v: v),
        (lambda x: torch.rand_like(x, dtype=torch.float64), lambda v: v),
        (lambda x: x.clone().uniform_(-3, 5), lambda v: (v + 3) / 8),
        (torch.randn_like, torch.special.ndtr),
        (lambda x: x.clone().normal_(2, 3), lambda v: torch.special.ndtr((v - 2) / 3)),
        (lambda x: x.clone().exponential_(2), lambda v: 1 - (-2 * v).exp()),
        (lambda x: torch.randint(-500, 9500, x.shape, device=x.device), lambda v: (v + 500) / 10000),
    ],
)
def test_distributions_pass_kolmogorovs_test(sample, cdf):
    values = run(sample, torch.empty(200, 200, device=DEVICE)).flatten().double().sort().values
    steps = torch.linspace(0, 1, len(values), device=DEVICE)
    assert (cdf(values) - steps).abs().max() < 2 / math.sqrt(len(values))


def test_narrow_uniform_values_stay_below_one():
    values = run(torch.rand_like, torch.empty(20000, dtype=torch.bfloat16, device=DEVICE))
    assert values.min() >= 0 and 0.99 < values.max() < 1


def _checkpointed(x, p):
    return checkpoint(lambda x: F.dropout(x, p), x, use_reentrant=False)


@pytest.mark.parametrize("dropout", [F.dropout, F.dropout2d, _checkpointed])
def test_backward_uses_forwards_mask(dropout):
    x = torch.rand(40, 3, 3, 50, device=DEVICE).permute(0, 3, 1, 2).add(1).requires_grad_()
    y, other = (run(lambda x: dropout(x, 0.25), x) for _ in range(2))
    (grad,) = torch.autograd.grad(y, x, torch.ones_like(y))
    assert abs((y == 0).float().mean() - 0.25) < 0.04 and not torch.equal(y, other)
    assert_matches((y, grad), (x * (y != 0) / 0.75, (y != 0) / 0.75))


def test_certain_outcomes():
    check(
        lambda x: (torch.native_dropout(x, 1.0, True), torch.native_dropout(x, 0.0, True)), torch.randn(999)
    )
    check(torch.bernoulli, torch.randint(2, (999,)).float())


def test_an_ops_own_generator_is_honoured():
    def fn(x, generator):
        return x * 2 + torch.rand(9, generator=generator, device=DEVICE)

    x, compiled = (
        torch.randn(9, device=DEVICE),
        torch.compile(fn, backend="fuser", options={"fallback": True}),
    )
    assert_matches(*(f(x, torch.Generator(DEVICE).manual_seed(3)) for f in (compiled, fn)))


@on_cuda
def test_each_replay_of_a_cuda_graph_drops_others():
    compiled, x = torch.compile(lambda x: F.dropout(x, 0.5), backend="fuser"), torch.ones(999, device="cuda")
    compiled(x)
    graph, results = torch.cuda.CUDAGraph(), []
    with fuser.profile() as seen, torch.cuda.graph(graph):
        y = compiled(x)
    for _ in range(2):
        graph.replay()
        results.append(y.cpu())
    assert len(seen.launches) == 1 and 0.4 < (results[0] != results[1]).float().mean() < 0.6


def test_a_branch_of_cond_draws_fresh_values():
    def fn(taken, x):
        return torch.cond(taken, lambda x: x + torch.rand_like(x), lambda x: x * 2, (x,)) + 1

    compiled = torch.compile(fn, backend="fuser", options={"fallback": True})
    args = torch.tensor(True), torch.zeros(1000, device=DEVICE)
    with fuser.profile() as seen:
        first, second = compiled(*args), compiled(*args)
    assert seen.launches and not torch.equal(first, second)
    assert first.mean().item() == pytest.approx(1.5, abs=0.05)


@pytest.mark.parametrize("shortcuts", [True, False])
@pytest.mark.parametrize("budget", [0.99, 0.5, 0])
def test_a_memory_budget_never_draws_again(budget, shortcuts, monkeypatch):
    def fn(x, w):
        for _ in range(2):
            x = F.dropout(x @ w, 0.2)
        return x * torch.poisson(torch.ones_like(x))  # eager's own draw

    monkeypatch.setattr("fuser.capture.torch_compat.autograd.shortcuts_are_on", lambda: shortcuts)
    x, w = (
        torch.ones(24, 40, device=DEVICE, requires_grad=True),
        torch.eye(40, device=DEVICE).requires_grad_(),
    )
    with torch._functorch.config.patch(activation_memory_budget=budget), fuser.profile() as seen:
        y = fuser.jit(fn, fallback=True)(x, w)
    # It scales ones by a random factor, so its gradient is its result.
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y)
    assert 0.4 < (y == 0).float().mean() < 0.8 and (seen.launches or (budget, shortcuts) == (0, False))
