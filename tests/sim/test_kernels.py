"""Ordinary CUDA kernels give the right answers, with no false alarm."""

import pytest
import torch

from fuser.sim import launcher

from .nvrtc import run


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_vector_loads_with_a_ragged_tail():
    x, out = torch.randn(1000, 4), torch.empty(1000, 4)
    body = "if (i < n) { float4 v = x[i]; out[i] = {v.w * s, v.z * s, v.y * s, v.x * s}; }"
    run("const float4* __restrict__ x, float4* out, int n, float s", body, 8, 128, [x, out, 1000, 2.0])
    assert torch.equal(out, 2 * x.flip(1))


@pytest.mark.parametrize("threads", [32, 96, 1024])
def test_softmax_by_shuffles_and_shared_memory(threads):
    prelude = """
    template <class Op> __device__ float reduce(float v, float neutral, Op op) {
        __shared__ float partial[32];
        for (int d = 16; d; d /= 2) v = op(v, __shfl_xor_sync(~0u, v, d));
        __syncthreads();
        if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = v;
        __syncthreads();
        v = threadIdx.x % 32 < blockDim.x / 32 ? partial[threadIdx.x % 32] : neutral;
        for (int d = 16; d; d /= 2) v = op(v, __shfl_down_sync(~0u, v, d));
        return __shfl_sync(~0u, v, 0);
    }"""
    body = """
    x += blockIdx.x * n;
    float top = -1e30f, sum = 0;
    for (int j = t; j < n; j += blockDim.x) top = fmaxf(top, x[j]);
    top = reduce(top, -1e30f, [](float a, float b) { return fmaxf(a, b); });
    for (int j = t; j < n; j += blockDim.x) sum += expf(x[j] - top);
    sum = reduce(sum, 0, [](float a, float b) { return a + b; });
    for (int j = t; j < n; j += blockDim.x) x[j] = expf(x[j] - top) / sum;"""
    x = torch.randn(5, 769)
    expected = x.softmax(1)
    counters = run("float* x, int n", body, 5, threads, [x, 769], prelude=prelude)
    torch.testing.assert_close(x, expected)
    assert counters.barriers == 5 * 4


