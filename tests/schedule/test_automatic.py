"""Every path of every automatic scheduler, reached with small tensors on small described GPUs."""

import pytest
import torch
import torch.nn.functional as F

import fuser
from fuser import Gpu, sim
from fuser.gpu import KIB
from fuser.schedule import placement
from fuser.schedule.schedule import Schedule
from tests.support import FLOATS, check, count_barriers, edited_kernels, without_barrier

# A block of these takes at most 64 threads, which hold 2,048 elements of a row in registers.
SMALL = Gpu(80, 2, 20 * KIB, threads_per_sm=128)
MORE_SHARED = Gpu(80, 2, 32 * KIB, threads_per_sm=128)
CRAMPED = Gpu(80, 2, 2 * KIB, threads_per_sm=128)
WITH_CLUSTERS = Gpu(90, 8, 16 * KIB, threads_per_sm=128)
ROOMY = Gpu(80, 16, 64 * KIB)


def softmax(x):
    return x.softmax(-1)


def layer_norm(x):
    return F.layer_norm(x, x.shape[-1:])


def both_ways(x):
    return x - x.mean(1, True), (x * x).sum(0)


def statistics(dim):
    return lambda x: (x.sum(dim), x.amax(dim), x.argmin(dim), *torch.var_mean(x, dim), (x > 3).any(dim))


PATHS = {
    "pointwise with several loads in flight": (torch.sin, (5003,), SMALL, "pointwise"),
    "pointwise over ragged rows": (lambda x: x * x[:, :1].cos(), (3, 2051), SMALL, "pointwise rows"),
    "transposed load": (lambda x: x.t().contiguous(), (72, 136), SMALL, "transpose"),
    "transposed store": (lambda x: (x + 1, x.t().contiguous()), (67, 131), SMALL, "transpose"),
    "no room for a tile": (lambda x: x.t().contiguous(), (72, 136), CRAMPED, "transpose"),
    "short rows share a block": (statistics(1), (70, 12), SMALL, "inner reduction"),
    "a block for each row": (statistics(1), (5, 1500), SMALL, "inner reduction"),
    "peeled rows": (statistics(1), (5, 2051), SMALL, "inner reduction"),
    "few long rows": (statistics(1), (2, 9000), ROOMY, "inner reduction"),
    "few longer rows": (statistics(1), (2, 30001), ROOMY, "grid reduction"),
    "only the statistics of a softmax": (
        lambda x: x.log_softmax(1).gather(1, x[:, :1].long() * 0),
        (3, 9001),
        SMALL,
        "grid reduction",
    ),
    "many columns": (statistics(0), (20, 600), SMALL, "outer reduction"),
    "few columns": (statistics(0), (3001, 8), ROOMY, "outer reduction"),
    "columns with little shared memory": (statistics(0), (300, 64), CRAMPED, "outer reduction"),
    "rows in a warp's registers": (softmax, (9, 100), SMALL, "persistent rows"),
    "rows in a block's registers": (layer_norm, (3, 2000), SMALL, "persistent rows"),
    "rows in a cluster's registers": (layer_norm, (3, 7001), WITH_CLUSTERS, "persistent rows"),
    "softmax in shared memory": (softmax, (3, 3000), MORE_SHARED, "shared rows"),
    "norm in shared memory": (layer_norm, (3, 2501), MORE_SHARED, "shared rows"),
    "online softmax": (softmax, (3, 3001), CRAMPED, "multi-pass rows"),
    "norm in two passes": (layer_norm, (3, 9000), SMALL, "multi-pass rows"),
    "norm in place": (lambda x: x.copy_(layer_norm(x)).sum(1), (3, 9000), SMALL, "multi-pass rows"),
    "columns in registers": (lambda x: x.softmax(0), (13, 40), SMALL, "persistent columns"),
    "columns in two passes": (lambda x: x.softmax(0), (900, 40), SMALL, "outer reduction"),
    "both ways in one block": (both_ways, (7, 100), SMALL, "inner and outer reduction"),
    "both ways in two launches": (both_ways, (301, 520), SMALL, "inner and outer reduction"),
    "scan along rows": (lambda x: x.cumsum(1) / 64, (3, 2500), ROOMY, "scan"),
    "scan down columns": (lambda x: x.cumsum(0), (21, 150), SMALL, "scan"),
}


@pytest.mark.parametrize("path", PATHS)
def test_path(path):
    fn, shape, gpu, scheduler = PATHS[path]
    profile = check(fn, torch.randn(shape), arch=gpu, launches=2 if "two launches" in path else 1)
    assert profile.launches[0].name.startswith(scheduler.replace(" ", "_").replace("-", "_"))


