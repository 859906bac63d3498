"""Whole models from transformers, with fallback off."""

import copy

import pytest
import torch

import fuser
from tests.support import DEVICE, assert_matches
from tests.training.models import MODELS
from tools.standin.testing import on_cuda


def on_device(make, device, dropout):
    model, batch = make(dropout)
    return model.to(device).train(), {name: tensor.to(device) for name, tensor in batch.items()}


@pytest.mark.parametrize("make", MODELS)
def test_loss_gradients_and_buffers_match_eager(make):
    ours, batch = on_device(make, DEVICE, dropout=0.0)
    theirs = copy.deepcopy(ours)
    with fuser.profile() as seen, torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        losses = [model(**batch).loss for model in (torch.compile(ours, backend="fuser"), theirs)]
        forward = len(seen.launches)
        for loss in losses:
            loss.backward()
    assert len(seen.launches) > forward > 0
    assert_matches(*losses)
    assert_matches(*([p.grad for p in model.parameters()] for model in (ours, theirs)))
    assert_matches(list(ours.buffers()), list(theirs.buffers()))


@pytest.mark.parametrize("make", MODELS)
@on_cuda
def test_cuda_graphs_train_under_autocast(make):
    model, batch = on_device(make, "cuda", dropout=0.1)
    with fuser.profile() as seen:
        with torch.autocast("cuda", torch.bfloat16):
            loss = torch.compile(model, backend="fuser")(**batch).loss
        loss.backward()
    assert seen.launches and seen.library_calls
    with torch.autocast("cuda", torch.bfloat16):
        assert_matches(loss, model(**batch).loss, tolerance=0.1)  # the masks differ
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)
