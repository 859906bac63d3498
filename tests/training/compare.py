"""Comparing gradients with eager's, and seeing what a compiled function saves."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import fuser
from tests.support import DEVICE, assert_matches, twin


def _needing_grad(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor) and x.requires_grad]


def gradients(results, args):
    """For upstream gradients that are the same at every call, and exact in 16 bits."""
    if not (ends := _needing_grad(results)):
        return []
    seeded = torch.Generator().manual_seed(1)
    upstream = [torch.randn(y.shape, generator=seeded).bfloat16().to(y) for y in ends]
    return [g.contiguous() for g in torch.autograd.grad(ends, _needing_grad(args), upstream)]


def trainable(args, dtype=None):
    def prepare(x):
        x = twin(x, DEVICE).detach()
        return x.to(dtype or x.dtype).requires_grad_() if x.is_floating_point() else x

    return tree_map_only(torch.Tensor, prepare, args)


def check_gradients(fn, *args, tolerance=None, dynamic=False):
    """Compare results and gradients with eager's. Returns the profile of the backward pass."""
    ours, theirs = trainable(args), trainable(args)
    torch.compiler.reset()
    got, want = torch.compile(fn, backend="fuser", fullgraph=True, dynamic=dynamic)(*ours), fn(*theirs)
    with fuser.profile() as seen:
        found = gradients(got, ours)
    assert seen.launches, "no backward kernel ran"
    assert_matches((got, found), (want, gradients(want, theirs)), tolerance)
    return seen


def saved_bytes(fn, *args):
    """The memory that a compiled call keeps for its backward pass, beyond its inputs and results."""
    saved, args = [], trainable(args)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        results = torch.compile(fn, backend="fuser", fullgraph=True)(*args)
    assert saved
    sizes = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in saved}
    known = {x.untyped_storage().data_ptr() for x in tree_leaves((args, results))}
    return sum(size for address, size in sizes.items() if address not in known)
