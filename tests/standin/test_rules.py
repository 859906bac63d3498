"""Each of the stand-in's rules, broken on purpose through the real bindings."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cuda.bindings import driver as cu

from fuser.ir.launch import Source
from fuser.options import Options
from fuser.targets.cuda import nvrtc
from tools.standin.testing import under_standin

KIB = 1024
ATTRIBUTE = cu.CUfunction_attribute
SOURCE = """
extern "C" __global__ void mark(float* x) { if (!threadIdx.x && !blockIdx.x) x[0] += 1; }
extern "C" __global__ void __launch_bounds__(64) bounded(float* x) { x[threadIdx.x] = 1; }
extern "C" __global__ void with_static(float* x) {
  __shared__ volatile float kept[1024];
  kept[threadIdx.x] = 1;
  x[0] = kept[threadIdx.x];
}
"""


def ok(result):
    assert result[0] == 0, result[0].name
    return result[-1]


def refused(result, code, rule):
    from tools.standin.library import last_refusal

    assert result[0].name == f"CUDA_ERROR_{code}"
    assert rule in last_refusal()


def compiled(capability=90, source=SOURCE):
    return nvrtc.compile_source(Source("mark", source), nvrtc.flags(capability, Options()))


def load(name="mark", source=SOURCE):
    """A function on the first device, and memory for it."""
    x = torch.zeros(128, device="cuda:0")
    ok(cu.cuCtxSetCurrent(ok(cu.cuDevicePrimaryCtxRetain(0))))
    return ok(cu.cuModuleGetFunction(ok(cu.cuModuleLoadData(compiled(90, source).code)), name.encode())), x


def launch(function, x, grid=(1, 1, 1), block=(1, 1, 1), shared=0, stream=0):
    return cu.cuLaunchKernel(
        function, *grid, *block, shared, stream, ((x.data_ptr(),), (ctypes.c_void_p,)), 0
    )


def launch_cluster(function, x, blocks, cluster):
    attribute, config = cu.CUlaunchAttribute(), cu.CUlaunchConfig()
    attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    size = attribute.value.clusterDim
    size.x, size.y, size.z = cluster, 1, 1
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX = config.blockDimY = config.blockDimZ = 1
    config.attrs, config.numAttrs = [attribute], 1
    return cu.cuLaunchKernelEx(config, function, ((x.data_ptr(),), (ctypes.c_void_p,)), 0)


def on_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@under_standin
def test_a_lawful_launch_runs():
    function, x = load()
    ok(launch(function, x))
    assert x.cpu().tolist() == [1] + [0] * 127


@under_standin
def test_a_thread_needs_a_context():
    function, x = load()
    cubin, rule = compiled().code, ("INVALID_CONTEXT", "no current context")
    on_new_thread(lambda: refused(launch(function, x), *rule))
    on_new_thread(lambda: refused(cu.cuModuleLoadData(cubin), *rule))
    on_new_thread(lambda: refused(cu.cuMemsetD8Async(x.data_ptr(), 0, 4, 0), *rule))
    on_new_thread(lambda: refused(cu.cuCtxPopCurrent(), *rule))


@under_standin
def test_handles_belong_to_one_device():
    function, x = load()
    refused(cu.cuDeviceGet(2), "INVALID_DEVICE", "no such device")
    refused(cu.cuCtxPushCurrent(0), "INVALID_CONTEXT", "no such context")
    other_stream = torch.cuda.Stream(1).cuda_stream
    refused(launch(function, x, stream=other_stream), "INVALID_HANDLE", "stream belongs to another")
    refused(launch(function, x, stream=12345), "INVALID_HANDLE", "no such stream")
    refused(launch(function, x, stream=2), "NOT_SUPPORTED", "per-thread")
    refused(launch(0, x), "INVALID_HANDLE", "no such function")
    ok(cu.cuCtxPushCurrent(ok(cu.cuDevicePrimaryCtxRetain(1))))
    refused(launch(function, x), "INVALID_HANDLE", "another device's context")
    refused(cu.cuMemsetD8Async(x.data_ptr(), 0, 4, 0), "INVALID_VALUE", "memory belongs to another")
    ok(cu.cuCtxPopCurrent())


@under_standin
def test_memory_must_be_the_devices_own():
    function, x = load()
    for foreign in torch.zeros(1), torch.zeros(1, device="cuda:1"):
        assert launch(function, foreign)[0].name == "CUDA_ERROR_ILLEGAL_ADDRESS"
    refused(cu.cuMemsetD8Async(x.data_ptr(), 0, 1 << 40, 0), "INVALID_VALUE", "outside every allocation")
    refused(
        cu.cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0), "INVALID_VALUE", "parameters are missing"
    )


@under_standin
def test_an_image_must_suit_the_device_and_the_driver():
    from tools.standin.library import settings

    load()
    rule = "doesn't suit"
    refused(cu.cuModuleLoadData(compiled(80).code), "NO_BINARY_FOR_GPU", rule)
    refused(cu.cuModuleLoadData(compiled(100).ptx.encode() + b"\0"), "NO_BINARY_FOR_GPU", rule)
    refused(cu.cuModuleLoadData(b"nonsense\0"), "INVALID_IMAGE", rule)
    module = ok(cu.cuModuleLoadData(compiled(80).ptx.encode() + b"\0"))
    refused(cu.cuModuleGetFunction(module, b"absent"), "NOT_FOUND", "no such kernel")
    version, settings.driver_version = settings.driver_version, 11080
    try:
        refused(cu.cuModuleLoadData(compiled().code), "INVALID_IMAGE", rule)
        refused(cu.cuModuleLoadData(compiled().ptx.encode() + b"\0"), "UNSUPPORTED_PTX_VERSION", rule)
    finally:
        settings.driver_version = version


@under_standin
def test_grids_and_blocks_have_limits():
    function, x = load()
    for grid in (0, 1, 1), (2**31, 1, 1), (1, 65536, 1), (1, 1, 65536):
        refused(launch(function, x, grid=grid), "INVALID_VALUE", "the grid is")
    for block in (0, 1, 1), (1025, 1, 1), (1, 1, 65):
        refused(launch(function, x, block=block), "INVALID_VALUE", "the block is")
    refused(launch(function, x, block=(64, 32, 1)), "INVALID_VALUE", "over 1024 threads")


@under_standin
def test_launch_bounds_and_registers_limit_a_block():
    function, x = load("bounded")
    ok(launch(function, x, block=(64, 1, 1)))
    refused(launch(function, x, block=(65, 1, 1)), "LAUNCH_OUT_OF_RESOURCES", "launch bounds")
    hungry = """extern "C" __global__ void mark(volatile float* x) {
      float held[100];
      _Pragma("unroll") for (int i = 0; i < 100; i++) held[i] = x[i];
      _Pragma("unroll") for (int i = 0; i < 100; i++) x[i] = held[99 - i];
    }"""
    refused(launch(*load(source=hungry), block=(1024, 1, 1)), "LAUNCH_OUT_OF_RESOURCES", "registers")


@under_standin
def test_over_48_kib_of_shared_memory_needs_opting_in():
    function, x = load("with_static")
    dynamic = ATTRIBUTE.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    ok(launch(function, x, shared=44 * KIB))
    refused(launch(function, x, shared=44 * KIB + 1), "INVALID_VALUE", "hasn't opted in")
    refused(cu.cuFuncSetAttribute(function, dynamic, 224 * KIB), "INVALID_VALUE", "hasn't that much")
    ok(cu.cuFuncSetAttribute(function, dynamic, 223 * KIB))
    ok(launch(function, x, shared=223 * KIB))


@under_standin
def test_clusters_have_limits():
    from tools.standin.library import settings

    function, x = load()
    refused(launch_cluster(function, x, 3, 2), "INVALID_CLUSTER_SIZE", "doesn't divide")
    refused(launch_cluster(function, x, 16, 16), "INVALID_CLUSTER_SIZE", "so large a cluster")
    ok(cu.cuFuncSetAttribute(function, ATTRIBUTE.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1))
    ok(launch_cluster(function, x, 16, 16))
    settings.gpus[0].capability = 80
    try:
        refused(launch_cluster(function, x, 2, 2), "NOT_SUPPORTED", "sm_90")
    finally:
        settings.gpus[0].capability = 90


@pytest.mark.parametrize("offence", ["stream wait", "device wait", "load", "load on another thread"])
@under_standin
def test_a_capture_forbids_waiting_and_unsafe_calls(offence):
    from tools.standin.library import library

    function, x = load()
    cubin, stream, context = compiled().code, torch.cuda.Stream().cuda_stream, ok(cu.cuCtxGetCurrent())
    commit = {
        "stream wait": lambda: cu.cuStreamSynchronize(stream),
        "device wait": lambda: (cu.CUresult(library.cudaDeviceSynchronize()),),
        "load": lambda: cu.cuModuleLoadData(cubin),
        "load on another thread": lambda: on_new_thread(
            lambda: cu.cuCtxSetCurrent(context) and cu.cuModuleLoadData(cubin)
        ),
    }[offence]
    assert library.cudaStreamBeginCapture(ctypes.c_void_p(stream), 0) == 0
    ok(launch(function, x, stream=stream))
    assert commit()[0].name == "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED"
    refused(launch(function, x, stream=stream), "STREAM_CAPTURE_INVALIDATED", "ruined")
    ended = library.cudaStreamEndCapture(ctypes.c_void_p(stream), ctypes.byref(ctypes.c_void_p()))
    assert ended == cu.CUresult.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
    assert x[0].item() == 0  # a captured launch doesn't run


@under_standin
def test_torchs_own_ops_give_the_cpus_values():
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    x = torch.randn(2, 3, 8, requires_grad=True)
    expected = torch.autograd.grad(layer(x).sin().sum(), x)
    actual = torch.autograd.grad(layer.to("cuda:1")(x.to("cuda:1")).sin().sum(), x)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@under_standin
def test_ops_that_differ_between_cuda_and_the_cpu():
    def compute(x):
        y = x.softmax(-1, dtype=torch.float32)
        return y, *torch.autograd.grad(y[0], x), (x.int() & 15) >> 1, 2 - x

    x = (3 * torch.randn(8)).half().requires_grad_()
    torch.testing.assert_close(compute(x.cuda()), compute(x), check_device=False)


@under_standin
def test_waiting_for_the_gpu_is_counted():
    from tools.standin.library import settings

    x = torch.ones(3, device="cuda")
    for wait in x.cpu, x.sum().item, torch.cuda.synchronize:
        before = settings.synchronizations
        wait()
        assert settings.synchronizations == before + 1
