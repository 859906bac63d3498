import pytest
import torch

from fuser.lower import kernel_ir as ir
from fuser.lower.builder import Builder
from fuser.lower.parameters import divider


def test_nodes_come_only_from_their_own_kernels_builder():
    first, second = (Builder(ir.LoweredKernel(name, {}, torch.int32)) for name in ("first", "second"))
    with pytest.raises(TypeError, match="kernel"):
        ir.Literal(torch.float32, 1.0)
    with pytest.raises(ValueError, match="another kernel"):
        second.call("neg", first.literal(1.0, torch.float32))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_multiplying_divides_exactly(dtype):
    bits, largest = 8 * dtype.itemsize, torch.iinfo(dtype).max
    for divisor in (
        1,
        2,
        3,
        7,
        768,
        50257,
        largest // 2 + 2,
        largest,
        *torch.randint(1, largest, (50,)).tolist(),
    ):
        multiplier, shift = (divider(role, dtype, divisor) for role in ("multiplier", "shift"))
        for number in (0, divisor - 1, divisor, largest // divisor * divisor - 1, largest):
            assert (number * (multiplier % 2**bits) >> bits) + number >> shift == number // divisor
