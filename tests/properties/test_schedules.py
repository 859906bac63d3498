"""A random schedule of a random fusion is refused with a reason, or matches eager without a fault."""

import contextlib
import random

import pytest
import torch

import fuser
from fuser import lang
from fuser.schedule.stage import BLOCKS, THREADS
from tests.properties.seeds import seeds

REDUCTIONS = {
    "sum": torch.sum,
    "max": torch.amax,
    "min": torch.amin,
    "prod": torch.prod,
    "argmax": torch.argmax,
    "any": torch.any,
    "welford": lambda x, dim: x.var(dim, correction=0) * x.shape[dim],
}
ARITHMETIC = {"add": torch.add, "sub": torch.sub, "mul": torch.mul, "maximum": torch.maximum}


class RandomFusion:
    """Each value is an IR tensor, its float64 reference, and the names of its dimensions."""

    def __init__(self, rng):
        self.rng, self.inputs, self.data = rng, [], []
        self.lengths = {name: rng.choice([2, 3, 4, 5, 8, 12, 16, 33]) for name in "abc"[: rng.randint(1, 3)]}
        self.extents = {
            name: lang.size(name) if rng.random() < 0.2 else n for name, n in self.lengths.items()
        }
        self.values = [self.new_input(list(self.lengths))]
        for _ in range(rng.randint(1, 6)):
            step = rng.choice([self.unary, self.binary, self.binary, self.reduce, self.reduce, self.relayout])
            self.values.append(step(*rng.choice(self.values[-2:])))
        self.outputs = [
            self.values[-1],
            *rng.sample(self.values[1:-1], min(rng.randint(0, 1), len(self.values) - 2)),
        ]

    def new_input(self, dims):
        self.inputs.append(lang.tensor([self.extents[name] for name in dims]))
        self.data.append(torch.randn([self.lengths[name] for name in dims]))
        return self.inputs[-1], self.data[-1].double(), dims

    def unary(self, x, reference, dims):
        return lang.apply("cos", x) + 0.5, reference.cos() + 0.5, dims

    def binary(self, *left):
        fresh = self.rng.random() < 0.5
        names = self.rng.sample(list(self.lengths), self.rng.randint(1, len(self.lengths)))
        right = self.new_input(names) if fresh else self.rng.choice(self.values)
        dims = [name for name in self.lengths if name in left[2] or name in right[2]]
        (a, reference_a), (b, reference_b) = (self.aligned(*side, dims) for side in (left, right))
        op = self.rng.choice(list(ARITHMETIC))
        return lang.apply(op, a, b), ARITHMETIC[op](reference_a, reference_b), dims

    @staticmethod
    def aligned(x, reference, own, dims):
        order = [own.index(name) for name in dims if name in own]
        missing = [k for k, name in enumerate(dims) if name not in own]
        shape = [reference.shape[own.index(name)] if name in own else 1 for name in dims]
        return lang.unsqueeze(lang.permute(x, order), *missing), reference.permute(order).reshape(shape)

    def reduce(self, x, reference, dims):
        if not dims:
            return self.unary(x, reference, dims)
        kind = self.rng.choice(["sum", "sum", *REDUCTIONS])
        reduced = sorted(self.rng.sample(range(len(dims)), self.rng.randint(1, len(dims))))
        kept = [k for k in range(len(dims)) if k not in reduced]
        if kind in ("argmax", "any"):  # on exact data, where rounding can't change the answer
            x, reference, _ = self.new_input(dims)
            x, reference = (
                (x > 1, reference > 1) if kind == "any" else (lang.apply("round", x), reference.round())
            )
        elif kind == "prod":
            step = 1 / reference.numel()  # keeps the product near 1
            x, reference = lang.apply("cos", x) * step + 1, reference.cos() * step + 1
        result = lang.reduce(kind, x, *reduced)
        result = result[1] if kind == "welford" else result.to(torch.float32)
        expected = REDUCTIONS[kind](reference.permute(kept + reduced).flatten(len(kept)), len(kept)).double()
        scale = 1 if kind in ("max", "min", "prod", "any") else expected.numel() / reference.numel()
        return result * scale, expected * scale, [dims[k] for k in kept]

    def relayout(self, x, reference, dims):
        if dims and self.rng.random() < 0.3:
            return lang.flip(x, [0]), reference.flip(0), dims
        order = self.rng.sample(range(len(dims)), len(dims))
        return lang.permute(x, order), reference.permute(order), [dims[k] for k in order]


