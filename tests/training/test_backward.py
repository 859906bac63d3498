"""Backward passes: their launches, their accuracy, and what is kept for them."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fuser
from fuser.capture.rehearsal import graphs_of
from tests.support import DEVICE, assert_matches
from tests.training.compare import check_gradients, gradients, saved_bytes, trainable
from tools.workloads import WORKLOADS

TRAINED = [name for name, workload in WORKLOADS.items() if workload.backward]


@pytest.mark.parametrize("name", TRAINED)
def test_workload_gradients_in_float32(name):
    workload = WORKLOADS[name]
    seen = check_gradients(workload.fn, *workload.inputs("check", torch.float32), tolerance=2e-4)
    assert len(seen.launches) <= workload.backward


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", TRAINED)
def test_workload_gradients_in_16_bits_are_as_accurate_as_eagers(name, dtype):
    workload = WORKLOADS[name]

    def run(fn, dtype_used):
        args = trainable(workload.inputs("check", dtype), dtype_used)
        results = fn(*args)
        with fuser.profile() as seen:
            return gradients(results, args), len(seen.launches)

    ours, launches = run(torch.compile(workload.fn, backend="fuser"), dtype)
    assert 1 <= launches <= workload.backward
    for got, eager, exact in zip(ours, run(workload.fn, dtype)[0], run(workload.fn, torch.float64)[0]):
        assert (got - exact).norm() <= 2 * (eager - exact).norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cross_entropy_keeps_only_row_statistics(dtype):
    logits, target = torch.randn(24, 500, dtype=dtype), torch.randint(500, (24,))
    assert saved_bytes(F.cross_entropy, logits, target) <= 24 * 8 + 4
    assert saved_bytes(lambda x, t: F.cross_entropy(x.float(), t, label_smoothing=0.1), logits, target) < 500
    report = fuser.explain(F.cross_entropy, logits, target, backward=True)
    assert [kernel.phase for kernel in report.kernels] == ["forward", "forward", "backward"]
    assert report.kernels[-1].scheduler == "pointwise"


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, y: (x - y).square().mean(),
        lambda x, y: (x + y).relu(),
        lambda x, y: F.gelu(x + y) * F.silu(x),
        lambda x, y: F.dropout(x * y, 0.3) + y,
    ],
)
def test_cheap_work_is_done_again_not_saved(fn):
    assert saved_bytes(fn, torch.randn(64, 64), torch.randn(64, 64)) <= 8  # a seed


def test_a_residual_stream_is_not_summed_again_from_its_start():
    def fn(x, weights):
        for weight in weights:
            x = x + F.layer_norm(x, [16]).bfloat16() @ weight.bfloat16()
        return x

    args = torch.randn(8, 16), [torch.randn(16, 16) for _ in range(8)]
    graphs = dict(graphs_of(fn, args, backward=True, dynamic=False))
    norms = [node for node in graphs["backward"].graph.nodes if "layer_norm_backward" in node.name]
    assert [node.args[1].op for node in norms] == ["placeholder"] * 8


def test_backward_sees_the_old_value_of_an_updated_buffer():
    def fn(x, steps):
        y = x * (steps + 1)
        steps.add_(5)
        return y

    x, steps = torch.randn(50, device=DEVICE, requires_grad=True), torch.arange(50.0, device=DEVICE)
    torch.compile(fn, backend="fuser")(x, steps).sum().backward()
    assert_matches(
        (x.grad, steps), (torch.arange(1.0, 51, device=DEVICE), torch.arange(5.0, 55, device=DEVICE))
    )


def _block(x, first, second):
    return F.gelu(F.layer_norm(x, [32]) @ first) @ second


def test_a_checkpoint_saves_only_its_inputs():
    def fn(*args):
        return checkpoint(_block, *args, use_reentrant=False)

    args = torch.randn(20, 32), torch.randn(32, 64) / 6, torch.randn(64, 32) / 8
    check_gradients(fn, *args)
    assert saved_bytes(fn, *args) == 0 < saved_bytes(_block, *args)


def test_frozen_parameters_get_no_gradient_work():
    norm = torch.nn.LayerNorm(96, device=DEVICE).requires_grad_(False)
    seen = check_gradients(norm, torch.randn(40, 96))
    assert len(seen.launches) == 1 and norm.weight.grad is None


def test_autocast():
    def fn(*args):
        with torch.autocast(DEVICE, torch.bfloat16):
            return _block(*args).softmax(-1)

    check_gradients(fn, torch.randn(20, 32), torch.randn(32, 64) / 6, torch.randn(64, 32) / 8, tolerance=2e-2)


def test_dynamic_sizes():
    def fn(x, weight, target):
        hidden = F.group_norm(x, 2, weight).flatten(1)
        return F.cross_entropy(hidden.softmax(-1) * x.shape[0], target, ignore_index=1)

    check_gradients(fn, torch.randn(5, 6, 7), torch.randn(6), torch.arange(5), dynamic=True)


def test_saved_tensors_are_freed_as_backward_consumes_them():
    saved, living = [], []

    @torch.library.custom_op("fuser_tests::count_living", mutates_args=())
    def count_living(x: torch.Tensor) -> torch.Tensor:
        living.append(sum(storage() is not None for storage in saved))
        return x.clone()

    count_living.register_fake(torch.empty_like)
    count_living.register_autograd(lambda context, grad: count_living(grad))

    def fn(x):
        for _ in range(4):
            x = count_living(x).sin()
        return x.sum()

    def watch(x):
        saved.append(weakref.ref(x.untyped_storage()))
        return x

    with torch.autograd.graph.saved_tensors_hooks(watch, lambda x: x):
        loss = torch.compile(fn, backend="fuser", options={"fallback": True})(*trainable([torch.randn(99)]))
    loss.backward()
    assert living[4:] == [3, 2, 1, 0]


@pytest.mark.parametrize("dynamic", [False, True])
def test_pooling_a_channels_last_image(dynamic):
    image = torch.randn(3, 8, 4, 5).to(memory_format=torch.channels_last)
    check_gradients(lambda x: F.adaptive_avg_pool2d(x.relu(), 1).flatten(1).sin(), image, dynamic=dynamic)
