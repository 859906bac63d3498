"""Arguments, geometry, and the errors for a wrong launch or malformed PTX."""

import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from fuser import sim

from .instruction import kernel
from .nvrtc import compile_ptx, run

SCALARS = "double* out, bool a, signed char b, short c, int d, unsigned e, long long f, float g, double h"
COPY_SCALARS = " ".join(f"out[{index}] = {name};" for index, name in enumerate("abcdefgh"))
VALUES = [True, -3, -300, -(2**31), 2**32 - 1, -(2**40), 0.5, 1e300]


def test_scalars_of_every_type():
    out = torch.empty(8, dtype=torch.float64)
    run(SCALARS, COPY_SCALARS, 1, 1, [out, *VALUES])
    assert out.tolist() == VALUES


def test_every_parameter_as_bytes():
    out = torch.empty(8, dtype=torch.float64)
    args = [struct.pack(code, value) for code, value in zip("Q?bhiIqfd", [out.data_ptr(), *VALUES])]
    run(SCALARS, COPY_SCALARS, 1, 1, args, buffers=[out.view(torch.uint8)])
    assert out.tolist() == VALUES
    with pytest.raises(sim.OutOfBounds):
        run(SCALARS, COPY_SCALARS, 1, 1, args)


@pytest.mark.parametrize(
    ("index", "value", "error"),
    [
        (0, torch.empty(8, device="meta"), TypeError),
        (2, 256, OverflowError),
        (4, 2**32, OverflowError),
        (4, 1.5, TypeError),
        (4, torch.zeros(1), TypeError),
        (4, b"abc", ValueError),
        (7, 1e300, OverflowError),
        (8, None, TypeError),
        (8, "1", TypeError),
    ],
)
def test_a_wrong_argument(index, value, error):
    args = [torch.empty(8, dtype=torch.float64), *VALUES]
    args[index] = value
    with pytest.raises(error, match=f"argument {index}"):
        run(SCALARS, COPY_SCALARS, 1, 1, args)


def test_a_struct_with_a_pointer_and_an_indexed_array():
    out = torch.zeros(4, dtype=torch.int32)
    value = struct.pack("Q4i", out.data_ptr(), 5, 6, 7, 8)
    prelude = "struct S { int* out; int table[4]; };"
    for qualifier in ("", "const __grid_constant__"):
        run(f"{qualifier} S s", "s.out[t] += s.table[3 - t];", 1, 4, [value], prelude=prelude, buffers=[out])
    assert out.tolist() == [16, 14, 12, 10]


BOUNDED = """struct alignas(16) S { int v[12]; };
extern "C" __global__ void __launch_bounds__(128) k(char c, S s, float* out) {
    __shared__ float tile[100];
    tile[threadIdx.x] = s.v[0] + c; __syncthreads(); *out = tile[0];
}"""


def test_signature():
    signature = sim.signature(compile_ptx(BOUNDED), "k")
    assert [(p.offset, p.size, p.alignment) for p in signature.parameters] == [
        (0, 1, 1),
        (16, 48, 16),
        (64, 8, 8),
    ]
    assert (signature.max_threads, signature.required_threads) == ((128, 1, 1), None)
    assert signature.static_shared_bytes == 400


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"block": (129,)}, ValueError, "allows 128 threads"),
        ({"grid": (0,)}, ValueError, "grid must be"),
        ({"grid": (1, 65536)}, ValueError, "grid must be"),
        ({"grid": (3,), "cluster": (2,)}, ValueError, "must divide"),
        ({"blocks": [1]}, ValueError, "linear indices"),
        ({"shared_bytes": 227 << 10}, ValueError, "shared memory"),
        ({"args": []}, TypeError, "takes 3 arguments"),
        ({"name": "other"}, sim.PtxError, r"it has \['k'\]"),
    ],
)
def test_a_wrong_launch(keywords, error, message):
    valid = {"name": "k", "grid": (1,), "block": (32,), "args": [0, bytes(48), torch.zeros(1)]}
    with pytest.raises(error, match=message):
        sim.launch(compile_ptx(BOUNDED), **valid | keywords)


