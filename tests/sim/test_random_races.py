"""The race detector keeps only a few accesses for each address. Compare it with one that keeps them all."""

import itertools
import random

import pytest
import torch

from fuser import sim
from fuser.sim import launcher

from .instruction import kernel

BLOCKS, THREADS, BYTES, STEPS = 2, 64, 32, 8
TYPES = {1: "b8", 2: "b16", 4: "b32", 8: "b64"}


def random_program(rng):
    """A list of "block", "warp", or (verb, width, {thread: address})."""
    steps = []
    for _ in range(STEPS):
        width = rng.choice(list(TYPES))
        threads = rng.sample([0, 1, 40, 64, 65], rng.choice([1, 1, 2]))
        access = rng.choice(["ld", "ld", "st"]), width, {t: rng.randrange(0, BYTES, width) for t in threads}
        steps.append(rng.choice([access, access, access, "block", "warp"]))
    return steps


def has_race(steps, space):
    accesses = [
        (index, step[0], thread, {(thread // THREADS * (space == "shared"), a + i) for i in range(step[1])})
        for index, step in enumerate(steps)
        if isinstance(step, tuple)
        for thread, a in step[2].items()
    ]
    for (first, verb, t, touched), (second, other_verb, u, others) in itertools.combinations(accesses, 2):
        between = steps[first:second]
        ordered = t == u or ("block" in between and t // THREADS == u // THREADS)
        ordered |= "warp" in between and t // 32 == u // 32
        if "st" in (verb, other_verb) and touched & others and not ordered:
            return True
    return False


def to_ptx(steps, space):
    lines = [
        f".reg .b32 %i, %t; .reg .b64 %base, %a, %v; .reg .pred %p; .shared .align 8 .b8 s[{2 * THREADS}];",
        f"mov.u32 %t, %tid.x; mad.lo.u32 %i, %ctaid.x, {THREADS}, %t;",
        "mov.u64 %base, s; mad.wide.u32 %a, %t, 2, %base; st.shared.b16 [%a], 0; bar.sync 0;",
        "ld.param.u64 %base, [data];" if space == "global" else "",
    ]
    for index, step in enumerate(steps):
        if isinstance(step, str):
            lines.append("bar.sync 0;" if step == "block" else "bar.warp.sync -1;")
            continue
        verb, width, addresses = step
        lines.append("mov.u64 %a, 0;")
        for order, (thread, address) in enumerate(addresses.items()):
            value = (1 + 2 * index + order) * 0x0101010101010101  # equal values would be excused
            lines.append(f"setp.eq.u32 %p, %i, {thread}; @%p add.u64 %a, %base, {address};")
            lines.append(f"@%p mov.u64 %v, {value};")
        operands = "%v, [%a]" if verb == "ld" else "[%a], %v"
        lines.append(f"setp.ne.u64 %p, %a, 0; @%p {verb}.{space}.{TYPES[width]} {operands};")
    return kernel("\n".join([*lines, "ret;"]), ".param .u64 data")


@pytest.mark.parametrize("batch_threads", [THREADS, BLOCKS * THREADS])
@pytest.mark.parametrize("space", ["shared", "global"])
def test_random_accesses(space, batch_threads, monkeypatch):
    monkeypatch.setattr(launcher, "BATCH_THREADS", batch_threads)
    rng, verdicts = random.Random(0), []
    for _ in range(200):
        steps = random_program(rng)
        try:
            sim.launch(
                to_ptx(steps, space), "k", (BLOCKS,), (THREADS,), [torch.zeros(BYTES, dtype=torch.uint8)]
            )
            verdicts.append(False)
        except sim.Race:
            verdicts.append(True)
        assert verdicts[-1] == has_race(steps, space), steps
    assert 20 < sum(verdicts) < 180
