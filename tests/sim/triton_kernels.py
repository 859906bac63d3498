"""Kernels for Triton's compiler, whose PTX is known to be right on hardware."""

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from fuser import sim

_POINTERS = {"float32": "*fp32", "float16": "*fp16", "bfloat16": "*bf16", "float8_e4m3fn": "*fp8e4nv"}
_POINTERS |= {"int8": "*i8", "int32": "*i32"}


def compile_kernel(function, args, arch=90, options=None, types=None, **constants):
    """Compile offline, for arguments like these. `types` overrides what they suggest."""
    signature, attributes = dict.fromkeys(function.arg_names, "constexpr"), {}
    for index, (name, value) in enumerate(zip(function.arg_names, args)):
        if isinstance(value, int | float):
            signature[name] = "i32" if isinstance(value, int) else "fp32"
            aligned = isinstance(value, int) and value % 16 == 0
        elif name in (types or {}):
            signature[name], aligned = types[name], False
        else:
            signature[name], aligned = _POINTERS[str(value.dtype).removeprefix("torch.")], True
        if aligned:
            attributes[index,] = [["tt.divisibility", 16]]
    source = ASTSource(function, signature, constants, attributes)
    return triton.compile(source, target=GPUTarget("cuda", arch, 32), options=options)


def launch(kernel, grid, args, ptx=None, **keywords):
    ptx = ptx or kernel.asm["ptx"]
    signature = sim.signature(ptx, kernel.name)
    scratch = [None] * (len(signature.parameters) - len(args))  # Triton appends pointers of its own
    block = signature.required_threads
    return sim.launch(ptx, kernel.name, grid, block, [*args, *scratch], kernel.metadata.shared, **keywords)


@triton.jit
def softmax(x, out, n, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * n + columns, columns < n, -float("inf")).to(tl.float32)
    weights = tl.exp(row - tl.max(row, 0))
    tl.store(out + tl.program_id(0) * n + columns, weights / tl.sum(weights, 0), columns < n)


@triton.jit
def layer_norm(x, weight, out, n, eps, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * n + columns, columns < n, 0).to(tl.float32)
    centered = tl.where(columns < n, row - tl.sum(row, 0) / n, 0)
    scale = tl.rsqrt(tl.sum(centered * centered, 0) / n + eps) * tl.load(weight + columns, columns < n)
    tl.store(out + tl.program_id(0) * n + columns, centered * scale, columns < n)


@triton.jit
def gelu(x, out, n, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + index, index < n).to(tl.float32)
    tl.store(out + index, 0.5 * value * (1 + tl.erf(value * 0.7071067811865476)), index < n)


@triton.jit
def transpose_and_scan(x, out, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    tl.store(out + columns * ROWS + rows, tl.cumsum(tl.load(x + rows * COLUMNS + columns), 0))


@triton.jit
def scatter(x, keys, totals, peak, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + index)
    tl.atomic_add(totals + tl.load(keys + index), value)
    tl.atomic_max(peak, tl.max(value.to(tl.float32), 0))


@triton.jit
def sum_under_a_lock(x, total, lock, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * BLOCK + columns)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(total + columns, tl.load(total + columns) + row)
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


@triton.jit
def product(a, b, out, m, n, k, TILE: tl.constexpr, DEPTH: tl.constexpr, LAYOUT: tl.constexpr):
    """LAYOUT says for each operand whether it is stored by rows (n) or transposed (t)."""
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, k, DEPTH):
        across, down = start + tl.arange(0, DEPTH)[None, :], start + tl.arange(0, DEPTH)[:, None]
        left = rows * k + across if LAYOUT == "nn" or LAYOUT == "nt" else across * m + rows
        right = down * n + columns if LAYOUT == "nn" or LAYOUT == "tn" else columns * k + down
        x = tl.load(a + left, (rows < m) & (across < k), 0)
        total = tl.dot(x, tl.load(b + right, (columns < n) & (down < k), 0), total)
    tl.store(out + rows * n + columns, total, (rows < m) & (columns < n))


@triton.jit
def single_product(a, b, out, SIZE: tl.constexpr):
    """It accumulates in the type of `out`."""
    index = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    total = tl.load(out + index)
    tl.store(out + index, tl.dot(tl.load(a + index), tl.load(b + index).T, total, out_dtype=total.dtype))


@triton.jit
def chained_products(a, b, out, SIZE: tl.constexpr):
    """The second product takes its left operand from registers."""
    index = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    x, y = tl.load(a + index), tl.load(b + index)
    tl.store(out + index, tl.dot(tl.dot(x, y).to(x.dtype), y))


@triton.jit
def product_by_tma(a, b, out, k, TILE: tl.constexpr, DEPTH: tl.constexpr):
    row, column = tl.program_id(0) * TILE, tl.program_id(1) * TILE
    total = tl.zeros((TILE, TILE), tl.float32)
    for step in range(tl.cdiv(k, DEPTH)):
        total = tl.dot(a.load([row, step * DEPTH]), b.load([column, step * DEPTH]).T, total)
    out.store([row, column], total.to(tl.float16))