def test_three_dimensions():
    source = """extern "C" __global__ void k(int* out) {
        int block = blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
        int thread = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
        out[block * 105 + thread] = 1000 * block + __shfl_sync(~0u, thread, 0);
    }"""
    out = torch.zeros(24, 105, dtype=torch.int32)
    sim.launch(compile_ptx(source), "k", (2, 3, 4), (7, 5, 3), [out])
    assert torch.equal(out, (1000 * torch.arange(24)[:, None] + torch.arange(105) // 32 * 32).int())


def test_chosen_blocks_of_a_huge_launch():
    n = 2**31 + 1000
    data = torch.empty(n, dtype=torch.uint8)  # only the pages that are touched take memory
    body = """long long j = blockIdx.x * 256ll + t;
    if (j < n) x[j] = t; __syncthreads(); if (j < n) x[j] += x[j] / 2;"""
    last = n // 256
    counters = run(
        "unsigned char* x, long long n", body, last + 1, 256, [data, n], blocks=[0, last], unwritten=[data]
    )
    assert data[-3:].tolist() == [(t + t // 2) % 256 for t in (229, 230, 231)]
    assert counters.barriers == 2
    with pytest.raises(sim.OutOfBounds, match=rf"block \({last}, 0, 0\)"):
        run("unsigned char* x, long long n", body, last + 1, 256, [data, n + 1], blocks=[last])
    with pytest.raises(sim.Race):
        run("unsigned char* x", "x[t * 8000000ll] = blockIdx.x;", last, 256, [data], blocks=[1, last - 1])


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn]
)
def test_unwritten_floats_start_as_nan(dtype):
    out = torch.zeros(5).to(dtype)
    sim.launch(kernel("ret;"), "k", (1,), (1,), [], unwritten=[out])
    assert out.float().isnan().all()


def test_empty_tensors_and_aliases():
    x = torch.arange(8.0)
    run("float* a, float* b, float* none", "b[t] += a[t + 4];", 1, 4, [x, x[4:], torch.empty(0)])
    assert x.tolist() == [0, 1, 2, 3, 8, 10, 12, 14]
    with pytest.raises(sim.Race):
        run("float* a, float* b, float* none", "b[t] += a[t + 4];", 1, 4, [x, x[3:], None])


def test_launches_from_several_threads():
    def total(n):
        out = torch.zeros(1, dtype=torch.int32)
        run("int* out, int n", "for (int k = t; k < n; k += 64) atomicAdd(out, k);", 1, 64, [out, n])
        return out.item()

    sizes = range(1000, 1016)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(total, sizes)) == [sum(range(n)) for n in sizes]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("frobnicate.b32 %r0, %r1;", "unknown instruction frobnicate.b32"),
        ("add.wild.s32 %r0, %r1, 1;", "unknown modifier .wild"),
        ("add.s32.s16 %r0, %r1, 1;", "unknown modifier .s32"),
        ("fma.f32 %r0, %r1, %r1, %r1;", "needs one of .rn"),
        ("add.s32 %r0, %r1;", "wrong number of operands"),
        ("add.s32 %r0, %r1, %r2;", "%r2 is not declared"),
        ("add.s32 5, %r1, 1;", "5 is not a declared register"),
        ("add.s32 %r0, %r1, 12x;", "malformed number"),
        ("@%r0 ret;", "wrong type"),
        ("setp.eq.s32 %r0, %r1, 1;", "wrong type"),
        ("mov.b32 {%r0, %r1}, {%r0, %r1};", "packs or unpacks"),
        ("add.s32 {%r0, %r1}, %r1, 1;", "wrong number of operands"),
        ("ld.global.v2.b32 %r0, [%r1];", "2 registers"),
        ("cp.async.wait_group %r1;", "must be a number"),
        (".shared .align .b8 s[4];", "declaration"),
        ("bra NOWHERE;", "no label NOWHERE"),
        ("call vprintf, ();", "external"),
        (".reg .b31 %q;", "declaration"),
        ("?!", "can't parse"),
    ],
)
def test_malformed_ptx(line, message):
    with pytest.raises(sim.PtxError, match=f"PTX line 8: .*{message}"):
        sim.launch(kernel(f".reg .b32 %r<2>; /* a\ncomment */\n{line}\nret;"), "k", (1,), (1,), [])


def test_truncated_ptx():
    with pytest.raises(sim.PtxError, match="ends inside a function"):
        sim.signature(kernel("ret;")[:-3], "k")


def test_a_jump_table():
    body = """.reg .b32 %r<2>; .reg .b64 %a; ld.param.u64 %a, [out];
    mov.u32 %r0, %tid.x; mad.wide.u32 %a, %r0, 4, %a;
    table: .branchtargets TEN, TWENTY, TEN;
    brx.idx %r0, table;
    TEN: st.global.u32 [%a], 10; ret;
    TWENTY: st.global.u32 [%a], 20; ret;"""
    out = torch.zeros(4, dtype=torch.int32)
    sim.launch(kernel(body, ".param .u64 out"), "k", (1,), (3,), [out])
    assert out.tolist() == [10, 20, 10, 0]
    with pytest.raises(sim.IllegalInstruction, match="target list"):
        sim.launch(kernel(body, ".param .u64 out"), "k", (1,), (4,), [out])


def test_the_example_in_the_docs():
    page = (Path(__file__).parents[2] / "docs" / "simulator.md").read_text(encoding="utf-8")
    names = {}
    exec(page.split("```python")[1].split("```")[0], names)
    assert names["x"].tolist() == [3] * 64
