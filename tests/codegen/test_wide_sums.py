"""NVRTC would put sums of small products into dp2a and dp4a, and with them any addend of 32 bits."""

import pytest
import torch

import fuser
from tests.support import DEVICE, check

ADDENDS = (0x9E3779B9, 2**31 - 1, 2**32 - 1, -(2**31), -5)


def extremes(dtype, *shape):
    limits = torch.iinfo(dtype)
    anywhere = torch.randint(limits.min, limits.max + 1, shape)
    return torch.stack([anywhere, anywhere * 0 + limits.min, anywhere * 0 + limits.max], -2).to(dtype)


@pytest.mark.parametrize("dtype", [torch.int16, torch.int8, torch.uint8])
@pytest.mark.parametrize("factors", [(31, 17), (31, -17), (31, 17, 3, 7), (310, 1700)])
def test_small_products_keep_a_wide_addend(dtype, factors):
    def fn(x, word):
        def products(k):
            return sum(x[k, j].long() * factor for j, factor in enumerate(factors))

        in_words = sum(x[0, j].int() * factor for j, factor in enumerate(factors))
        addends = (*ADDENDS, word.long(), word.long() & 0xFFFFFFFF)
        return [products(k) + addend for k, addend in enumerate(addends)], in_words.long() + ADDENDS[0]

    check(fn, extremes(dtype, 7, 4, 16), extremes(torch.int32, 16), tolerance=0)


def test_a_reduction_of_small_products_passes_32_bits():
    x = torch.full((3, 2**15), 32767, dtype=torch.int16)
    check(lambda x, w: (x.long() * w.long()).sum(1), x, torch.full_like(x, 127, dtype=torch.int8))


def test_index_arithmetic_on_small_numbers_passes_32_bits():
    start = 2**32 - 5

    def positions(i, j):  # eager would make the whole range
        window = torch.arange(2**33, device=i.device)[start : start + 256 * 256 * 3].view(256, 256, 3)
        return window[:, :, 0][i.long(), j.long()]

    i, j = extremes(torch.uint8, 2, 16).to(DEVICE)
    with fuser.profile() as profile:
        got = torch.compile(positions, backend="fuser", fullgraph=True)(i, j)
    assert len(profile.launches) == 1 and torch.equal(got, start + 768 * i.long() + 3 * j.long())
