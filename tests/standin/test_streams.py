"""Work on several streams. The stand-in runs everything at once, so these look at the order of calls."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fuser
from tools.standin.testing import under_standin


def launches_of(call):
    from tools.standin import library

    library.launches.clear()
    return call(), [launch.stream for launch in library.launches]


@contextlib.contextmanager
def waits_and_records():
    """The number of kernels that had been launched when each event was waited for or recorded."""
    from torch._dynamo.variables import streams

    from tools.standin import library

    seen, find = [], streams._get_event_by_index

    def noting(index):
        seen.append(len(library.launches))
        return find(index)

    with mock.patch.object(streams, "_get_event_by_index", noting):
        yield seen


@under_standin
def test_no_kernel_crosses_an_event():
    ready, done = torch.Event("cuda"), torch.Event("cuda")

    def fn(x):
        early = x + 1
        ready.wait()
        middle = early.sin() * x
        done.record()
        return middle, middle * 2

    x, compiled = torch.randn(64, device="cuda"), fuser.jit(fn)
    ready.record()
    compiled(x)
    with waits_and_records() as seen:
        results, streams = launches_of(lambda: compiled(x))
    assert seen == [1, 2] and len(streams) == 3
    torch.testing.assert_close(results, fn(x))


def forked(side):
    def fn(x, total):
        before = x.sin()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            aside = (before * 2).softmax(-1)
            with torch.no_grad():
                total.add_(aside)
        meanwhile = x + 1
        torch.cuda.current_stream().wait_stream(side)
        return aside * meanwhile

    return fn


@pytest.mark.parametrize("dynamic", [False, True])
@under_standin
def test_kernels_run_on_the_stream_of_their_block(dynamic):
    side = torch.cuda.Stream()
    fn = forked(side)
    compiled = torch.compile(fn, backend="fuser", fullgraph=True, dynamic=dynamic)
    for rows in (4, 6):
        x, ours, theirs = torch.randn(rows, 32, device="cuda"), *torch.zeros(2, rows, 32, device="cuda")
        result, streams = launches_of(lambda x=x, ours=ours: compiled(x, ours))
        assert streams == [0, side.cuda_stream, side.cuda_stream, 0, 0]
        torch.testing.assert_close((result, ours), (fn(x, theirs), theirs))
    assert torch.cuda.current_stream().cuda_stream == 0


@under_standin
def test_each_backward_kernel_runs_on_its_forward_kernels_stream():
    side = torch.cuda.Stream()
    fn, x = forked(side), torch.randn(4, 32, device="cuda", requires_grad=True)
    total = torch.zeros(4, 32, device="cuda")
    y = fuser.jit(fn)(x, total)
    gradient, streams = launches_of(lambda: torch.autograd.grad(y, x, x))
    assert streams.count(side.cuda_stream) == 1 and streams[0] == streams[-1] == 0
    torch.testing.assert_close(gradient, torch.autograd.grad(fn(x, total), x, x))
    assert not total.requires_grad and len(fuser.explain(fn, x.detach(), total).kernels) == 5


@under_standin
def test_streams_inside_a_checkpoint_are_a_fallback():
    side = torch.cuda.Stream()

    def body(x):
        with torch.cuda.stream(side):
            return x.sin()

    def fn(x):
        return checkpoint(body, x, use_reentrant=False) * 2

    x = torch.randn(8, device="cuda", requires_grad=True)
    with pytest.raises(Exception, match="uses streams"):
        fuser.jit(fn)(x)
    with pytest.warns(match="uses streams"):
        y = fuser.jit(fn, fallback=True)(x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * x.cos())