@pytest.mark.parametrize("path", [path for path in PATHS if "room" not in path and "in place" not in path])
def test_every_barrier_is_needed_and_static_memory_takes_no_other(path):
    fn, shape, gpu, _ = PATHS[path]
    x = torch.randn(shape)
    dynamic, static = (fuser.explain(fn, x, arch=gpu, static_shared=on).kernels for on in (False, True))
    counts = [count_barriers(kernel.source) for kernel in dynamic]
    assert counts == [count_barriers(kernel.source) for kernel in static]
    assert all(kernel.shared_bytes == 0 for kernel in static)
    for number in range(max(counts)):
        with edited_kernels(without_barrier(number)), pytest.raises((sim.Race, sim.UninitializedRead)):
            check(fn, x, arch=gpu)


@pytest.mark.parametrize("owner", [Schedule, placement])
@pytest.mark.parametrize("target", ["sim", "auto"])
def test_the_schedulers_place_their_stages_by_compute_at(target, owner, monkeypatch):
    """Without it each stage is computed whole, and a row of any length fits no thread."""
    x, options = torch.randn(3, 3001), {"target": target, "arch": CRAMPED}
    check(softmax, x, dynamic=True, **options)
    monkeypatch.setattr(owner, "compute_at", lambda *args, **kwargs: None)
    with pytest.raises(fuser.FuserError, match="elements in each thread"):
        check(softmax, x, dynamic=True, **options)


def test_static_shared_memory_gives_the_same_results():
    check(both_ways, torch.randn(301, 520), arch=ROOMY, static_shared=True)


@pytest.mark.parametrize("gpu", [SMALL, CRAMPED, WITH_CLUSTERS])
def test_long_softmax_keeps_eagers_special_values(gpu):
    x = torch.randn(5, 3000) * 30
    x[0, :2900], x[1], x[2, 7], x[3, 2999] = -torch.inf, -torch.inf, torch.inf, torch.nan
    check(lambda x: (x.softmax(1), x.log_softmax(1)), x, arch=gpu, launches=1)


def test_grid_reductions_give_the_same_bits_at_every_run():
    x = torch.randn(200_003)
    total = torch.compile(torch.sum, backend="fuser", options={"target": "sim"})
    with fuser.profile() as profile:
        assert torch.equal(total(x), total(x))
    assert [launch.name[:4] for launch in profile.launches] == ["grid", "grid"]


@pytest.mark.parametrize("dtype", [torch.float64, torch.int8, torch.int64, torch.bool])
def test_other_dtypes_cross_warps_and_blocks(dtype):
    x = (torch.randn(3, 40_000) * 20).to(dtype)
    check(lambda x: (x.sum(1), x.amax(1), x.amin(1), x.all(1)), x, arch=ROOMY, launches=1)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_loop_as_long_as_the_vector_doesnt_narrow_it(dtype):
    width = 16 // dtype.itemsize
    (kernel,) = fuser.explain(softmax, torch.empty(64, 8 * width * width, dtype=dtype)).kernels
    assert f"copy_vector<{width}>" in kernel.source


def test_16_bit_results_round_after_each_op_as_in_eager():
    x, y = torch.randn(2, 4000).bfloat16()
    check(lambda x, y: (x * y + x) * y - x.abs().neg(), x, y, tolerance=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_approximations_stay_within_one_rounding(dtype):
    x = torch.linspace(-12, 12, 20_001).to(dtype)
    for fn in (F.gelu, F.silu, torch.sigmoid, torch.exp):
        got = torch.compile(fn, backend="fuser", options={"target": "sim"})(x)
        limits = {"rtol": torch.finfo(dtype).eps, "atol": 1e-6}
        torch.testing.assert_close(got, fn(x.double()).to(dtype), **limits)


def test_a_long_chain_of_arithmetic_is_not_unrolled():
    def chain(x):
        for k in range(200):
            x = (x + k / 200).tanh()
        return x

    [kernel] = fuser.explain(chain, torch.empty(4096, 4096, device="meta")).kernels
    assert kernel.ptx.count("ex2.approx") <= 2 * 200
    check(chain, torch.randn(1000))


@pytest.mark.parametrize("dim", [0, 1])
def test_a_scan_of_symbolic_length_takes_broadcast_operands(dim):
    x, w, v = torch.randn(24, 40), torch.randn(24, 1), torch.randn(40)
    check(lambda x, w, v: (x * w + v).cumsum(dim) * w, x, w, v, dynamic=True, launches=1)


@pytest.mark.parametrize("reduce", [torch.mean, torch.var, torch.logsumexp])
def test_odd_rows_beside_a_reduction_that_is_the_same_for_all(reduce):
    def fn(expanded, x):
        return reduce(expanded, 1), torch.maximum(x, expanded)

    check(fn, torch.randn(2051).expand(3, -1), torch.randn(3, 2051), launches=1, arch="sm_75")
