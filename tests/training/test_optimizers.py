"""Compiled optimizer steps."""

import pytest
import torch

import fuser
from tests.support import DEVICE, assert_matches, check
from tools.standin.testing import on_cuda
from tools.workloads import WORKLOADS

SHAPES = [(33, 20), (20,), (7, 5, 3), (1,), (300,), (16, 16)] * 2


def compare_steps(make, device):
    """Returns the profile of the last compiled step."""
    theirs = [torch.randn(shape, device=device, requires_grad=True) for shape in SHAPES]
    ours = [p.detach().clone().requires_grad_() for p in theirs]
    step, eager = torch.compile(make(ours).step, backend="fuser"), make(theirs)
    for _ in range(3):
        for a, b in zip(ours, theirs):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        with fuser.profile() as seen:
            step()
        eager.step()
        assert_matches(ours, theirs)
    assert seen.launches and not seen.compiles
    return seen


@pytest.mark.parametrize("foreach", [True, False])
def test_adamw_updates_many_parameters_in_a_launch(foreach):
    seen = compare_steps(lambda ps: torch.optim.AdamW(ps, lr=0.1, foreach=foreach), DEVICE)
    assert len(seen.launches) <= 3


@on_cuda
def test_adamw_on_cuda():
    assert len(compare_steps(lambda ps: torch.optim.AdamW(ps, lr=0.1), "cuda").launches) <= 3


def test_sgd_with_momentum():
    compare_steps(
        lambda ps: torch.optim.SGD(ps, 0.1, 0.9, weight_decay=0.1, nesterov=True, foreach=True), DEVICE
    )


def test_the_adamw_workload_is_one_kernel():
    check(WORKLOADS["adamw_step"].fn, *WORKLOADS["adamw_step"].inputs("check", torch.float32), launches=1)


def test_clipping_by_the_norm_of_all_gradients():
    def clip(grads):
        total = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads)))
        torch._foreach_mul_(grads, (1 / total).clamp(max=1))
        return total

    check(clip, [torch.randn(shape) for shape in SHAPES[:5]])
