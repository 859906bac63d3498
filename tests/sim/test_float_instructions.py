"""Floating-point instructions against exact rational arithmetic, bit for bit."""

import itertools
import math
import random
from fractions import Fraction

import pytest

from .instruction import evaluate

INF, NAN = math.inf, math.nan
ROUNDINGS = ["rn", "rz", "rm", "rp"]
FIELDS = {"f64": (11, 52), "f32": (8, 23), "f16": (5, 10), "bf16": (8, 7), "e5m2": (5, 2), "e4m3": (4, 3)}


def width(type_):
    return 1 + sum(FIELDS[type_])


def decode(bits, type_):
    e, m = FIELDS[type_]
    sign, exponent, mantissa = (-1.0) ** (bits >> e + m & 1), bits >> m & 2**e - 1, bits % 2**m
    if exponent == 2**e - 1 and (type_ != "e4m3" or mantissa == 7):
        return NAN if mantissa else sign * INF
    return sign * math.ldexp(mantissa + 2**m * (exponent > 0), max(exponent, 1) - 2 ** (e - 1) + 1 - m)


def encode(value, type_, rounding="rn"):
    """A float or a Fraction to bits. Bit patterns count the representable numbers in order."""
    e, m = FIELDS[type_]
    infinity, lowest = 2**e - 1 << m, 2 - 2 ** (e - 1)
    if value != value:
        return 2 ** (e + m) - 1
    negative = value < 0 or (value == 0 and math.copysign(1, value) < 0)
    if abs(value) == INF:
        return negative << e + m | infinity
    size = abs(Fraction(value))
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent = max(exponent - (size < Fraction(2) ** exponent), lowest) if size else lowest
    away = rounding == ("rm" if negative else "rp")
    to_whole = round if rounding == "rn" else math.ceil if away else math.floor
    bits = (exponent - lowest << m) + to_whole(size / Fraction(2) ** (exponent - m))
    limit = 0x7E if type_ == "e4m3" else infinity if away or rounding == "rn" else infinity - 1
    return negative << e + m | min(bits, limit)


