"""Correctly rounded arithmetic that NumPy lacks: fused multiply-add, and the directed roundings.

A float64 that is *rounded to odd* (inexact results get an odd last bit) can be rounded again to a narrower
format, in any mode, as if it were the exact result.
"""

from fractions import Fraction

import numpy as np

from ..values import Array
from .formats import FORMATS


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum and its exact error."""
    total = a + b
    shifted = total - a
    return total, (a - (total - shifted)) + (b - shifted)


def _two_product(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded product and its exact error, barring overflow and underflow."""

    def split(x: Array) -> tuple[Array, Array]:
        scaled = x * (2.0**27 + 1)
        high = scaled - (scaled - x)
        return high, x - high

    product, (a1, a0), (b1, b0) = a * b, split(a), split(b)
    return product, a1 * b1 - product + a1 * b0 + a0 * b1 + a0 * b0


def _sum_to_odd(a: Array, b: Array) -> Array:
    total, error = _two_sum(a, b)
    inexact = np.abs(error) > 0
    if not inexact.any():
        return total
    too_large = inexact & (np.signbit(error) != np.signbit(total))
    return (total.view(np.int64) - too_large | inexact).view(np.float64)


def _sign_zero(result: Array, product: Array, addend: Array, rounding: str) -> Array:
    """When rounding down, terms that cancel give -0."""
    if rounding != "rm" or result.all():
        return result
    return np.where((result == 0) & (np.signbit(product) | np.signbit(addend)), -0.0, result)


def fma_to_odd(a: Array, b: Array, c: Array, rounding: str) -> Array:
    """a × b + c of float32 operands, as a float64 rounded to odd."""
    product = a.astype(np.float64) * b.astype(np.float64)
    return _sign_zero(_sum_to_odd(product, c.astype(np.float64)), product, c, rounding)


def fma32(a: Array, b: Array, c: Array) -> Array:
    """The common case: float32, to nearest. Rounding twice only errs on a tie or a subnormal."""
    wide = a.astype(np.float64) * b.astype(np.float64) + c.astype(np.float64)
    result = wide.astype(np.float32)
    suspect = wide.view(np.uint64).astype(np.uint32) << 3 == 0x80000000
    suspect |= (result.view(np.uint32) << 1) - 1 < 0x01000000
    if suspect.any():
        where = np.divmod(np.flatnonzero(suspect), suspect.shape[1])
        a, b, c = (np.broadcast_to(x, suspect.shape)[where] for x in (a, b, c))
        result[where] = fma_to_odd(a, b, c, "rn")
    return result


def _direct(nearest: Array, error: Array, rounding: str) -> Array:
    """From the nearest float64, and the sign of the exact result less that, to another rounding."""
    if rounding == "rn":
        return nearest
    down = (error < 0) & ((nearest > 0) if rounding == "rz" else rounding == "rm")
    up = (error > 0) & ((nearest < 0) if rounding == "rz" else rounding == "rp")
    return np.where(down | up, np.nextafter(nearest, np.where(up, np.inf, -np.inf)), nearest)


def _nearest(exact: Fraction) -> tuple[float, int]:
    """The nearest float64, and the sign of its error."""
    sign = 1 if exact > 0 else -1
    if abs(exact) >= int(FORMATS["f64"].largest) + 2**970:
        return sign * np.inf, -sign
    value = float(exact)
    return value, (exact > value) - (exact < value)


def _is_extreme(x: Array) -> Array:
    return np.abs(np.frexp(x)[1]) > 400


def fma64(a: Array, b: Array, c: Array, rounding: str) -> Array:
    """Boldo and Melquiond's emulation, with rational arithmetic where its terms could leave the range."""
    product, product_error = _two_product(a, b)
    high, low = _two_sum(c, product)
    result, error = _two_sum(high, _sum_to_odd(low, product_error))
    regular = np.isfinite(a) & np.isfinite(b) & (a != 0) & (b != 0)
    plain = ~(regular & np.isfinite(c)) | (result == 0)
    if plain.any():
        result = np.where(plain, np.where(regular & np.isinf(c), c, high), result)
        error = np.where(plain, 0.0, error)
    extreme = (_is_extreme(a) | _is_extreme(b) | (np.abs(c) > 2.0**1000)) & regular & np.isfinite(c)
    if extreme.any():
        operands = np.stack([np.broadcast_to(x, extreme.shape)[extreme] for x in (a, b, c)], 1)
        distinct, inverse = np.unique(operands, axis=0, return_inverse=True)
        exact = [_nearest(Fraction(x) * Fraction(y) + Fraction(z)) for x, y, z in distinct.tolist()]
        result[extreme], error[extreme] = np.array(exact)[inverse.ravel()].T
    if rounding == "rm":
        result = np.where(error == 0, _sign_zero(result, product, c, rounding), result)
    return _direct(result, error, rounding)


def divide64(a: Array, b: Array, rounding: str) -> Array:
    quotient = a / b
    if rounding == "rn":
        return quotient
    # Scaled so that the remainder can't underflow.
    (x, x_exponent), (y, y_exponent) = np.frexp(a), np.frexp(b)
    remainder = fma64(-np.ldexp(quotient, y_exponent - x_exponent), y, x, "rn")
    return _direct(quotient, remainder * y, rounding)


def sqrt64(a: Array, rounding: str) -> Array:
    root = np.sqrt(a)
    if rounding == "rn":
        return root
    scaled, exponent = np.frexp(root)
    return _direct(root, fma64(-scaled, scaled, np.ldexp(a, -2 * exponent), "rn"), rounding)
