"""Each kind of fault, planted in a small kernel. Where one line repairs the kernel, that is checked too."""

import pytest
import torch

from fuser import sim
from fuser.sim import launcher

from .nvrtc import run


def launch(body, grid=1, block=64, **keywords):
    """`x` and `y` have 256 integers each, all zero."""
    x, y = torch.zeros(256, dtype=torch.int32), torch.zeros(256, dtype=torch.int32)
    run("int* x, int* y", body, grid, block, [x, y], **keywords)
    return y


@pytest.mark.parametrize(
    ("fault", "body", "message"),
    [
        (sim.OutOfBounds, "y[t] = x[t + 193];", r"thread \(63, 0, 0\).* byte 1024 of argument 0"),
        (sim.OutOfBounds, "y[t - 1] = t;", "writes 4 bytes .* byte -4 of argument 1"),
        (sim.OutOfBounds, "y[t] = *((int**)x)[0];", "null"),
        (sim.OutOfBounds, "__shared__ int s[63]; s[t] = t; y[t] = s[x[0]];", "byte 252 of shared memory"),
        (sim.OutOfBounds, "extern __shared__ int s[]; s[t] = t;", "which has 0 bytes"),
        (sim.OutOfBounds, "int a[8] = {}; a[t] = t; y[t] = a[x[t]];", "local memory"),
        (sim.Misaligned, "((int4*)y)[t] = *(int4*)(x + 1 + x[0]);", "not a multiple of 16"),
        (sim.Misaligned, "__shared__ char s[512]; *(int*)(s + 6 * t) = t; y[t] = s[x[t]];", "multiple of 4"),
        (
            sim.UninitializedRead,
            "__shared__ int s[64]; if (t != 9) s[t] = t; __syncthreads(); y[t] = s[63 - t];",
            r"thread \(54, 0, 0\).* byte 36 of shared memory",
        ),
        (
            sim.UninitializedRead,
            "__shared__ int s[64]; ((char*)s)[4 * t] = t; __syncthreads(); y[t] = s[t];",
            "byte 1 of shared memory",
        ),
        (sim.UninitializedRead, "__shared__ int s; y[t] = atomicAdd(&s, 1);", "updates"),
        (sim.Race, "y[t / 2] = t;", r"thread \(0, 0, 0\).* and thread \(1, 0, 0\).* different values"),
        (sim.Race, "y[t] = y[t + 1] + 1;", "read, with no barrier"),
        (sim.Race, "atomicAdd(x, 1); y[t] = x[0];", "wrote"),
        (sim.Race, "x[t] = t; __syncthreads(); y[t] = __ldg(x + 63 - t);", "read-only cache"),
        (sim.DivergentBarrier, "if (t < 32) __syncthreads(); y[t] = t;", "went around"),
        (
            sim.DivergentBarrier,
            "for (int k = 0; k < 1 + t / 32; ++k) { __syncthreads(); y[t] += k; }",
            "barrier",
        ),
        (
            sim.DivergentBarrier,
            "if (t % 2) { x[t] = 1; __syncthreads(); y[t] = x[t - 1]; } else { __syncthreads(); y[t]++; }",
            "never comes",
        ),
        (
            sim.DivergentBarrier,
            "int v = t; if (t < 16) v = __shfl_xor_sync(~0u, v, 1); y[t] = v;",
            "went around",
        ),
        (sim.DivergentBarrier, 'asm volatile("bar.sync 1, 96;");', "never comes"),
        (sim.IllegalInstruction, "y[t] = __shfl_sync(0xffff, t, 0);", "member mask"),
        (sim.Deadlock, "while (*(volatile int*)x == 0) {}", "spins forever"),
        (sim.Deadlock, "while (atomicCAS(x, 0, 1)) {}", "spins forever"),
        (sim.DeviceAssert, "if (t == 5) __trap();", r"thread \(5, 0, 0\).* trap"),
    ],
)
def test_planted_fault(fault, body, message):
    with pytest.raises(fault, match=message):
        launch(body)


SHARED = "__shared__ int s[64]; s[t] = x[t] + t;"
HAND_OVER = """
    x[i + 1] = i; {0} {1}
    __shared__ bool last;
    if (t == 0) last = atomicAdd(x, 1) == gridDim.x - 1;
    __syncthreads();
    if (last) {{ {2} y[t] = x[1 + t] + x[65 + (t ^ 32)]; }}"""