def transform(rng, s, stage):
    loop = rng.choice(stage.loops)
    kind = rng.choice(["split", "split", "parts", "merge", "reorder"])
    if kind == "split":
        s.split(stage, loop, rng.choice([1, 2, 3, 4, 4, 8, 32, lang.size("tile")]))
    elif kind == "parts":
        s.split(stage, loop, parts=rng.choice([2, 3, 4]))
    elif kind == "merge":
        s.merge(stage, loop, rng.choice(stage.loops))
    else:
        s.reorder(stage, *rng.sample(stage.loops, len(stage.loops)))


def bind(rng, s, stage):
    free = [
        dimension for dimension in (*THREADS, *THREADS[:2], *BLOCKS[:2]) if dimension not in stage.parallel
    ]
    loop = rng.choice(stage.loops)
    if rng.random() < 0.8 and free:
        s.parallelize(stage, loop, rng.choice(free))
    elif loop.extent.high <= 8:
        s.unroll(stage, loop)


def vectorize(rng, s, stage):
    s.vectorize(stage, -1, required=False)


def rfactor(rng, s, stage):
    reduction = rng.choice([other for other in s.stages if other.reduced] or [stage])
    reduced = [loop for loop in reduction.loops if s.flow.reduces(reduction, loop)]
    s.rfactor(reduction, *rng.sample(reduced, len(reduced) // 2))


def move(rng, s, stage):
    memory = rng.choice(["shared", "shared", "shared", "global", "local"])
    if stage.is_store:
        s.cache_write(stage, memory)
    elif stage.reduced or rng.random() < 0.3:
        s.cache_read(stage, memory)
    else:
        s.set_memory(stage, memory)


def rebind_in_shared(rng, s, stage):
    """Let other threads compute a stage than those that read it."""
    s.set_memory(stage, "shared")
    for dimension, loop in stage.parallel.items():
        if dimension in THREADS and rng.random() < 0.7:
            s.serialize(stage, loop)
    with contextlib.suppress(fuser.ScheduleError):
        transform(rng, s, stage)
    free = [dimension for dimension in THREADS if dimension not in stage.parallel]
    if free and stage.serial:
        s.parallelize(stage, stage.serial[-1], rng.choice(free))


def compute_at(rng, s, stage):
    producers = [other for other in s.stages if other in s.flow.upstream([stage])]
    s.compute_at(rng.choice(producers), stage, rng.choice(stage.loops))


def random_schedule(rng, s):
    def attempt(primitive, stage=None):
        stage = stage or rng.choice(s.stages)
        with contextlib.suppress(fuser.ScheduleError):
            if stage.loops:
                primitive(rng, s, stage)

    reference = max(s.stages, key=lambda stage: len(stage.loops) + rng.random())
    for primitive in [transform] * rng.randint(0, 4) + [bind] * rng.randint(0, 4):
        attempt(primitive, reference)
    if rng.random() < 0.9:
        s.transform_like(reference)
    for _ in range(rng.randint(0, 4)):
        attempt(rng.choice([rfactor, move, move, rebind_in_shared, rebind_in_shared, vectorize, transform]))
    if rng.random() < 0.5:
        s.inline(rng.sample(s.stages, rng.randint(0, 1)))
    else:
        for _ in range(rng.randint(0, 4)):
            attempt(compute_at)
        if rng.random() < 0.3:
            s.inline()
    if rng.random() < 0.3:
        attempt(rng.choice([bind, transform, move, rfactor]))


def run_case(seed, target="sim"):
    """The refusal, or None after a run that matched."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    fusion = RandomFusion(rng)
    try:
        s = lang.Schedule(fusion.inputs, [output[0] for output in fusion.outputs])
        random_schedule(rng, s)
        kernel = s.compile(target=target)
        tile = {"tile": rng.randint(1, 6)} if "tile" in kernel.sizes else {}
        with fuser.profile() as profile:
            results = kernel(*fusion.data, **tile)
    except fuser.ScheduleError as refusal:
        return str(refusal)
    assert len(profile.launches) == 1
    for result, (_, expected, _) in zip(results if isinstance(results, tuple) else [results], fusion.outputs):
        torch.testing.assert_close(result.double(), expected, rtol=1e-4, atol=1e-4)
    return None


@pytest.mark.parametrize(
    ("target", "seed"), [*(("sim", seed) for seed in seeds(120)), *(("auto", seed) for seed in seeds(40))]
)
def test_refused_with_a_reason_or_right(target, seed, record_property):
    """The tensors are on the CPU, so "auto" makes native kernels."""
    refusal = run_case(seed, target)
    record_property("refusal", refusal)
    assert refusal is None or any(word in refusal for word in ("axis", "axes", "bytes", "cluster"))


@pytest.mark.parametrize("target", ["sim", "auto"])
def test_most_random_schedules_run(target):
    assert sum(run_case(seed, target) is None for seed in range(30)) >= 15
