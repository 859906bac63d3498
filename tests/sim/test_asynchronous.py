"""Asynchronous copies, mbarriers and clusters, in forms that Triton doesn't emit."""

import pytest
import torch

from fuser import sim

from .nvrtc import compile_ptx, run

PRELUDE = r"""
#define ASM(text, ...) asm volatile(text :: __VA_ARGS__ : "memory")
struct alignas(64) Map { char bytes[128]; };
__device__ unsigned near(const void* p) { return __cvta_generic_to_shared(p); }
__device__ unsigned in_block(const void* p, int rank) {
    unsigned a; asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(a) : "r"(near(p)), "r"(rank)); return a;
}
__device__ void cluster_sync() { ASM("barrier.cluster.arrive; barrier.cluster.wait;"); }
__device__ void relaxed_sync() { ASM("barrier.cluster.arrive.relaxed; barrier.cluster.wait;"); }
__device__ void init(long long* b, int n) { ASM("mbarrier.init.shared.b64 [%0], %1;", "r"(near(b)), "r"(n)); }
__device__ void arrive(unsigned b) { ASM("mbarrier.arrive.shared::cluster.b64 _, [%0];", "r"(b)); }
__device__ void expect(long long* b, int bytes) {
    ASM("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;", "r"(near(b)), "r"(bytes));
}
__device__ void wait(long long* b, int parity) {
    ASM("{ .reg .pred p; L: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra L; }",
        "r"(near(b)), "r"(parity));
}
"""


def launch(parameters, body, grid, block, args, **keywords):
    return run(parameters, body, grid, block, args, prelude=PRELUDE, arch="90a", **keywords)


def test_cp_async_reads_only_its_source_size():
    body = """
    __shared__ int4 s[4];
    int size = max(0, min(16, n - 16 * t));
    ASM("cp.async.cg.shared.global [%0], [%1], 16, %2;", "r"(near(s + t)), "l"(x + 4 * t), "r"(size));
    ASM("cp.async.wait_all;");
    out[t] = s[t];"""
    x, out = torch.arange(1, 8, dtype=torch.int32), torch.empty(16, dtype=torch.int32)
    counters = launch("int* x, int4* out, int n", body, 1, 4, [x, out, 28])
    assert out.tolist() == [1, 2, 3, 4, 5, 6, 7] + [0] * 9
    assert counters.requested_bytes == 28 + 64
    with pytest.raises(sim.OutOfBounds):
        launch("int* x, int4* out, int n", body, 1, 4, [x, out, 32])


STAGED = """
__shared__ int s[64]; __shared__ long long full;
if (t == 0) init(&full, 64);
__syncthreads();
ASM("cp.async.ca.shared.global [%0], [%1], 4;", "r"(near(s + t)), "l"(x + t));
@
out[t] = s[63 - t];"""
REPORT = 'ASM("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];", "r"(near(&full))); wait(&full, 0);'


@pytest.mark.parametrize(
    ("synchronization", "message"),
    [
        ('ASM("cp.async.commit_group; cp.async.wait_group 0;"); __syncthreads();', None),
        (
            'ASM("cp.async.commit_group; cp.async.commit_group; cp.async.wait_group 1;"); __syncthreads();',
            None,
        ),
        (REPORT, None),
        ('ASM("cp.async.commit_group; cp.async.wait_group 1;"); __syncthreads();', "still writing"),
        ('ASM("cp.async.commit_group; cp.async.wait_group 0;");', "no barrier"),
        ('__syncthreads(); ASM("cp.async.wait_all;");', "no barrier"),
    ],
)
def test_waiting_for_cp_async(synchronization, message):
    x, out = torch.arange(64, dtype=torch.int32), torch.empty(64, dtype=torch.int32)
    if message:
        with pytest.raises(sim.Race, match=message):
            launch("int* x, int* out", STAGED.replace("@", synchronization), 1, 64, [x, out])
    else:
        launch("int* x, int* out", STAGED.replace("@", synchronization), 1, 64, [x, out])
        assert torch.equal(out, x.flip(0))