FENCE, BARRIER = "__threadfence();", "__syncthreads();"

# Name: the kernel with a hole, what repairs it, and the blocks.
RACES = {
    "read after write": (SHARED + "@ y[t] = s[63 - t];", BARRIER, 1),
    "write after read": (
        SHARED + "__syncthreads(); y[t] = s[63 - t]; @ ((volatile int*)s)[t] = 0;",
        BARRIER,
        1,
    ),
    "write after write": (SHARED + "@ s[63 - t] = -1; __syncthreads(); y[t] = s[t];", BARRIER, 1),
    "write after a broadcast": (
        SHARED + "__syncthreads(); y[t] = s[0]; @ if (t == 63) s[0] = 1; __syncthreads(); x[t] = s[t];",
        BARRIER,
        1,
    ),
    "back edge": (
        "__shared__ int s[64]; for (int k = 0; k < 3 + x[0]; ++k) "
        "{ s[t] = k; __syncthreads(); y[t] += s[t ^ 32]; @ }",
        BARRIER,
        1,
    ),
    "mixed widths": (SHARED + "@ y[t] = ((short*)s)[(2 * t + 3) % 128];", BARRIER, 1),
    "inside a warp": (SHARED + "@ y[t] = s[t ^ 1];", "__syncwarp();", 1),
    "volatile inside a warp": (SHARED + "@ y[t] = ((volatile int*)s)[t ^ 1];", "__syncwarp();", 1),
    "a shuffle orders nothing": (
        SHARED + "int u = __shfl_xor_sync(~0u, t, 1); @ y[t] = s[u];",
        "__syncwarp();",
        1,
    ),
    "a warp's barrier for a block": (SHARED + "__syncwarp(); @ y[t] = s[t ^ 32];", BARRIER, 1),
    "global, inside a block": ("x[t] = t; @ y[t] = x[63 - t];", BARRIER, 1),
    "no fence before the ticket": (HAND_OVER.format("@", BARRIER, FENCE), FENCE, 3),
    "no barrier before the ticket": (HAND_OVER.format(FENCE, "@", FENCE), BARRIER, 3),
    "no fence after the ticket": (HAND_OVER.format(FENCE, BARRIER, "@"), FENCE, 3),
    "a block's fence for a grid": (HAND_OVER.format("__threadfence_block(); @", BARRIER, FENCE), FENCE, 3),
    "one thread fences for all": (HAND_OVER.format(BARRIER, "@", FENCE), "if (t == 0) __threadfence();", 3),
    "volatile partial sums": (
        "volatile int* v = x + 1; if (t == 0) "
        "{ v[blockIdx.x] = 5; @ if (atomicAdd(x, 1) == 2) *y = v[0] + v[1]; }",
        FENCE,
        3,
    ),
    "a flag inside a block": (
        "volatile int* flag = x; if (t == 32) { x[1] = 7; @ *flag = 1; }"
        "if (t == 0) { while (!*flag) {} __threadfence_block(); *y = x[1]; }",
        "__threadfence_block();",
        1,
    ),
    "a lock": (
        "if (t == 0) { while (atomicCAS(x, 0, 1)) {} __threadfence(); *y += 1; @ atomicExch(x, 0); }",
        FENCE,
        3,
    ),
}


@pytest.fixture(params=[64, 1 << 15], ids=["block by block", "blocks together"])
def batches(request, monkeypatch):
    monkeypatch.setattr(launcher, "BATCH_THREADS", request.param)


@pytest.mark.parametrize("name", RACES)
def test_race_and_its_repair(name, batches):
    body, repair, grid = RACES[name]
    launch(body.replace("@", repair), grid)
    with pytest.raises(sim.Race):
        launch(body.replace("@", 'asm volatile("" ::: "memory");'), grid)


@pytest.mark.parametrize(
    "body",
    [
        "x[i] = i; __syncthreads(); y[i] = x[(i + 64) % 128];",
        "y[i] = x[(i + 64) % 128]; __syncthreads(); x[i] = i;",
        "y[t] = i;",
        "y[i] = x[0]; __syncthreads(); if (i == 127) x[0] = 1;",
        "if (i == 0) x[0] = 0; __syncthreads(); atomicAdd(x, 1);",
    ],
)
def test_race_between_blocks(body, batches):
    with pytest.raises(sim.Race, match=r"(?s)block \((0, 0, 0\).*block \(1|1, 0, 0\).*block \(0)"):
        launch(body, grid=2)


