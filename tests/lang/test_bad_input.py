"""Absurd fusions and schedules, and tensors that a hand-written kernel can't take as they are."""

import itertools

import pytest
import torch
from torch.autograd import forward_ad

from fuser import FuserError, ScheduleError, lang
from tests.support import DEVICE


def repeated(step, times, shape=(64,)):
    y = x = lang.tensor(shape)
    for k in range(times):
        y = step(y, k)
    s = lang.Schedule([x], [y])
    return s, s.output(y)


def plus_one(*shape):
    return repeated(lambda y, k: y + 1, 1, shape)


def finish(s, out):
    s.transform_like(out)
    s.inline()
    return s.compile()


def split(*factors, shape=(64,)):
    s, out = plus_one(*shape)
    for factor in factors:
        s.split(out, 0, factor)
    return finish(s, out)


def shuffled(times):
    s, out = plus_one(1009)
    for k in range(times):
        outer, inner = s.split(out, 0, (3, 5, 7)[k % 3], names=("a", "b"))
        s.merge(out, inner, outer, name="c")
    return finish(s, out)


def unrolled():
    s, out = plus_one(1024, 1024)
    s.unroll(out, 0)
    s.unroll(out, 1)
    return finish(s, out)


def pipelined():
    s, _ = plus_one(64)
    s.set_memory(s.stages[0], "shared")
    s.pipeline(s.stages[0], 10**9)


def regrouped(y, k):
    rows = (6, 10, 15, 14)[k % 4]
    return lang.permute(lang.reshape(y, [rows, 210 // rows]), [1, 0])


REFUSED = [
    ("operations", lambda: repeated(lambda y, k: y + 1, 3000)),
    ("operations", lambda: lang.Schedule(xs := [lang.tensor([4]) for _ in range(5000)], xs[:1])),
    ("operations", lambda: lang.capture(lambda x: [x + 1 for _ in itertools.count()], torch.zeros(4))),
    ("each map", lambda: repeated(lambda y, k: lang.cat([y, y], 0), 40)),
    ("terms in an index", lambda: repeated(regrouped, 200, [210])),
    ("terms in an index", lambda: shuffled(20)),
    ("dimensions", lambda: lang.tensor(itertools.repeat(1))),
    ("elements", lambda: lang.tensor([2**40, 2**40])),
    ("elements", lambda: repeated(lambda y, k: lang.pad(y, 0, 0, 2**70, 0), 1)),
    ("made from", lambda: split(*[1] * 2000)),
    ("iterations", lambda: split(2**70)),
    ("in one thread", lambda: split(2**40)),
    ("in one thread", lambda: split(lang.size("tile"))(torch.zeros(64, device=DEVICE), tile=2**70)),
    ("unrolled", unrolled),
    ("slots", pipelined),
]


@pytest.mark.parametrize(("message", "case"), REFUSED, ids=[message for message, _ in REFUSED])
def test_absurd_input_is_refused(message, case):
    with pytest.raises(ScheduleError, match=f"limited to .*{message}"):
        case()


def test_a_chain_deeper_than_pythons_stack():
    s, out = repeated(lambda y, k: y + 1, 600)
    s.parallelize(out, 0, "thread.x")
    data = torch.randint(99, (64,), device=DEVICE).float()
    assert torch.equal(finish(s, out)(data), data + 600)


@pytest.fixture(scope="module")
def kernel():
    s, out = plus_one(64)
    s.parallelize(out, 0, "thread.x")
    return finish(s, out)


def test_only_differentiating_a_kernel_raises(kernel):
    x = torch.randn(64, device=DEVICE, requires_grad=True)
    result = kernel(x)
    assert torch.equal(result, x + 1)
    (x * result.detach()).sum().backward()
    assert torch.equal(x.grad, x + 1)
    with torch.no_grad():
        assert not kernel(x).requires_grad
    with pytest.raises(FuserError, match="no derivative"):
        (x + result.mul_(2)).sum().backward()
    with pytest.raises(FuserError, match="no derivative"):
        torch.func.grad(lambda x: (x + kernel(x)).sum())(x)
    with pytest.raises(FuserError, match="no derivative"):
        torch.func.jvp(kernel, (x.detach(),), (x.detach(),))
    with forward_ad.dual_level(), pytest.raises(FuserError, match="no derivative"):
        kernel(forward_ad.make_dual(x.detach(), torch.ones_like(x)))


def test_a_function_may_supply_the_derivative(kernel):
    class PlusOne(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: kernel(x))
        backward = staticmethod(lambda ctx, gradient: gradient)

    x = torch.randn(64, device=DEVICE, requires_grad=True)
    PlusOne.apply(x).square().sum().backward()
    assert torch.equal(x.grad, 2 * (x + 1))


def test_tensors_that_are_not_their_bytes(kernel):
    x, freed = torch.randn(2, 64, device=DEVICE)[0], torch.randn(64, device=DEVICE)
    assert torch.equal(kernel(torch._neg_view(x)), 1 - x)
    sparse = torch.empty(64, layout=torch.sparse_coo, device=DEVICE)
    freed.untyped_storage().resize_(0)
    for tensor in (freed, torch._efficientzerotensor(64, device=DEVICE), sparse):
        with pytest.raises(ValueError, match="none of its own"):
            kernel(tensor)
    with pytest.raises(ValueError, match="none of its own"):
        torch.vmap(kernel)(x.repeat(3, 1))
    with pytest.raises(ValueError, match="nested"):
        kernel(torch.nested.nested_tensor([x, x[:5]], layout=torch.jagged))
    with pytest.raises(ValueError, match=r"got torch\.float16"):
        kernel(x.half())
