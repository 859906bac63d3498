"""Each hard case, called in turn on one compiled function."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import fuser
from tests.hard_cases import CASES
from tests.support import DEVICE, assert_matches, twin
from tests.training.compare import gradients


def observe(fn, args):
    """All that a caller can see: tensors, which of them need gradients or share storage, and gradients."""
    args = tree_map_only(torch.Tensor, lambda x: twin(x, DEVICE), args)
    results = fn(*args)
    tensors = [x for x in tree_leaves((args, results)) if isinstance(x, torch.Tensor)]
    storages = [x.untyped_storage().data_ptr() for x in tensors if x.numel()]
    facts = [x.requires_grad for x in tensors], [storages.index(address) for address in storages]
    return tensors, facts, gradients(results, args)


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("make", CASES)
def test_hard_case(make):
    fn, calls = make()
    compiled = torch.compile(fn, backend="fuser", fullgraph=True)
    for args in calls:
        with fuser.profile() as seen:
            got = observe(compiled, args)
        assert seen.launches
        assert_matches(got, observe(fn, args))
