"""Every operation and cast: errors in units of the last place, and eager's special values."""

import math

import mpmath
import pytest
import torch

from fuser.ir import ops
from tests.cpu.native import CPUS, check, compiled

# The bounds that docs/cpu.md states, in float32 and in float64. None: libm's own function.
ULP = {
    "exp": (1.5, 1.5),
    "exp2": (1.5, 1.5),
    "expm1": (2, 2),
    "log": (1.5, 1.5),
    "log2": (2, 2),
    "log10": (1, None),
    "log1p": (2, 2),
    "tanh": (3, 3),
    "sinh": (1, None),
    "cosh": (1, None),
    "erf": (7, None),
    "erfinv": (1, 4),
    "sin": (2, None),
    "cos": (2, None),
    "tan": (4, None),
}
SPECIAL = [0.0, 1e-45, 1e-40, 1e-20, 0.5, 1, 2, 3, 88.7, 89, 104, 710, 1e10, 3e38, math.inf, math.nan]


def special(dtype):
    return torch.tensor([sign * x for x in SPECIAL for sign in (1, -1)], dtype=dtype)


def spread(dtype, count):
    """Any bit pattern, and many more where the functions bend."""
    bits = torch.randint(256, (count * dtype.itemsize,), dtype=torch.uint8).view(dtype)
    bends = [(torch.rand(count, dtype=dtype) * 2 - 1) * reach for reach in (1, 4, 110, 750, 6e5)]
    return torch.cat([bits, *bends])


def ulp_error(got, exact):
    """Where the rounded result is finite. Elsewhere it must be the same."""
    rounded, info = exact.to(got.dtype), torch.finfo(got.dtype)
    finite = rounded.isfinite()
    torch.testing.assert_close(got[~finite], rounded[~finite], equal_nan=True)
    unit = exact.abs().clamp(min=info.tiny).log2().floor().exp2() * info.eps
    return ((got.double() - exact).abs() / unit)[finite].max().item()


def assert_same_kind(got, want):
    """Close, with the same NaNs, infinities and signs of zero."""
    torch.testing.assert_close(got, want, equal_nan=True, rtol=2e-6, atol=1e-44)
    assert torch.equal(got.signbit() & ~got.isnan(), want.signbit() & ~want.isnan())


@pytest.mark.parametrize("cpu", CPUS)
def test_float32_errors(cpu):
    x = torch.cat([special(torch.float32), spread(torch.float32, 100_000)])
    results = compiled(lambda x: [getattr(torch, name)(x) for name in ULP], x, cpu=cpu)(x)
    errors = {name: ulp_error(got, getattr(torch, name)(x.double())) for name, got in zip(ULP, results)}
    assert {name: error for name, error in errors.items() if error > ULP[name][0]} == {}
    for name, got in zip(ULP, results):
        assert_same_kind(
            got[: 2 * len(SPECIAL)], getattr(torch, name)(special(torch.float64).float().double()).float()
        )


@pytest.mark.parametrize("name", [name for name, bounds in ULP.items() if bounds[1]])
def test_float64_errors(name):
    x, fn = torch.cat([special(torch.float64), spread(torch.float64, 100)]), getattr(torch, name)
    (got,), want = compiled(fn, x)(x), fn(x)
    assert_same_kind(got, want)
    exact = {"exp2": lambda v: 2**v, "log2": lambda v: mpmath.log(v, 2)}.get(name) or getattr(mpmath, name)
    with mpmath.workdps(30):
        for given, ours, theirs in zip(x.tolist(), got.tolist(), want.tolist()):
            if math.isfinite(given) and math.isfinite(theirs) and theirs and abs(theirs) != 1:
                assert abs(ours - exact(mpmath.mpf(given))) <= ULP[name][1] * mpmath.mpf(math.ulp(theirs)), (
                    given
                )


