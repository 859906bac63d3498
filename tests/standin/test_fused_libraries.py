"""The stand-in's twins of cuDNN and of fused attention, against torch's CPU kernels."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import fuser
from tests.support import assert_matches
from tools.standin.testing import on_cuda, under_standin

KERNELS = {
    "flash": (SDPBackend.FLASH_ATTENTION, 2, {"is_causal": True, "enable_gqa": True}),
    "efficient": (SDPBackend.EFFICIENT_ATTENTION, 4, {"scale": 0.3}),
    "cudnn": (SDPBackend.CUDNN_ATTENTION, 4, {}),
}


def with_gradients(fn, inputs, upstream):
    inputs = [x.detach().requires_grad_() for x in inputs]
    y = fn(*inputs)
    return [x.float().cpu().contiguous() for x in (y, *torch.autograd.grad(y, inputs, upstream.to(y)))]


@pytest.mark.parametrize("kind", KERNELS)
@on_cuda
def test_fused_attention_is_a_library_call_with_its_gradients(kind):
    backend, key_heads, keywords = KERNELS[kind]

    def attend(q, k, v):
        mask = torch.arange(16, device=q.device)[None] < 11 if kind == "efficient" else None
        return F.scaled_dot_product_attention(q.tanh(), k, v, mask, **keywords)

    *inputs, upstream = (torch.randn(2, heads, 16, 32).half() for heads in (4, key_heads, key_heads, 4))
    with fuser.profile() as seen, sdpa_kernel(backend):
        got = with_gradients(torch.compile(attend, backend="fuser"), [x.cuda() for x in inputs], upstream)
    assert seen.launches and f"aten._scaled_dot_product_{kind}_attention_backward" in seen.library_calls
    assert_matches(got, with_gradients(attend, [x.float() for x in inputs], upstream), tolerance=1e-2)


@pytest.mark.parametrize("kind", KERNELS)
@under_standin
def test_attentions_backward_drops_what_its_forward_did(kind):
    q, k, upstream = torch.randn(3, 1, 1, 16, 16, device="cuda").half()
    identity = torch.eye(16, device="cuda").half()[None, None]
    with sdpa_kernel(KERNELS[kind][0]):
        weights, *_, of_values = with_gradients(
            lambda *x: F.scaled_dot_product_attention(*x, dropout_p=0.5), (q, k, identity), upstream
        )
    assert 0.3 < (weights == 0).float().mean() < 0.7
    assert_matches(of_values, weights.mT @ upstream.float().cpu(), tolerance=1e-2)


@under_standin
def test_cudnn_is_on_and_recurrent_layers_do_without_it():
    layers = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ConvTranspose2d(4, 3, 2, 2))
    recurrent, x = nn.RNN(5, 5), torch.randn(2, 3, 5, 5)
    assert "Cudnn" in copy.deepcopy(layers[:2]).cuda()(x.cuda()).grad_fn.name()
    for model, given in (layers, x), (recurrent, x[0]):
        moved, upstream = copy.deepcopy(model).cuda(), torch.randn_like(model(given)[0])
        got = with_gradients(lambda x, moved=moved: moved(x)[0], [given.cuda()], upstream)
        assert_matches(got, with_gradients(lambda x, model=model: model(x)[0], [given], upstream))


@under_standin
def test_cudnn_samples_a_grid():
    inputs, upstream = (torch.randn(2, 3, 5, 5), torch.rand(2, 4, 4, 2)), torch.randn(2, 3, 4, 4)
    sample = partial(F.grid_sample, align_corners=True)
    got = with_gradients(sample, [x.cuda() for x in inputs], upstream)
    assert_matches(got, with_gradients(sample, inputs, upstream))