# A producer warp in each of two blocks loads half of every tile for both; two consumer warps sum the tiles.
PIPELINE = """
__shared__ alignas(128) int tile[2][64]; __shared__ long long full[2], empty[2];
int rank = blockIdx.x % 2;
if (t < 2) init(full + t, 1), init(empty + t, 4);
/* published */ ASM("fence.mbarrier_init.release.cluster;");
/* started */ relaxed_sync();
if (t == 64) for (int k = 0; k < 7; ++k) {
    /* drained */ wait(empty + k % 2, k / 2 % 2 ^ 1);
    expect(full + k % 2, 256);
    ASM("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1, {%2, %3}], [%4], %5;",
        "r"(near(tile[k % 2] + 32 * rank)), "l"(&map), "r"(32 * rank), "r"(k),
        "r"(near(full + k % 2)), "h"((short)3));
}
if (t < 64) {
    int sum = 0;
    for (int k = 0; k < 7; ++k) {
        /* filled */ wait(full + k % 2, k / 2 % 2);
        sum += tile[k % 2][63 - t];
        __syncwarp();
        if (t % 32 < 2) arrive(in_block(empty + k % 2, t % 32));
    }
    out[blockIdx.x * 64 + 63 - t] = sum;
}
/* finished */ relaxed_sync();"""


def pipeline(without=None):
    x, out = torch.randint(100, (6, 60), dtype=torch.int32), torch.empty(4, 64, dtype=torch.int32)
    body = PIPELINE.replace(f"/* {without} */", "//")
    args = [sim.tensor_map(x, (1, 32)), out]
    counters = launch(
        "const __grid_constant__ Map map, int* out", body, 4, 96, args, cluster=(2,), buffers=[x]
    )
    assert out.tolist() == [x.sum(0).tolist() + [0] * 4] * 4
    return counters.requested_bytes - out.nbytes, x.nbytes


def test_a_specialized_pipeline_with_multicast():
    read, size = pipeline()
    assert read == 2 * size


@pytest.mark.parametrize(
    ("without", "fault", "message"),
    [
        ("published", sim.Race, "no barrier or fence"),
        ("started", sim.Race, "no barrier or fence"),
        ("drained", sim.Race, "still writing|no barrier"),
        ("filled", sim.Race, "still writing"),
        ("finished", sim.Race, "may have exited"),
    ],
)
def test_the_pipeline_needs_every_synchronization(without, fault, message):
    with pytest.raises(fault, match=message):
        pipeline(without)


EXCHANGE = """
__shared__ int s[32];
s[t] = i;
/* written */ cluster_sync();
int v;
unsigned there = in_block(s + t, (blockIdx.x + step) % ranks);
asm volatile("ld.shared::cluster.u32 %0, [%1];" : "=r"(v) : "r"(there));
out[i] = v;
/* read */ cluster_sync();"""


def exchange(body=EXCHANGE, ranks=4):
    out = torch.empty(2, 4, 32, dtype=torch.int32)
    launch("int* out, int step, int ranks", body, 8, 32, [out, 1, ranks], cluster=(4,))
    return out


def test_distributed_shared_memory():
    assert torch.equal(exchange(), torch.arange(256).view(2, 4, 32).roll(-1, 1).int())
    with pytest.raises(sim.OutOfBounds):
        exchange(ranks=5)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("/* written */", "__syncthreads(); //", "may not have started"),
        ("/* written */", "relaxed_sync(); //", "no barrier or fence"),
        ("/* read */", "//", "may have exited"),
        ("/* read */", "__syncthreads(); ((volatile int*)s)[t] = 0;", "read, with no barrier"),
    ],
)
def test_races_in_a_cluster(old, new, message):
    with pytest.raises(sim.Race, match=message):
        exchange(EXCHANGE.replace(old, new))


def test_a_cluster_reduction_by_st_async():
    body = """
    __shared__ int part[4]; __shared__ long long full;
    if (t == 0) init(&full, 1), expect(&full, 16);
    cluster_sync();
    if (t < 4) ASM("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];",
                   "r"(in_block(part + blockIdx.x % 4, t)), "r"(blockIdx.x), "r"(in_block(&full, t)));
    wait(&full, 0);
    if (t == 0) out[blockIdx.x] = part[0] + part[1] + part[2] + part[3];"""
    out = torch.empty(8, dtype=torch.int32)
    launch("int* out", body, 8, 32, [out], cluster=(4,))
    assert out.tolist() == [6] * 4 + [22] * 4


def test_declared_clusters_in_two_dimensions():
    source = """extern "C" __global__ void __cluster_dims__(2, 2, 1) k(int* out) {
        int rank, id;
        asm("mov.u32 %0, %%cluster_ctarank; mov.u32 %1, %%clusterid.x;" : "=r"(rank), "=r"(id));
        out[blockIdx.y * gridDim.x + blockIdx.x] = 10 * id + rank;
    }"""
    out = torch.full((2, 4), -1, dtype=torch.int32)
    sim.launch(compile_ptx(source), "k", (4, 2), (1,), [out], blocks=[7])
    assert out.tolist() == [[-1, -1, 10, 11], [-1, -1, 12, 13]]


