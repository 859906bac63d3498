"""Triton's matrix products, whose fragment layouts, swizzles and pipelines are right on hardware."""

import re
from importlib.metadata import version

import pytest
import torch
from torch.torch_version import TorchVersion

from fuser import sim

pytest.importorskip("triton", reason="needs Triton's compiler")

from . import triton_kernels as kernels
from .triton_kernels import compile_kernel, launch


def small_integers(*shape, dtype=torch.float16):
    """Their products are exact in any order."""
    return torch.randint(-4, 5, shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def mended(ptx):
    """Before 3.7.1, Triton left out the fence between `cp.async` and `wgmma`, and the simulator says so."""
    if TorchVersion(version("triton")) >= "3.7.1" or "wgmma" not in ptx:
        return ptx
    return re.sub(r"cp.async.wait_group\s+\d+;", r"\g<0> fence.proxy.async.shared::cta;", ptx)


def product(arch, dtype=torch.float16, layout="nn", depth=32, edit=lambda ptx: ptx):
    m, n, k = 80, 112, 208
    a, b, out = small_integers(m, k, dtype=dtype), small_integers(k, n, dtype=dtype), torch.empty(m, n)
    stored = [x if way == "n" else x.T.contiguous() for x, way in zip((a, b), layout)]
    args = [*stored, out, m, n, k]
    kernel = compile_kernel(kernels.product, args, arch, TILE=64, DEPTH=depth, LAYOUT=layout)
    counters = launch(kernel, (2, 2), args, edit(mended(kernel.asm["ptx"])), unwritten=[out])
    assert torch.equal(out, a.float() @ b.float())
    return kernel.asm["ptx"], counters


@pytest.mark.parametrize(
    ("dtype", "layout"), [(torch.float16, "nn"), (torch.bfloat16, "tt"), (torch.float32, "nt")]
)
def test_mma_fed_by_cp_async(dtype, layout):
    ptx, counters = product(80, dtype, layout)
    assert "mma.sync" in ptx and "cp.async" in ptx and "ldmatrix" in ptx
    assert counters.bank_conflicts <= 0.1 * counters.shared_accesses


@pytest.mark.parametrize(
    ("dtype", "layout", "depth"),
    [
        (torch.float16, "nn", 32),
        (torch.float16, "nt", 16),
        (torch.bfloat16, "tn", 64),
        (torch.bfloat16, "tt", 64),
        (torch.float32, "nt", 32),
    ],
)
def test_wgmma_fed_by_cp_async(dtype, layout, depth):
    assert "wgmma.mma_async" in product(90, dtype, layout, depth)[0]


@pytest.mark.parametrize("arch", [80, 90])
def test_an_operand_from_registers(arch):
    a, b, out = small_integers(64, 64), small_integers(64, 64).flip(0), torch.empty(64, 64)
    launch(compile_kernel(kernels.chained_products, [a, b, out], arch, SIZE=64), (1,), [a, b, out])
    assert torch.equal(out, a.float() @ b.float() @ b.float())


@pytest.mark.parametrize("arch", [89, 90])
@pytest.mark.parametrize(
    ("dtype", "total"),
    [(torch.float16, torch.float16), (torch.int8, torch.int32), (torch.float8_e4m3fn, torch.float32)],
)
def test_other_types(dtype, total, arch):
    a, b, out = small_integers(64, 64), small_integers(64, 64).flip(0), small_integers(64, 64, dtype=total)
    expected = (out + a.float() @ b.float().T).to(total)
    args = [a.to(dtype), b.to(dtype), out]
    kernel = compile_kernel(kernels.single_product, args, arch, SIZE=64)
    launch(kernel, (1,), args)
    assert "mma" in kernel.asm["ptx"]
    assert torch.equal(out, expected)


def product_by_tma(depth=64, edit=lambda ptx: ptx):
    m, n, k = 100, 72, 328
    a, b, out = small_integers(m, k), small_integers(n, k), torch.empty(m, n, dtype=torch.float16)
    boxes = {"a": (64, depth), "b": (64, depth), "out": (64, 64)}
    types = {name: f"tensordesc<fp16[{rows},{columns}]>" for name, (rows, columns) in boxes.items()}
    kernel = compile_kernel(kernels.product_by_tma, [a, b, out, k], types=types, TILE=64, DEPTH=depth)
    args = []
    for tensor, box in zip((a, b, out), boxes.values()):
        args += [sim.tensor_map(tensor, box, swizzle=2 * box[1]), *tensor.shape, *tensor.stride()]
    launch(kernel, (2, 2), [*args, k], edit(kernel.asm["ptx"]), buffers=[a, b], unwritten=[out])
    assert torch.equal(out, (a.float() @ b.float().T).half())
    return kernel.asm["ptx"]


@pytest.mark.parametrize("depth", [16, 32, 64])
def test_wgmma_fed_by_tma(depth):
    assert "cp.async.bulk.tensor" in product_by_tma(depth)


def loosen(wait):
    return lambda ptx: re.sub(rf"({wait}\s+)(\d+)", lambda m: f"{m[1]}{int(m[2]) + 1}", ptx)


def drop(instruction):
    return lambda ptx: re.sub(rf"(@\S+ )?{instruction}[^;]*;", "", ptx)


@pytest.mark.parametrize(
    ("arch", "edit", "message"),
    [
        (80, loosen("cp.async.wait_group"), "still writing"),
        (80, drop("cp.async.commit_group"), "still writing"),
        (80, drop("bar.sync"), "no barrier"),
        (90, loosen("cp.async.wait_group"), "still writing"),
        (90, loosen("wgmma.wait_group.sync.aligned"), "was reading it"),
        (90, drop("fence.proxy.async"), "no fence.proxy.async"),
    ],
)
def test_a_broken_cp_async_pipeline(arch, edit, message):
    with pytest.raises(sim.Race, match=message):
        product(arch, edit=edit)


@pytest.mark.parametrize(
    ("edit", "fault", "message"),
    [
        (lambda ptx: ptx.replace("], 16384;", "], 8192;"), sim.Race, "still writing"),
        (lambda ptx: ptx.replace("], 16384;", "], 16400;"), sim.Deadlock, "spins forever"),
        (lambda ptx: re.sub(r"(wgmma.wait_group\S+\s+)0", r"\g<1>1", ptx), sim.Race, "accumulator"),
        (drop("fence.proxy.async"), sim.Race, "no fence.proxy.async"),
        (drop("wgmma.fence"), sim.IllegalInstruction, "before any wgmma.fence"),
        (drop("mbarrier.init"), sim.UninitializedRead, "shared memory"),
    ],
)
def test_a_broken_tma_pipeline(edit, fault, message):
    with pytest.raises(fault, match=message):
        product_by_tma(edit=edit)
