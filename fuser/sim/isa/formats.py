"""Floating-point formats: their bits, and rounding to them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from ..values import Array

ROUNDINGS = ("rn", "rz", "rm", "rp")


@dataclass(frozen=True)
class Format:
    precision: int  # significant bits, with the implicit one
    min_exponent: int  # of a normal number
    largest: float


FORMATS = {
    "f64": Format(53, -1022, float(np.finfo(np.float64).max)),
    "f32": Format(24, -126, (2 - 2**-23) * 2.0**127),
    "tf32": Format(11, -126, (2 - 2**-10) * 2.0**127),
    "bf16": Format(8, -126, (2 - 2**-7) * 2.0**127),
    "f16": Format(11, -14, 65504.0),
    "e5m2": Format(3, -14, 57344.0),
    "e4m3": Format(4, -6, 448.0),
}

TO_INTEGER: dict[str, Callable[[Array], Array]] = {
    "rn": np.rint,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
    "rna": lambda x: np.trunc(x + np.copysign(0.5, x)),
}


@cache
def _values(name: str) -> Array:
    """The float32 value of every bit pattern of a narrow format."""
    if name == "f16":
        return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    if name == "e5m2":
        return _values("f16")[::256].copy()
    exponent, mantissa = np.divmod(np.arange(128), 8)
    positive = np.ldexp(mantissa + 8.0 * (exponent > 0), np.maximum(exponent, 1) - 10).astype(np.float32)
    positive[127] = np.nan
    return np.concatenate([positive, -positive])


def widen(bits: Array, name: str) -> Array:
    """The value of a register of that format, as float32 or float64."""
    if name in ("f32", "f64"):
        return bits
    if name == "bf16":
        return (bits.astype(np.uint32) << 16).view(np.float32)
    if name == "tf32":
        return (bits & 0xFFFFE000).view(np.float32)
    return _values(name).take(bits)


def _quantize(x: Array, target: Format, rounding: str) -> Array:
    x = x.astype(np.float64, copy=False)
    unit = np.maximum(np.frexp(x)[1], target.min_exponent + 1) - target.precision
    result = np.ldexp(TO_INTEGER[rounding](np.ldexp(x, -unit)), unit)
    overflow = (np.abs(result) > target.largest) & np.isfinite(x)
    if overflow.any():
        stays_finite = x > 0 if rounding == "rm" else x < 0 if rounding == "rp" else rounding == "rz"
        result = np.where(overflow, np.copysign(np.where(stays_finite, target.largest, np.inf), x), result)
    return result.astype(np.float32)


def narrow(x: Array, name: str, rounding: str = "rn") -> Array:
    """Round float32 or float64 values to a format, and return what a register would hold."""
    if name == "f64":
        return x.astype(np.float64, copy=False)
    if rounding != "rn" or name in ("tf32", "e4m3", "e5m2") or (name == "bf16" and x.itemsize == 8):
        x = _quantize(x, FORMATS[name], rounding)
    if name == "f32":
        return x.astype(np.float32, copy=False)
    if name == "tf32":
        bits, nan = x.view(np.uint32), 0x7FFFE000
    elif name == "bf16":
        word = x.view(np.uint32)
        bits, nan = (word + 0x7FFF + (word >> 16 & 1) >> 16).astype(np.uint16), 0x7FFF
    elif name == "f16":
        bits, nan = x.astype(np.float16).view(np.uint16), 0x7FFF
    else:
        magnitude = np.searchsorted(_values(name)[: 124 if name == "e5m2" else 127], np.abs(x))
        bits, nan = (magnitude + 128 * np.signbit(x)).astype(np.uint8), 0x7F
    is_nan = np.isnan(x)
    return np.where(is_nan, bits.dtype.type(nan), bits) if is_nan.any() else bits


def flush(x: Array, name: str = "f32") -> Array:
    """Subnormals to zero, keeping the sign."""
    tiny = np.abs(x) < 2.0 ** FORMATS[name].min_exponent
    return x * ~tiny if tiny.any() else x


def clamp_to_unit(x: Array) -> Array:
    """The .sat modifier. NaN becomes +0."""
    return np.where(x > 0, np.minimum(x, 1), 0).astype(x.dtype, copy=False)


def rectify(x: Array) -> Array:
    """The .relu modifier. NaN stays."""
    return np.where(x <= 0, 0, x).astype(x.dtype, copy=False)