def test_power():
    pairs = torch.cartesian_prod(special(torch.float32), special(torch.float32)).T.contiguous()
    x, y = torch.cat([pairs, torch.randn(2, 50_000) * 10], 1).clone()
    y[-10_000:] = y[-10_000:].round()
    (got,) = compiled(torch.pow, x.clone(), y.clone())(x.clone(), y.clone())
    assert ulp_error(got, x.double() ** y.double()) <= 1
    assert_same_kind(got, (x.double() ** y.double()).float())


@pytest.mark.parametrize("dtype", ops.FLOATS)
def test_other_float_operations(dtype):
    unary = (
        "sqrt rsqrt floor ceil trunc round abs neg erf erfc asin acos atan asinh acosh atanh lgamma sin tan"
    )
    binary = "div fmod copysign nextafter hypot atan2 pow minimum maximum eq ne lt le gt ge"

    def fn(x, y):
        return [getattr(torch, n)(x) for n in unary.split()] + [
            getattr(torch, n)(x, y) for n in binary.split()
        ]

    values = torch.cat([torch.tensor([0.0, -0.0, 1, math.inf, -math.inf, math.nan, 2.5]), torch.randn(9) * 3])
    check(fn, *(column.clone() for column in torch.cartesian_prod(values, values).to(dtype).T.contiguous()))


@pytest.mark.parametrize("dtype", ops.INTEGERS)
def test_integer_operations(dtype):
    def fn(x, y):
        nonzero = torch.where((y == 0) | (x == torch.iinfo(dtype).min), 3, y)
        divided = (x // nonzero, x % nonzero, x.fmod(nonzero), x.div(nonzero, rounding_mode="trunc"))
        return (
            x + y,
            x - y,
            x * y,
            -x,
            x.abs(),
            x.minimum(y),
            x < y,
            x & y,
            x | y,
            x ^ y,
            ~x,
            x << y,
            x >> y,
            *divided,
        )

    info = torch.iinfo(dtype)
    values = torch.tensor([0, 1, 2, 7, 8, 31, 33, 64, 100, -1, -2, -9, info.min, info.max]).to(dtype)
    check(fn, *(column.clone() for column in torch.cartesian_prod(values, values).T.contiguous()))


def test_boolean_operations():
    check(
        lambda x, y: (x + y, x * y, x ^ y, ~x, x > y, x.maximum(y), x.any(0), y.all(1)),
        *(torch.rand(9, 37) > p for p in (0.9, 0.02)),
    )


@pytest.mark.parametrize("source", ops.DTYPES)
def test_casts_between_all_types(source):
    x = (torch.rand(301) * 127).to(source)
    for got, dtype in zip(compiled(lambda x: [x.to(d, copy=True) for d in ops.DTYPES], x)(x), ops.DTYPES):
        assert got.dtype == dtype and torch.equal(got.double(), x.to(dtype).double()), dtype


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("dtype", ops.NARROW_FLOATS)
def test_narrow_floats_round_as_in_eager(dtype, cpu):
    codes = (
        torch.arange(1 << 8 * dtype.itemsize).to((torch.uint8, torch.int16)[dtype.itemsize - 1]).view(dtype)
    )
    wide = codes.float()
    ties = (wide[1:].double() / 2 + wide[:-1].double() / 2).float()
    x = torch.cat(
        [wide, ties, ties.nextafter(wide[1:]), ties.nextafter(wide[:-1]), special(torch.float32), wide * 1.1]
    )
    got = compiled(lambda codes, x: (codes.float(), x.to(dtype)), codes, x, cpu=cpu)(codes, x)
    assert_same_kind(got[0], wide)
    torch.testing.assert_close(got[1].float(), x.to(dtype).float(), rtol=0, atol=0, equal_nan=True)


def test_random_numbers_are_those_of_the_cuda_kernels():
    def draw(target):
        torch.compiler.reset()
        torch.manual_seed(0)
        return torch.compile(lambda x: x + torch.rand_like(x), backend="fuser", options={"target": target})(
            torch.zeros(999)
        )

    assert torch.equal(draw("auto"), draw("sim")) and 0.45 < draw("auto").mean() < 0.55
