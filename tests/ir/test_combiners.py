"""A kind of reduction is one entry of a table."""

import pytest
import torch

import fuser
from fuser.capture.registry import LOWERINGS
from fuser.ir import graph
from fuser.ir.combiners import COMBINERS, Combiner

# The sum and the sum of squares: two parts, with a lift of its own.
MOMENTS = Combiner(
    identity=lambda dtypes: [0, 0],
    combine=lambda b, left, right: [b.call("add", *pair) for pair in zip(left, right)],
    lift=lambda b, x: [x[0], b.call("mul", x[0], x[0])],
    dtypes=lambda operands: [operands[0]] * 2,
)


@pytest.mark.parametrize("target", ["auto", "sim"])
def test_a_new_kind_needs_only_its_entry(target, monkeypatch):
    def lowering(site, x, dims):
        total, squares = graph.reduce("moments", x, dims)
        return squares - total

    monkeypatch.setitem(COMBINERS, "moments", MOMENTS)
    monkeypatch.setitem(LOWERINGS, torch.ops.aten.amax.default, lowering)
    tensors = [torch.randn(shape) for shape in ((5, 300), (5, 1))]
    compiled = torch.compile(
        lambda x, y: (x.amax(1), x.amax(0), y.amax(1)), backend="fuser", options={"target": target}
    )
    with fuser.profile() as profile:
        got = compiled(*tensors)
    x, y = (tensor * tensor - tensor for tensor in tensors)
    torch.testing.assert_close(got, (x.sum(1), x.sum(0), y.sum(1)), rtol=1e-4, atol=1e-4)
    assert profile.launches
