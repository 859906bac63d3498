"""Calls that Dynamo's guards don't tell from the one that was traced."""

import pytest
import torch
from torch.autograd import forward_ad

import fuser
from fuser.errors import FallbackError
from tests.support import DEVICE


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


def update(x, y):
    x.copy_(y.t() + 1)
    return y * 2


def warmed(fn, *args, **options):
    compiled = fuser.jit(fn, **options)
    with fuser.profile() as seen:
        compiled(*args)
    assert seen.launches
    return compiled


def test_inputs_that_overlap_only_at_a_later_call():
    compiled, ours = warmed(update, randn(64, 64), randn(64, 64), fallback=True), randn(64, 64)
    theirs = ours.clone()
    with fuser.profile() as seen:
        result = compiled(ours, ours.detach())
    torch.testing.assert_close((result, ours), (update(theirs, theirs.detach()), theirs))
    assert "overlaps" in seen.fallbacks[0].reason
    with pytest.raises(FallbackError, match="overlaps"):
        warmed(update, randn(64, 64), randn(64, 64))(ours, ours.detach())


def test_separate_parts_of_one_storage_stay_compiled():
    compiled, ours = warmed(update, randn(64, 64), randn(64, 64)), randn(2, 64, 64)
    theirs = ours.clone()
    with fuser.profile() as seen:
        result = compiled(*ours)
    assert seen.launches
    torch.testing.assert_close((result, ours), (update(*theirs), theirs))


def test_forward_mode_tangents_are_not_dropped():
    compiled, x, tangent = warmed(lambda x: x.sin() * 2, randn(8), fallback=True), randn(8), randn(8)
    with forward_ad.dual_level():
        result = forward_ad.unpack_dual(compiled(forward_ad.make_dual(x, tangent)))
    torch.testing.assert_close(result.tangent, 2 * x.cos() * tangent)


@torch.library.custom_op("fuser_tests::untraceable", mutates_args=())
def untraceable(x: torch.Tensor) -> torch.Tensor:
    return x + 1


@untraceable.register_fake
def _(x):
    raise RuntimeError("no shape for this")


def test_a_call_that_cannot_be_traced_says_so():
    x = randn(8)
    with fuser.profile() as seen, pytest.warns(UserWarning, match="runs in eager"):
        result = fuser.jit(lambda x: untraceable(x).sin())(x)
    torch.testing.assert_close(result, (x + 1).sin())
    assert "no shape for this" in seen.fallbacks[0].reason
