"""Integer and bit instructions against the ISA's definitions, written with Python's unbounded integers."""

import itertools
import random

import pytest

from .instruction import evaluate

TYPES = ["s16", "u16", "s32", "u32", "s64", "u64"]
AMOUNTS = [0, 1, 7, 15, 16, 31, 32, 33, 63, 64, 65, 255, 256, 260, 2**31, 2**32 - 1]


def edges(type_):
    bits = int(type_[1:])
    rng = random.Random(bits)
    patterns = [0, 1, 2, 7, -1, -2, -7, 2 ** (bits - 1), 2 ** (bits - 1) - 1, 2 ** (bits // 2)]
    return [as_type(pattern, type_) for pattern in patterns + [rng.getrandbits(bits) for _ in range(4)]]


def as_type(value, type_):
    bits = int(type_[1:])
    value %= 2**bits
    return value - 2**bits if type_[0] == "s" and value >> bits - 1 else value


def check(text, definition, bits, *domains):
    cases = [case for case in itertools.product(*domains) if definition(*case) is not None]
    for case, result in zip(cases, evaluate(text, cases)):
        assert result == definition(*case) % 2**bits, (text, case)


def truncated(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


BINARY = {
    "add": lambda a, b, n: a + b,
    "sub": lambda a, b, n: a - b,
    "mul.lo": lambda a, b, n: a * b,
    "mul.hi": lambda a, b, n: a * b >> n,
    "div": lambda a, b, n: truncated(a, b) if b else None,
    "rem": lambda a, b, n: a - b * truncated(a, b) if b else None,
    "min": lambda a, b, n: min(a, b),
    "max": lambda a, b, n: max(a, b),
}
COMPARISONS = {"eq": int.__eq__, "ne": int.__ne__, "lt": int.__lt__, "le": int.__le__, "gt": int.__gt__}


@pytest.mark.parametrize("type_", TYPES)
def test_arithmetic(type_):
    n, values = int(type_[1:]), edges(type_)
    x, a, b, c = (f"%{letter}{n}" for letter in "xabc")
    for name, definition in BINARY.items():
        check(f"{name}.{type_} {x}, {a}, {b}", lambda a, b, f=definition: f(a, b, n), n, values, values)
    for name, definition in COMPARISONS.items():
        check(f"setp.{name}.{type_} %xpred, {a}, {b}", definition, 1, values, values)
    check(f"div.{type_} {x}, {a}, 7", lambda a: truncated(a, 7), n, values)
    check(f"mad.lo.{type_} {x}, {a}, {b}, {c}", lambda a, b, c: a * b + c, n, values, values, values)
    check(f"mad.hi.{type_} {x}, {a}, {b}, {c}", lambda a, b, c: (a * b >> n) + c, n, values, values, values)
    check(f"sad.{type_} {x}, {a}, {b}, {c}", lambda a, b, c: abs(a - b) + c, n, values, values, values)
    check(f"shr.{type_} {x}, {a}, %b32", lambda a, b: a >> b, n, values, AMOUNTS)
    check(f"shl.b{n} {x}, {a}, %b32", lambda a, b: a << min(b, n), n, values, AMOUNTS)
    if n < 64:
        check(f"mul.wide.{type_} %x{2 * n}, {a}, {b}", lambda a, b: a * b, 2 * n, values, values)
    if type_[0] == "s":
        check(f"abs.{type_} {x}, {a}", abs, n, values)
        check(f"neg.{type_} {x}, {a}", lambda a: -a, n, values)


@pytest.mark.parametrize("source", ["s8", "u8", *TYPES])
def test_conversions(source):
    a = f"%a{max(int(source[1:]), 16)}"
    for target in ["s8", "u8", *TYPES]:
        n = int(target[1:])
        low, high = (-(2 ** (n - 1)), 2 ** (n - 1) - 1) if target[0] == "s" else (0, 2**n - 1)
        # A destination wider than its type is extended by that type's sign.
        check(f"cvt.{target}.{source} %x64, {a}", lambda v, t=target: as_type(v, t), 64, edges(source))
        if not all(low <= value <= high for value in edges(source)):
            clamp = lambda v, low=low, high=high: min(max(v, low), high)  # noqa: E731
            check(f"cvt.sat.{target}.{source} %x64, {a}", clamp, 64, edges(source))


def extract(a, start, length, type_):
    top, start, length = int(type_[1:]) - 1, start & 255, length & 255
    sign = a >> min(start + length - 1, top) & 1 if type_[0] == "s" and length else 0
    return sum((a >> start + i & 1 if i < length and start + i <= top else sign) << i for i in range(top + 1))


def insert(field, base, start, length):
    mask = 2 ** (length & 255) - 1 << (start & 255)
    return base & ~mask | field << (start & 255) & mask


@pytest.mark.parametrize("n", [32, 64])
def test_bit_fields(n):
    values, x, a = edges(f"u{n}"), f"%x{n}", f"%a{n}"
    for type_ in (f"s{n}", f"u{n}"):
        check(
            f"bfe.{type_} {x}, {a}, %b32, %c32",
            lambda *v, t=type_: extract(*v, t),
            n,
            values,
            AMOUNTS,
            AMOUNTS,
        )
        check(f"bfind.{type_} %x32, {a}", lambda v: max(v, ~v).bit_length() - 1, 32, edges(type_))
    check(f"bfi.b{n} {x}, {a}, %b{n}, %c32, %d32", insert, n, values[-3:], values[-3:], AMOUNTS, AMOUNTS)
    check(f"bfind.shiftamt.u{n} %x32, {a}", lambda v: n - v.bit_length() if v else -1, 32, values)
    check(f"popc.b{n} %x32, {a}", int.bit_count, 32, values)
    check(f"clz.b{n} %x32, {a}", lambda v: n - v.bit_length(), 32, values)
    check(f"brev.b{n} {x}, {a}", lambda v: int(f"{v:0{n}b}"[::-1], 2), n, values)
    check(f"not.b{n} {x}, {a}", lambda v: ~v, n, values)
    check(f"cnot.b{n} {x}, {a}", lambda v: v == 0, n, values)


def permute(a, b, selectors):
    def byte(selector):
        value = (b << 32 | a) >> 8 * (selector & 7) & 255
        return 255 * (value >> 7) if selector & 8 else value

    return sum(byte(selectors >> 4 * i) << 8 * i for i in range(4))


def part(value, index, type_):
    return as_type(value >> index * int(type_[1:]), type_)


U32, S32 = edges("u32"), edges("s32")
WORDS = {
    "add.sat.s32": (lambda a, b: min(max(a + b, -(2**31)), 2**31 - 1), S32, S32),
    "max.relu.s32": (lambda a, b: max(a, b, 0), S32, S32),
    "mul24.lo.s32": (lambda a, b: as_type(a, "s24") * as_type(b, "s24"), S32, S32),
    "mul24.hi.u32": (lambda a, b: as_type(a, "u24") * as_type(b, "u24") >> 16, U32, U32),
    "min.s16x2": (
        lambda *v: sum(min(part(x, i, "s16") for x in v) % 2**16 << 16 * i for i in (0, 1)),
        U32,
        U32,
    ),
    "dp4a.s32.u32": (
        lambda a, b, c: c + sum(part(a, i, "s8") * part(b, i, "u8") for i in range(4)),
        *[U32] * 3,
    ),
    "dp2a.hi.u32.s32": (
        lambda a, b, c: c + sum(part(a, i, "u16") * part(b, 2 + i, "s8") for i in (0, 1)),
        *[U32] * 3,
    ),
    "shf.l.wrap.b32": (lambda a, b, c: (b << 32 | a) << c % 32 >> 32, U32, U32, AMOUNTS),
    "shf.l.clamp.b32": (lambda a, b, c: (b << 32 | a) << min(c, 32) >> 32, U32, U32, AMOUNTS),
    "shf.r.wrap.b32": (lambda a, b, c: (b << 32 | a) >> c % 32, U32, U32, AMOUNTS),
    "shf.r.clamp.b32": (lambda a, b, c: (b << 32 | a) >> min(c, 32), U32, U32, AMOUNTS),
    "prmt.b32": (permute, U32, U32, U32),
    "prmt.b32.f4e": (lambda a, b, c: (b << 32 | a) >> 8 * (c % 4), U32, U32, range(5)),
    "prmt.b32.rc8": (lambda a, b, c: part(a, c % 4, "u8") * 0x01010101, U32, U32, range(5)),
    "bmsk.clamp.b32": (lambda a, b: 2 ** min(b, 32) - 1 << min(a, 32), AMOUNTS, AMOUNTS),
    "szext.wrap.s32": (lambda a, b: as_type(a, f"s{b % 32}") if b % 32 else 0, S32, AMOUNTS),
    "slct.b32.s32": (lambda a, b, c: a if c >= 0 else b, U32, U32, S32),
    "set.lt.u32.s32": (lambda a, b: -(a < b), S32, S32),
    "set.hs.f32.u32": (lambda a, b: 0x3F800000 * (a >= b), U32, U32),
    "cvt.pack.sat.u16.s32": (lambda a, b: min(max(a, 0), 65535) << 16 | min(max(b, 0), 65535), S32, S32),
}


@pytest.mark.parametrize("opcode", WORDS)
def test_word_instructions(opcode):
    definition, *domains = WORDS[opcode]
    check(f"{opcode} %x32, " + ", ".join(f"%{x}32" for x in "abc"[: len(domains)]), definition, 32, *domains)


@pytest.mark.parametrize(
    "function", [lambda a, b, c: a & b | c, lambda a, b, c: a ^ b ^ c, lambda a, b, c: ~a & (b | ~c)]
)
def test_lop3(function):
    check(f"lop3.b32 %x32, %a32, %b32, %c32, {function(0xF0, 0xCC, 0xAA) & 255}", function, 32, U32, U32, U32)


@pytest.mark.parametrize(
    ("first", "second", "definition"),
    [
        ("add.cc.u32 l, l, m", "addc.u32 h, h, n", lambda a, b: a + b),
        ("sub.cc.u32 l, l, m", "subc.u32 h, h, n", lambda a, b: a - b),
        ("mad.lo.cc.u32 l, m, n, l", "madc.hi.u32 h, m, n, h", lambda a, b: a + (b >> 32) * (b % 2**32)),
    ],
)
def test_carry_chains(first, second, definition):
    text = f""".reg .b32 l, h, m, n; mov.b64 {{l, h}}, %a64; mov.b64 {{m, n}}, %b64;
    {first}; {second}; mov.b64 %x64, {{l, h}}"""
    check(text, definition, 64, edges("u64"), edges("u64"))


def test_predicates():
    cases = list(itertools.product([1, 2], [1, 2], [0, 1]))
    results = evaluate("setp.lt.and.s32 %xpred|%ypred, %a32, %b32, !%cpred", cases)
    assert results == [(a < b and not c, a >= b and not c) for a, b, c in cases]
    check("mov.b32 %x32, 5; @!%bpred add.s32 %x32, %a32, 1", lambda a, p: 5 if p else a + 1, 32, U32, [0, 1])


def test_registers_in_braces_shadow_outer_ones():
    inner = "{ .reg .b32 r; mov.b32 r, %a32; shl.b32 %x32, r, 1; }"
    text = f".reg .b32 r; mov.b32 r, 1; {inner} add.s32 %x32, %x32, r"
    check(text, lambda a: 2 * a + 1, 32, U32)