@pytest.mark.parametrize(
    ("body", "first"),
    [
        ("y[i] = 2 * y[i] + 1;", 1),
        ("y[0] = 7;", 7),
        ("atomicAdd(y, 1);", 128),
        ("((char*)y)[i] = 1;", 0x01010101),
        ("__shared__ int s; s = 3 + x[0]; __syncthreads(); y[i] = s;", 3),
        (
            "__shared__ int s[64]; if (t % 2) { s[t] = 4; __syncwarp(); x[i] = s[t - 1]; }"
            "else { s[t] = x[i]; __syncwarp(); y[i] = s[t + 1]; }",
            4,
        ),
        ("int v = t + 5; if (t % 32 < 16) v = __shfl_xor_sync(0xffff, v, 1); y[i] = v;", 6),
    ],
)
def test_no_false_alarm(body, first, batches):
    assert launch(body, grid=2)[0] == first


def test_a_block_can_wait_for_a_later_one_in_its_batch():
    body = """
    if (i == 64) { x[1] = 9; __threadfence(); atomicExch(x, 1); }
    if (i == 0) { while (*(volatile int*)x == 0) {} __threadfence(); *y = x[1]; }"""
    assert launch(body, grid=2)[0] == 9


def test_a_shuffle_from_a_missing_thread_gives_poison():
    out = torch.empty(24)
    run("float* out", "out[t] = __shfl_down_sync(~0u, 1.0f, 16);", 1, 24, [out])
    assert out.isnan().tolist() == [8 <= t < 16 for t in range(24)]


def test_step_limit():
    with pytest.raises(sim.StepLimit, match="after 500 steps"):
        launch("for (unsigned k = 1; k != x[0]; k += 2) y[t] += k;", max_steps=500)


def test_a_failed_assertion_carries_its_text():
    with pytest.raises(sim.DeviceAssert, match=r"thread \(40, 0, 0\)") as caught:
        launch('assert(t < 40 && "index out of range"); y[t] = t;')
    assert "index out of range" in caught.value.assertion


def test_a_race_names_both_threads_and_quotes_both_lines():
    body = "__shared__ int s[64];\ns[t] = x[t];\ny[t] = peek(s, t ^ 33);"
    with pytest.raises(sim.Race) as caught:
        launch(body, prelude="__device__ int peek(int* p, int k) { return p[k]; }")
    for expected in (
        "thread (0, 0, 0) of block (0, 0, 0) reads byte 132 of shared memory",
        "thread (33, 0, 0) of block (0, 0, 0) wrote",
        "kernel.cu line 1: __device__ int peek",
        "kernel.cu line 6: y[t] = peek(s, t ^ 33);",
        "kernel.cu line 5: s[t] = x[t];",
    ):
        assert expected in str(caught.value)


def test_unwritten_scratch(batches):
    scratch, out = torch.zeros(128), torch.zeros(128)
    body = "if (i != skip) scratch[i] = i; __syncthreads(); out[i] = scratch[i ^ 1];"
    run("float* scratch, float* out, int skip", body, 2, 64, [scratch, out, -1], unwritten=[scratch])
    with pytest.raises(sim.UninitializedRead, match="byte 280 of argument 0"):
        run("float* scratch, float* out, int skip", body, 2, 64, [scratch, out, 70], unwritten=[scratch])


def test_the_gaps_of_an_unwritten_view_keep_their_values():
    whole, out = torch.ones(8, 8), torch.zeros(8)
    body = "out[t] = whole[8 * t + column];"
    run("float* whole, float* out, int column", body, 1, 8, [whole, out, 5], unwritten=[whole[:, 2:5]])
    assert out.tolist() == [1] * 8
    assert whole.isnan().tolist() == [[2 <= column < 5 for column in range(8)]] * 8
    with pytest.raises(sim.UninitializedRead):
        run("float* whole, float* out, int column", body, 1, 8, [whole, out, 4], unwritten=[whole[:, 2:5]])


def test_a_view_limits_what_is_legal_and_has_its_real_alignment():
    whole = torch.zeros(64)
    with pytest.raises(sim.OutOfBounds):
        run("float* x", "x[t] = 1;", 1, 32, [whole[4:35]])
    with pytest.raises(sim.Misaligned):
        run("float4* x", "x[t] = {1, 2, 3, 4};", 1, 4, [whole[1:]])
    assert not whole.any()
