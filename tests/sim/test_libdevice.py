"""CUDA's math library, as NVRTC inlines it: thousands of instructions whose result is known."""

import math

import pytest
import torch

from .nvrtc import run

FUNCTIONS = {
    "sin(x)": torch.sin,
    "cos(x)": torch.cos,
    "tan(x)": torch.tan,
    "asin(x)": torch.asin,
    "acos(x)": torch.acos,
    "atan2(x, y)": torch.atan2,
    "sinh(x)": torch.sinh,
    "tanh(x)": torch.tanh,
    "asinh(x)": torch.asinh,
    "exp(x)": torch.exp,
    "exp2(x)": torch.exp2,
    "expm1(x)": torch.expm1,
    "log(x)": torch.log,
    "log1p(x)": torch.log1p,
    "log10(x)": torch.log10,
    "pow(x, y)": torch.pow,
    "erf(x)": torch.erf,
    "erfc(x)": torch.erfc,
    "erfinv(x)": torch.erfinv,
    "lgamma(fabs(x))": lambda x: torch.lgamma(x.abs()),
    "fmod(x, y)": torch.fmod,
    "hypot(x, y)": torch.hypot,
    "sqrt(x)": torch.sqrt,
    "rsqrt(x)": torch.rsqrt,
    "rint(x)": torch.round,
    "floor(x)": torch.floor,
    "x / y": torch.div,
}
EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, 2.0, 3.0, 1e-40, 1e-20, 1e6, -3e9, 1e30, math.inf, -math.inf, math.nan]


@pytest.mark.parametrize("arch", ["75", "120"])
@pytest.mark.parametrize(("name", "dtype"), [("float", torch.float32), ("double", torch.float64)])
def test_math_functions(name, dtype, arch):
    generator = torch.Generator().manual_seed(0)
    pairs = torch.cartesian_prod(*[torch.tensor(EDGES, dtype=dtype)] * 2)
    pairs = pairs[~((pairs[:, 1].abs() < 1e-30) & (pairs[:, 1] != 0))]  # torch's own fmod overflows there
    pairs = pairs[~((pairs[:, 1].abs() < 1e-10) & (pairs[:, 0].abs() > 1e20))]
    random = 3 * torch.randn(512 - len(pairs), 2, dtype=dtype, generator=generator)
    x, y = torch.cat([pairs, random]).T.contiguous()
    out = torch.empty(len(FUNCTIONS), 512, dtype=dtype)
    body = f"{name} x = xs[i], y = ys[i];\n"
    body += "\n".join(f"out[{row} * 512 + i] = {call};" for row, call in enumerate(FUNCTIONS))
    run(f"{name}* xs, {name}* ys, {name}* out", body, 4, 128, [x, y, out], arch=arch, unwritten=[out])
    info = torch.finfo(dtype)
    for result, (call, function) in zip(out, FUNCTIONS.items()):
        expected = function(*[x.double(), y.double()][: 1 + ("y)" in call or "/" in call)]).to(dtype)
        atol = 4 * info.eps if "lgamma" in call else info.tiny
        torch.testing.assert_close(
            result, expected, rtol=8 * info.eps, atol=atol, equal_nan=True, msg=lambda m, c=call: f"{c}: {m}"
        )


def test_fmod_of_subnormals():
    x, y = torch.tensor([[1e-40, 3e-40, 1.0, 2.5e-39], [1e-40, 1e-40, 1e-40, 1e-39]])
    out = torch.empty(4)
    run("float* x, float* y, float* out", "out[i] = fmodf(x[i], y[i]);", 1, 4, [x, y, out])
    assert torch.equal(out, torch.fmod(x.double(), y.double()).float())
