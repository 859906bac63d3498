"""Which ops share a kernel, and why others don't."""

import pytest
import torch
import torch.nn.functional as F

import fuser
from tests.support import FLOATS, check


def heads(x, weight):
    y = F.layer_norm(x, x.shape[-1:], weight)
    return y.unflatten(-1, (4, -1)).permute(0, 2, 1, 3)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("amounts", [(0, 8, 0, 3), (0, 0, -2, 5)])
def test_a_norm_writes_straight_into_padded_heads(amounts, dtype):
    x, weight = torch.randn(2, 21, 96).to(dtype), torch.randn(96).to(dtype)
    check(lambda *args: F.pad(heads(*args), amounts), x, weight, launches=1)


def test_padding_is_written_once_and_the_input_read_once():
    x, weight = torch.randn(2, 64, 128), torch.randn(128)
    (launch,) = check(lambda *args: F.pad(heads(*args), (0, 8, 0, 3)), x, weight, target="sim").launches
    assert launch.counters.requested_bytes == 2 * x.nbytes + 4 * (
        2 * 4 * 67 * 40
    )  # the weight is read per row


@pytest.mark.parametrize(
    ("fn", "launches"),
    [
        (lambda x, y: torch.cat([x.softmax(1), y], 0), 1),
        (lambda x, y: torch.cat([x.sum(1), y[0], x.amax(1)]), 1),
        (lambda x, y: x.softmax(1).roll(5, 1).flip(0), 1),
        (lambda x, y: x.softmax(1)[:, 1::2].contiguous(), 1),
        (lambda x, y: x.softmax(1).t().contiguous() + y, 1),
        (lambda x, y: torch.stack([x * k for k in range(9)], 1), 1),
        (lambda x, y: (lambda z: z + z.t())(x.sin() * y), 1),
        (lambda x, y: (x.sum(1), x.amax(1), x * y), 1),
        (lambda x, y: x - x.sum(1).flip(0)[:, None], 2),  # each row needs another row's sum
        (lambda x, y: x.softmax(0).softmax(1), 2),
    ],
)
def test_launches(fn, launches):
    check(fn, torch.randn(40, 40), torch.randn(40, 40), launches=launches)


def test_work_isnt_merged_around_a_library_call():
    def fn(x, w):
        y = x.relu()
        return y + (y @ w)

    assert check(fn, torch.randn(8, 16), torch.randn(16, 16), launches=2).library_calls == ["aten.mm"]


def test_a_cut_has_a_reason(capsys):
    fuser.explain(lambda x: x - x.mean(), torch.empty(1 << 24, device="meta"), dump="segments")
    assert "the rows are too long" in capsys.readouterr().err


def test_code_grows_linearly_with_stacked_rolls():
    def fn(x):
        for _ in range(40):
            x = (x + x.roll(1, 0)) / 2
        return x

    x = torch.randn(50, 16)
    check(fn, x)
    kernels = fuser.explain(fn, x).kernels
    assert len(kernels) <= 20 and sum(len(kernel.source) for kernel in kernels) < 300_000


def test_a_chain_too_long_for_one_kernel_is_cut():
    def fn(x):
        for k in range(700):
            x = x * 0.99 + k % 3
        return x

    assert 2 <= len(check(fn, torch.randn(100)).launches) <= 10


def test_views_stay_views_and_launch_nothing():
    x = torch.randn(4, 6)
    with fuser.profile() as profile:
        view = torch.compile(lambda x: x.t()[1:], backend="fuser", options={"target": "sim"})(x)
    assert view.data_ptr() == x[:, 1:].data_ptr() and view.stride() == (1, 6) and not profile.launches


def test_part_of_an_input_is_updated_without_touching_the_rest():
    def fn(cache, new):
        cache[:, 5:7] = new * 2

    (launch,) = check(fn, torch.randn(8, 500, 16), new := torch.randn(8, 2, 16), target="sim").launches
    assert launch.counters.requested_bytes == 2 * new.nbytes


def test_work_that_is_sliced_away_launches_nothing():
    check(lambda x: torch.cat([x.sum(1), x[0]])[4:] * 2, torch.randn(4, 9), launches=1)


def test_an_input_is_overwritten_with_indices():
    check(lambda x: x.copy_(torch.arange(9, device=x.device)) + 1, torch.randint(5, (9,)))
