"""Counters, on access patterns whose cost can be worked out by hand."""

import pytest
import torch

from fuser import sim

from .instruction import kernel
from .nvrtc import run


@pytest.mark.parametrize(
    ("index", "sectors", "distinct"),
    [
        ("i", 16, 16),
        ("i + 1", 20, 18),
        ("127 - i", 16, 16),
        ("2 * i", 32, 32),
        ("8 * i", 128, 128),
        ("0", 4, 2),
    ],
)
def test_sectors_of_a_read(index, sectors, distinct):
    """Two blocks of two warps. Each block fetches a sector once, and the output adds 16 sectors."""
    counters = run("float* x, float* y", f"y[i] = x[{index}];", 2, 64, [torch.zeros(1024), torch.zeros(128)])
    assert counters.requested_bytes == 2 * 128 * 4
    assert counters.sector_bytes == 32 * (sectors + 16)
    assert counters.memory_bytes == 32 * (distinct + 16)


def test_reads_and_writes_count_apart():
    counters = run("float* x", "x[i] += 1;", 4, 64, [torch.zeros(256)])
    assert counters.requested_bytes == counters.sector_bytes == counters.memory_bytes == 2 * 1024


@pytest.mark.parametrize(("kib", "passes"), [(128, 1), (144, 2)])
def test_a_block_that_reads_its_data_twice(kib, passes):
    body = "float s = 0; for (int k = t; k < 2 * n; k += 1024) s += x[k % n].x * x[k % n].w; if (s) *y = s;"
    x = torch.zeros(5 << 18)
    counters = run("const float4* x, float* y, int n", body, 1, 1024, [x, None, kib * 64])
    assert counters.memory_bytes == (kib << 10 if passes == 1 else counters.sector_bytes)
    assert counters.sector_bytes >= 2 * (kib << 10)


@pytest.mark.parametrize(("elements", "expected"), [(64, 256), (5 << 18, 8 * 256)])
def test_a_small_buffer_counts_at_most_its_size(elements, expected):
    counters = run("float* x, float* y", "if (x[t]) *y = 1;", 8, 64, [torch.zeros(elements), None])
    assert (counters.sector_bytes, counters.memory_bytes) == (8 * 256, expected)


@pytest.mark.parametrize("varies_by_block", [False, True])
@pytest.mark.parametrize(
    ("type_", "index", "extra_passes"),
    [
        ("float", "t", 0),
        ("float", "0", 0),
        ("float", "2 * t", 1),
        ("float", "32 * t", 31),
        ("float", "33 * t", 0),
        ("float", "32 * (t % 4)", 3),
        ("short", "t", 0),
        ("short", "32 * t", 15),
        ("float2", "t", 0),
        ("float2", "2 * t", 2),
        ("float4", "t", 0),
        ("float4", "8 * t", 28),
        ("float4", "8 * t + t % 8", 0),
    ],
)
def test_bank_conflicts(type_, index, extra_passes, varies_by_block):
    shift = "128 * blockIdx.x" if varies_by_block else "0"
    body = f"extern __shared__ {type_} s[]; s[{index} + {shift}] = *x;"
    counters = run(f"{type_}* x", body, 3, 32, [torch.zeros(4)], shared_bytes=16384)
    assert (counters.shared_accesses, counters.bank_conflicts) == (3, 3 * extra_passes)


def test_instructions_and_barriers():
    ptx = kernel("""
    .reg .b32 %r<3>; .reg .f32 %f; .reg .pred %p;
    mov.u32 %r0, %tid.x;
    bar.sync 0;
    setp.ge.u32 %p, %r0, 10;
    @%p bra DONE;
    div.u32 %r1, 1000, %r0;
    div.rn.f32 %f, 0f3F800000, 0f40400000;
    DONE: ret;""")
    counters = sim.launch(ptx, "k", (3,), (40,), [])
    assert counters == sim.Counters(instructions=3 * (40 * 5 + 10 * (18 + 11)), barriers=3)


def test_counters_add():
    one = sim.Counters(1, 2, 3, 4, 5, 6, 7, 8)
    assert one + one == sum([one, one]) == sim.Counters(2, 4, 6, 8, 10, 12, 14, 16)