def samples(type_, extra=6):
    e, m = FIELDS[type_]
    one, infinity, rng = 2 ** (e - 1) - 1 << m, 2**e - 1 << m, random.Random(m)
    positive = [0, 1, 2**m - 1, 2**m, one, one + 1, one - 1, one + 3 * 2 ** (m - 1), infinity - 1, infinity]
    near_one = [one + rng.randint(-(4 << m), 4 << m) for _ in range(extra)]
    anywhere = [rng.getrandbits(width(type_)) for _ in range(extra // 2)]
    return (
        [sign << e + m | bits for bits in positive for sign in (0, 1)] + [infinity + 1] + near_one + anywhere
    )


def check(text, definition, source, target, cases, rounding="rn"):
    for case, result in zip(cases, evaluate(text, cases)):
        values = [decode(bits, source) for bits in case]
        expected = definition(*values)
        if target in FIELDS:
            expected, result = (
                repr(decode(bits, target)) for bits in (encode(expected, target, rounding), result)
            )
        assert result == expected, (text, values)


def check_all(opcode, definition, type_, count, rounding="rn"):
    n = width(type_)
    text = f"{opcode}.{type_} %x{n}, " + ", ".join(f"%{letter}{n}" for letter in "abc"[:count])
    cases = list(itertools.product(samples(type_), repeat=count))
    check(text, definition, type_, type_, random.Random(0).sample(cases, min(len(cases), 2500)), rounding)


def fma(a, b, c, rounding):
    if not (math.isfinite(a) and math.isfinite(b)):
        return a * b + c
    if not math.isfinite(c):
        return c
    signs = {math.copysign(1, a) * math.copysign(1, b), math.copysign(1, c)}
    zero = -0.0 if signs == {-1} or (len(signs) == 2 and rounding == "rm") else 0.0
    return Fraction(a) * Fraction(b) + Fraction(c) or zero


def multiply(a, b):
    return Fraction(a) * Fraction(b) if math.isfinite(a) and math.isfinite(b) and a and b else a * b


def divide(a, b):
    if b == 0:
        return a * math.copysign(INF, b)
    return Fraction(a) / Fraction(b) if math.isfinite(a) and math.isfinite(b) and a else a / b


def root(a):
    if not 0 < a < INF:
        return NAN if a < 0 else a
    scaled = int(Fraction(a) * 4**700)
    whole = math.isqrt(scaled)
    return Fraction(2 * whole + (whole**2 != scaled), 2**701)


@pytest.mark.parametrize(
    ("type_", "rounding"), [*itertools.product(["f32", "f64"], ROUNDINGS), ("f16", "rn"), ("bf16", "rn")]
)
def test_rounded_arithmetic(type_, rounding):
    definitions = {
        "add": (2, lambda a, b: fma(a, 1.0, b, rounding)),
        "sub": (2, lambda a, b: fma(a, 1.0, -b, rounding)),
        "mul": (2, multiply),
        "fma": (3, lambda a, b, c: fma(a, b, c, rounding)),
    }
    if width(type_) > 16:
        definitions |= {"div": (2, divide), "rcp": (1, lambda a: divide(1.0, a)), "sqrt": (1, root)}
    for name, (count, definition) in definitions.items():
        check_all(f"{name}.{rounding}", definition, type_, count, rounding)


@pytest.mark.parametrize("type_", ["f32", "f64", "f16", "bf16"])
def test_fma_rounds_once(type_):
    """The product is half a unit of the addend, less a part that float64 is too short to keep beside it."""
    m, n = FIELDS[type_][1], width(type_)
    unit, tiny = Fraction(1, 2**m), Fraction(2) ** (2 - 2 ** (FIELDS[type_][0] - 1))
    triples = [(1 + unit, (1 - unit) * unit / 2, 1 + unit), (1 + unit, 1 - unit, -1)]
    triples += [((1 + unit) * tiny, (1 - unit) * unit / 2, tiny / 2 + tiny * unit)]
    cases = [[encode(value, type_) for value in triple] for triple in triples]
    check(f"fma.rn.{type_} %x{n}, %a{n}, %b{n}, %c{n}", lambda *v: fma(*v, "rn"), type_, type_, cases)


def ordered(function, keep_nan):
    def definition(*values):
        numbers = [value for value in values if value == value]
        if len(numbers) < (len(values) if keep_nan else 1):
            return NAN
        return function(numbers, key=lambda value: (value, math.copysign(1, value)))

    return definition


@pytest.mark.parametrize("type_", ["f32", "f64", "f16", "bf16"])
def test_exact_operations(type_):
    check_all("abs", abs, type_, 1)
    check_all("neg", lambda a: -a, type_, 1)
    for function in (min, max):
        check_all(function.__name__, ordered(function, False), type_, 2)
        if type_ != "f64":
            check_all(function.__name__ + ".NaN", ordered(function, True), type_, 2)
    n, pairs = width(type_), list(itertools.product(samples(type_), repeat=2))
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        for unordered in ("", "u"):

            def holds(a, b, name=name, unordered=unordered):
                return bool(unordered) if a != a or b != b else getattr(a, f"__{name}__")(b)

            check(f"setp.{name}{unordered}.{type_} %xpred, %a{n}, %b{n}", holds, type_, "pred", pairs)


def flush(value):
    return value * 0 if abs(value) < 2**-126 else value


def rounded(value):
    return decode(encode(value, "f32"), "f32")


def test_modifiers():
    check_all("mul.ftz", lambda a, b: flush(rounded(multiply(flush(a), flush(b)))), "f32", 2)
    check_all("add.sat", lambda a, b: min(a + b, 1.0) if a + b > 0 else 0.0, "f32", 2)
    check_all("fma.rn.relu", lambda *v: 0.0 if fma(*v, "rn") <= 0 else fma(*v, "rn"), "f16", 3)
    check_all("max", ordered(max, False), "f32", 3)
    numbers = [(a, b) for a, b in itertools.product(samples("f32"), repeat=2) if a != 0x7F800001]
    check("copysign.f32 %x32, %a32, %b32", lambda a, b: math.copysign(b, a), "f32", "f32", numbers)
    singles = [(bits,) for bits in samples("f32")]
    check("testp.subnormal.f32 %xpred, %a32", lambda a: 0 < abs(a) < 2**-126, "f32", "pred", singles)
    check("testp.finite.f32 %xpred, %a32", math.isfinite, "f32", "pred", singles)


@pytest.mark.parametrize(
    ("opcode", "operands", "expected"),
    [
        ("ex2.approx.f32", [-140.0], 2.0**-140),
        ("ex2.approx.ftz.f32", [-140.0], 0.0),
        ("ex2.approx.f32", [-INF], 0.0),
        ("lg2.approx.f32", [2.0**-140], -140.0),
        ("lg2.approx.ftz.f32", [2.0**-140], -INF),
        ("lg2.approx.f32", [-1.0], NAN),
        ("rsqrt.approx.f32", [-0.0], -INF),
        ("rcp.approx.ftz.f32", [2.0**127], 0.0),
        ("sqrt.approx.f32", [6.25], 2.5),
        ("sin.approx.f32", [-0.0], -0.0),
        ("cos.approx.f32", [INF], NAN),
        ("tanh.approx.f32", [-INF], -1.0),
        ("div.approx.f32", [2.0**127, 2.0**127], 0.0),
        ("div.approx.f32", [INF, 2.0**127], NAN),
        ("div.full.f32", [2.0**127, 2.0**127], 1.0),
    ],
)
def test_special_values_of_approximations(opcode, operands, expected):
    text = f"{opcode} %x32, " + ", ".join(["%a32", "%b32"][: len(operands)])
    check(text, lambda *_: expected, "f32", "f32", [[encode(value, "f32") for value in operands]])


@pytest.mark.parametrize("type_", ["f16", "bf16"])
@pytest.mark.parametrize(("opcode", "count"), [("add.rn", 2), ("fma.rn", 3), ("max.NaN", 2), ("neg", 1)])
def test_packed_operations_treat_each_half_alone(opcode, count, type_):
    rng = random.Random(0)
    low, high = ([rng.choices(samples(type_), k=count) for _ in range(200)] for _ in range(2))
    single = f"{opcode}.{type_} %x16, " + ", ".join(f"%{letter}16" for letter in "abc"[:count])
    packed = f"{opcode}.{type_}x2 %x32, " + ", ".join(f"%{letter}32" for letter in "abc"[:count])
    words = [[a | b << 16 for a, b in zip(*pair)] for pair in zip(low, high)]
    assert evaluate(packed, words) == [
        a | b << 16 for a, b in zip(evaluate(single, low), evaluate(single, high))
    ]


def test_mixed_precision():
    half, single = encode(1.5, "f16"), encode(0.25, "f32")
    assert evaluate("sub.rn.f32.f16 %x32, %a16, %b32", [(half, single)]) == [encode(1.25, "f32")]
    assert evaluate("fma.rn.f32.f16 %x32, %a16, %a16, %b32", [(half, single)]) == [encode(2.5, "f32")]


def boundaries(source, target):
    """Values of `source` at and beside the midpoints between values of the narrower `target`."""
    values = [(decode(bits, target), decode(bits + 1, target)) for bits in samples(target)]
    middles = [encode((a + b) / 2, source) for a, b in values if math.isfinite(a + b)]
    return [(bits,) for bits in samples(source) + [bits + step for bits in middles for step in (-1, 0, 1)]]


@pytest.mark.parametrize(
    ("source", "target"), [("f64", "f32"), ("f64", "f16"), ("f64", "bf16"), ("f32", "f16"), ("f32", "bf16")]
)
def test_conversions_between_floats(source, target):
    wide, narrow = width(source), width(target)
    for rounding in ROUNDINGS:
        text = f"cvt.{rounding}.{target}.{source} %x{narrow}, %a{wide}"
        check(text, lambda a: a, source, target, boundaries(source, target), rounding)
    narrow_values = [(bits,) for bits in samples(target)]
    check(f"cvt.{source}.{target} %x{wide}, %a{narrow}", lambda a: a, target, source, narrow_values)


@pytest.mark.parametrize(("type_", "largest"), [("e4m3", 448.0), ("e5m2", 57344.0)])
def test_eight_bit_floats(type_, largest):
    def clamp(a):
        return math.copysign(largest, a) if abs(a) > largest else a

    text = f"cvt.rn.satfinite.{type_}x2.f32 %x16, %a32, 0f00000000; shr.u16 %x16, %x16, 8"
    check(text, clamp, "f32", type_, boundaries("f32", type_))
    text = f".reg .b32 pair; cvt.rn.f16x2.{type_}x2 pair, %a16; mov.b32 {{%x16, _}}, pair"
    check(text, lambda a: a, type_, "f16", [(bits,) for bits in range(256)])


def test_packed_and_tf32_conversions():
    one, two, tie = encode(1.0, "f32"), encode(-2.0, "f32"), encode(1 + 2**-11, "f32")
    assert evaluate("cvt.rn.bf16x2.f32 %x32, %a32, %b32", [(one, two)]) == [0x3F80_C000]
    assert evaluate("cvt.rn.relu.f16x2.f32 %x32, %a32, %b32", [(one, two)]) == [0x3C00_0000]
    assert evaluate("cvt.rna.tf32.f32 %x32, %a32", [(tie,), (tie - 1,)]) == [one + 2**13, one]
    assert evaluate("cvt.rn.tf32.f32 %x32, %a32", [(tie,), (tie + 1,)]) == [one, one + 2**13]


TO_WHOLE = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}


@pytest.mark.parametrize("type_", ["f16", "f32", "f64"])
@pytest.mark.parametrize("integer", ["s16", "u16", "s32", "u32", "s64", "u64"])
def test_conversions_with_integers(integer, type_):
    n, bits = width(type_), int(integer[1:])
    low, high = (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if integer[0] == "s" else (0, 2**bits - 1)
    near_limits = [encode(v, type_) + step for v in (low - 1, high, 1.5, 2.5, -0.5) for step in (-1, 0, 1)]
    floats = [(pattern,) for pattern in samples(type_) + near_limits]
    odd = [2**k + 2 ** (k - p) + d for k in (14, 30, 62) for p in (11, 24, 53) if k >= p for d in (-1, 0, 1)]
    integers = [v for v in [0, 1, -1, low, high, high - 1, *odd, *(-v for v in odd)] if low <= v <= high]
    for rounding, to_whole in TO_WHOLE.items():

        def saturated(a, to_whole=to_whole):
            if a != a:
                return 2 ** (bits - 1) if 64 in (n, bits) else 0
            return (high if a > high else low if a < low else to_whole(a)) % 2**bits

        check(f"cvt.{rounding}i.{integer}.{type_} %x{bits}, %a{n}", saturated, type_, integer, floats)
        results = evaluate(f"cvt.{rounding}.{type_}.{integer} %x{n}, %a{bits}", [(v,) for v in integers])
        assert results == [encode(value, type_, rounding) for value in integers]


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_rounding_to_whole_floats(rounding):
    def definition(a):
        return math.copysign(TO_WHOLE[rounding](a), a) if math.isfinite(a) else a

    cases = [(bits,) for bits in samples("f32") + [encode(v, "f32") for v in (0.5, -0.5, 1.5, 2.5, -2.5)]]
    check(f"cvt.{rounding}i.f32.f32 %x32, %a32", definition, "f32", "f32", cases)
