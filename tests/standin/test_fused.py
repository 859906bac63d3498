"""Fused programs on "cuda" tensors, through the unmodified CUDA path, against eager on the CPU."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._pytree import tree_map_only

import fuser
from tests.support import assert_matches, twin
from tools.standin.testing import on_cuda, under_standin
from tools.workloads import WORKLOADS


def to_cpu(tree):
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, tree)


def check(fn, inputs, device="cuda", compiled=None):
    with fuser.profile() as seen:
        got = (compiled or torch.compile(fn, backend="fuser"))(*(twin(x, device) for x in inputs))
    assert seen.launches and all(launch.counters is None for launch in seen.launches)
    assert_matches(to_cpu(got), fn(*inputs))


def scaled_softmax(x):
    return (x * 2).softmax(-1)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("bias_gelu", torch.bfloat16),
        ("lstm_cell", torch.float16),
        ("sum_outer", torch.float32),
        ("mean_squared_error", torch.float32),
        ("masked_softmax", torch.float16),
        ("layer_norm", torch.bfloat16),
        ("embed_layer_norm", torch.float32),
        ("transpose_add", torch.float16),
    ],
)
@on_cuda
def test_workloads(name, dtype):
    check(WORKLOADS[name].fn, WORKLOADS[name].inputs("check", dtype))


@under_standin
def test_a_side_stream_and_no_waiting():
    from tools.standin.library import launches, settings

    compiled, x = torch.compile(lambda x: x.square().sum(), backend="fuser"), torch.randn(300, 1000)
    on_device = x.cuda()
    for stream in torch.cuda.Stream(), torch.cuda.default_stream():
        launches.clear()
        before = settings.synchronizations
        with torch.cuda.stream(stream):
            total = compiled(on_device)
        assert settings.synchronizations == before
        assert {launch.stream for launch in launches} == {stream.cuda_stream}
        assert_matches(total.cpu(), x.square().sum())


@on_cuda
def test_new_threads():
    compiled = torch.compile(scaled_softmax, backend="fuser")
    for _ in "compiles", "finds it compiled":
        with ThreadPoolExecutor(1) as pool:
            pool.submit(check, scaled_softmax, [torch.randn(5, 100)], compiled=compiled).result()


@under_standin
def test_the_second_device_alone_and_beside_the_first():
    from tools.standin.library import launches

    x = torch.randn(5, 100)
    check(scaled_softmax, [x], "cuda:1")
    assert launches[-1].device == 1 and torch.cuda.current_device() == 0
    launches.clear()
    both = torch.compile(lambda a, b: (scaled_softmax(a), scaled_softmax(b)), backend="fuser")
    results = both(x.to(0), x.to(1))
    assert [y.device.index for y in results] == sorted(launch.device for launch in launches) == [0, 1]
    assert_matches(to_cpu(results), [scaled_softmax(x)] * 2)


@under_standin
def test_backward_runs_on_autograds_thread():
    from tools.standin.library import launches

    workload = WORKLOADS["layer_norm"]
    inputs = [x.requires_grad_() for x in workload.inputs("check", torch.float32)]
    ours, upstream = [twin(x, "cuda:1") for x in inputs], torch.randn_like(inputs[0])
    got = torch.autograd.grad(torch.compile(workload.fn, backend="fuser")(*ours), ours, upstream.to(1))
    assert launches[-1].device == 1 and launches[-1].thread != threading.get_ident()
    assert_matches(to_cpu(got), torch.autograd.grad(workload.fn(*inputs), inputs, upstream))


@on_cuda
def test_empty_tensors():
    def function(x):
        return x.exp() + 1, x.sum(0) + 1

    check(function, [torch.randn(0, 8)])
    with fuser.profile() as seen:
        assert torch.compile(scaled_softmax, backend="fuser")(torch.empty(0, 8, device="cuda")).shape == (
            0,
            8,
        )
    assert not seen.launches


@on_cuda
def test_dynamic_sizes_are_passed_at_each_launch():
    compiled = torch.compile(scaled_softmax, backend="fuser", dynamic=True)
    for shape in (5, 100), (9, 100), (7, 33), (5, 100):
        check(scaled_softmax, [torch.randn(shape)], compiled=compiled)


@on_cuda
def test_a_cuda_graph_replays_a_grid_reduction():
    workload = WORKLOADS["mean_squared_error"]
    compiled = torch.compile(workload.fn, backend="fuser")
    inputs = [x.cuda() for x in workload.inputs("check", torch.float32)]
    compiled(*inputs)
    graph = torch.cuda.CUDAGraph()
    with fuser.profile() as seen, torch.cuda.graph(graph):
        loss = compiled(*inputs)
    assert seen.launches
    for scale in 2, 3:
        inputs[0].copy_(scale * torch.randn(inputs[0].shape))
        graph.replay()
        assert_matches(loss.cpu(), workload.fn(*to_cpu(inputs)))


@on_cuda
def test_a_transformer_layer_trains_under_autocast():
    layer = torch.nn.TransformerEncoderLayer(32, 2, 64, 0.0, "gelu", batch_first=True, device="cuda")
    x, upstream = torch.randn(2, 2, 10, 32, device="cuda")

    def step(model):
        with torch.autocast("cuda", torch.bfloat16):
            y = model(x)
        return y, torch.autograd.grad(y, layer.norm1.weight, upstream)

    with fuser.profile() as seen:
        got = step(fuser.jit(layer))
    assert seen.launches and seen.library_calls
    assert_matches(got, step(layer), tolerance=5e-2)


@on_cuda
def test_over_48_kib_of_shared_memory_and_tensor_maps():
    def product(a, b):
        return (a @ b).relu()

    inputs = torch.randn(64, 136).half() / 8, torch.randn(136, 72).half()
    assert fuser.explain(product, *inputs, matmul="fused").kernels[0].shared_bytes > 48 * 1024
    with fuser.profile() as profile:
        got = torch.compile(product, backend="fuser", options={"matmul": "fused"})(
            *(x.cuda() for x in inputs)
        )
    torch.testing.assert_close(got.cpu(), product(*inputs), rtol=4e-3, atol=4e-3)
    assert len(profile.launches) == 1


@on_cuda
def test_a_row_across_a_cluster():
    check(scaled_softmax, (torch.randn(2, 40_000),))


@on_cuda
def test_overlapping_launches_wait_before_they_load():
    x = torch.randn(2, 40_000)
    ptx = fuser.explain(scaled_softmax, x, overlap_launches=True).kernels[0].ptx
    assert ptx.index("griddepcontrol.wait") < ptx.index("ld.global") and "ld.global.nc" not in ptx
    check(scaled_softmax, (x,), compiled=fuser.jit(scaled_softmax, overlap_launches=True))