BULK = """
__shared__ alignas(16) int s[32]; __shared__ long long full;
if (t == 0) init(&full, 1);
__syncwarp();
if (t == 0) {
    expect(&full, 128);
    ASM("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 128, [%2];",
        "r"(near(s)), "l"(x + 32 * blockIdx.x), "r"(near(&full)));
}
wait(&full, 0);
s[t] *= 2;
ASM("fence.proxy.async;");
__syncwarp();
if (t == 0) {
    ASM("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 128;",
        "l"(out + 32 * blockIdx.x), "r"(near(s)));
    ASM("cp.async.bulk.commit_group;");
    /* early */
    ASM("cp.async.bulk.wait_group.read 0;");
    /* late */
}"""


def test_bulk_copies():
    x, out = torch.arange(96, dtype=torch.int32), torch.empty(96, dtype=torch.int32)
    overwrite = "((volatile int*)s)[5] = 0;"
    launch("int* x, int* out", BULK.replace("/* late */", overwrite), 3, 32, [x, out], unwritten=[out])
    assert torch.equal(out, 2 * x)
    with pytest.raises(sim.Race, match="was reading it"):
        launch("int* x, int* out", BULK.replace("/* early */", overwrite), 3, 32, [x, out])
    with pytest.raises(sim.Race, match="still writing"):
        launch("int* x, int* out", BULK.replace("/* late */", "x[i] = out[i];"), 3, 32, [x, out])
    with pytest.raises(sim.Misaligned):
        launch("int* x, int* out", BULK, 2, 32, [x[1:], out])


@pytest.mark.parametrize(
    ("tensor", "box", "swizzle", "message"),
    [
        (torch.empty(8, 30), (8, 8), 0, "strides"),
        (torch.empty(8, 32)[:, 1:], (8, 8), 0, "address"),
        (torch.empty(8, 32), (8, 2), 0, "box rows"),
        (torch.empty(8, 32), (257, 8), 0, "box sizes"),
        (torch.empty(8, 32), (8, 32), 64, "swizzle"),
        (torch.empty(8, 32).T, (8, 8), 0, "contiguous"),
    ],
)
def test_an_invalid_tensor_map(tensor, box, swizzle, message):
    with pytest.raises(ValueError, match=message):
        sim.tensor_map(tensor, box, swizzle)


@pytest.mark.parametrize("transposed", [0, 1])
def test_wgmma_without_a_swizzle(transposed):
    """Operands are 8 × 8 core matrices of 128 bytes: 2 along the depth, then the others along the rows."""
    body = f"""
    __shared__ alignas(128) int4 s[128 + 32];
    s[t] = a[t];
    if (t < 32) s[128 + t] = b[t];
    ASM("fence.proxy.async;");
    __syncthreads();
    auto describe = [](int4* p) {{ return near(p) >> 4 | 128 >> 4 << 16 | 256ull >> 4 << 32; }};
    float d[8];
    asm volatile("wgmma.fence.sync.aligned; wgmma.mma_async.sync.aligned.m64n16k16.f32.f16.f16"
        " {{%0, %1, %2, %3, %4, %5, %6, %7}}, %8, %9, 0, 1, -1, {transposed}, {transposed};"
        "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
        : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3]), "=f"(d[4]), "=f"(d[5]), "=f"(d[6]), "=f"(d[7])
        : "l"(describe(s)), "l"(describe(s + 128)) : "memory");
    int row = t / 32 * 16 + t % 32 / 4, column = t % 4 * 2;
    for (int r = 0; r < 8; ++r) out[(row + r / 2 % 2 * 8) * 16 + column + r / 4 * 8 + r % 2] = d[r];"""
    a, b, out = torch.randint(9, (64, 16)).half(), torch.randint(9, (16, 16)).half(), torch.empty(64, 16)
    order = (0, 2, 3, 1) if transposed else (0, 2, 1, 3)
    tiled = [x.view(-1, 8, 2, 8).permute(order).contiguous() for x in (a, b)]
    launch("int4* a, int4* b, float* out", body, 1, 128, [*tiled, out])
    assert torch.equal(out, -a.float() @ b.float().T)