def test_divergent_loops_switches_and_calls():
    prelude = """
    __constant__ int primes[4] = {2, 3, 5, 7};
    __device__ short squares[4] = {0, -1, -4, -9};
    struct Pair { int steps; long long peak; };
    __device__ __noinline__ Pair collatz(long long n) {
        Pair p = {0, n};
        for (; n != 1; ++p.steps) p.peak = max(p.peak, n = n % 2 ? 3 * n + 1 : n / 2);
        return p;
    }"""
    body = """
    Pair p = collatz(i + 1);
    switch (i % 6) {
        case 0: out[i] = p.steps; break;
        case 1: out[i] = p.peak; break;
        case 2: out[i] = primes[p.steps % 4]; break;
        case 3: out[i] = squares[p.steps % 4]; break;
        case 4: out[i] = collatz(p.peak).steps; break;
        default: return;
    }"""

    def collatz(n):
        path = [n]
        while path[-1] != 1:
            path.append(3 * path[-1] + 1 if path[-1] % 2 else path[-1] // 2)
        return len(path) - 1, max(path)

    def expected(i):
        steps, peak = collatz(i + 1)
        return [steps, peak, [2, 3, 5, 7][steps % 4], -((steps % 4) ** 2), collatz(peak)[0], 0][i % 6]

    out = torch.zeros(150, dtype=torch.int64)
    run("long long* out", body, 3, 50, [out], prelude=prelude)
    assert out.tolist() == [expected(i) for i in range(150)]


def test_generic_pointers_reach_every_space():
    prelude = "__device__ __noinline__ void bump(int* p, int by) { *p += by; }"
    body = """
    __shared__ int on_chip[64];
    int own[3] = {100, 100, 100};
    on_chip[t] = 200;
    bump(t % 3 == 0 ? &own[t % 2] : t % 3 == 1 ? &on_chip[t] : &x[i], i);
    out[i] = own[t % 2] + on_chip[t] + x[i];"""
    x, out = torch.full((128,), 400, dtype=torch.int32), torch.empty(128, dtype=torch.int32)
    counters = run("int* x, int* out", body, 2, 64, [x, out], prelude=prelude)
    assert torch.equal(out, 700 + torch.arange(128, dtype=torch.int32))
    assert counters.local_bytes > 0


def test_atomics_from_many_threads():
    keys, weights = torch.randint(7, (3000,), dtype=torch.int32), torch.rand(3000)
    totals, tickets, ints = (
        torch.zeros(7),
        torch.empty(3000, dtype=torch.int32),
        torch.zeros(3, dtype=torch.int32),
    )
    body = """
    atomicAdd(&totals[keys[i]], weights[i]);
    tickets[i] = atomicAdd(&ints[0], 1);
    atomicMax(&ints[1], i);
    if (t < 3) for (int old = 0, seen; (seen = atomicCAS(&ints[2], old, old + 2)) != old;) old = seen;"""
    parameters = "int* keys, float* weights, float* totals, int* tickets, int* ints"
    run(parameters, body, 12, 250, [keys, weights, totals, tickets, ints])
    torch.testing.assert_close(totals, torch.zeros(7).index_add(0, keys, weights))
    assert sorted(tickets.tolist()) == list(range(3000))
    assert ints.tolist() == [3000, 2999, 72]


def test_votes_and_barrier_reductions():
    body = """
    int* o = out + 8 * t;
    o[0] = __ballot_sync(~0u, t % 8 == 1);
    o[1] = __any_sync(~0u, t == 35) + 2 * __all_sync(~0u, t < 40);
    o[2] = __reduce_add_sync(t % 32 < 16 ? 0xffff : 0xffff0000, t);
    o[3] = __match_any_sync(~0u, t / 4 % 2);
    o[4] = __syncthreads_count(t % 3 == 0);
    o[5] = __syncthreads_or(t == 63) + 2 * __syncthreads_and(t < 63);
    o[6] = __shfl_up_sync(~0u, t, 3, 8);
    o[7] = t % 32 < 3 ? __activemask() : 0;"""
    out = torch.empty(64, 8, dtype=torch.int32)
    run("int* out", body, 1, 64, [out])
    for t, row in enumerate((out.long() % 2**32).tolist()):
        half = sum(range(t - t % 16, t - t % 16 + 16))
        peers = 0xF0F0F0F0 if t // 4 % 2 else 0x0F0F0F0F
        assert row == [
            0x02020202,
            1 if t >= 32 else 2,
            half,
            peers,
            22,
            1,
            t - 3 * (t % 8 >= 3),
            7 * (t % 32 < 3),
        ]


def test_named_barriers_between_a_producer_and_a_consumer():
    body = """
    __shared__ int slot[32];
    for (int round = 0; round < 4; ++round) {
        if (t >= 32) {
            if (round) asm volatile("bar.sync 2, 64;" ::: "memory");
            slot[t - 32] = 100 * round + t;
            asm volatile("bar.arrive 1, 64;" ::: "memory");
        } else {
            asm volatile("bar.sync 1, 64;" ::: "memory");
            out[blockIdx.x * 32 + t] += slot[31 - t];
            if (round < 3) asm volatile("bar.arrive 2, 64;" ::: "memory");
        }
    }"""
    out = torch.zeros(2, 32, dtype=torch.int32)
    run("int* out", body, 2, 64, [out])
    assert out.tolist() == [[600 + 4 * (63 - t) for t in range(32)]] * 2


def test_threads_that_returned_do_not_hold_up_a_barrier():
    body = "__shared__ int s[64]; if (t >= n) return; s[t] = t; __syncthreads(); out[t] = s[n - 1 - t];"
    out = torch.empty(40, dtype=torch.int32)
    run("int* out, int n", body, 1, 64, [out, 40])
    assert out.tolist() == list(range(39, -1, -1))


@pytest.mark.parametrize("batch_threads", [128, 1 << 15])
@pytest.mark.parametrize(
    "elect",
    [
        "__shared__ bool last; if (t == 0) last = atomicAdd(count, 1) == gridDim.x - 1; __syncthreads();",
        "bool last = __syncthreads_or(t == 0 && atomicAdd(count, 1) == gridDim.x - 1);",
    ],
)
def test_the_last_block_finishes_a_sum(elect, batch_threads, monkeypatch):
    monkeypatch.setattr(launcher, "BATCH_THREADS", batch_threads)
    body = f"""
    partial[i] = 2 * x[i];
    __threadfence();
    __syncthreads();
    {elect}
    if (last) {{
        __threadfence();
        float sum = 0;
        for (int b = 0; b < gridDim.x; ++b) sum += partial[b * 64 + 63 - t];
        out[63 - t] = sum;
        if (t == 0) *count = 0;
    }}"""
    x, partial, out = torch.randn(7, 64), torch.empty(7, 64), torch.empty(64)
    args = [x, partial, torch.zeros(1, dtype=torch.int32), out]
    run("float* x, float* partial, int* count, float* out", body, 7, 64, args, unwritten=[partial, out])
    torch.testing.assert_close(out, 2 * x.sum(0))
