"""From a fusion and the sizes of a call to kernels. Calls that get the same schedule share them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from fuser.cache.specialize import Factors, Specializer, quotient_of
from fuser.debug.dump import dump
from fuser.debug.trace import scope
from fuser.errors import ScheduleError
from fuser.ir.fusion import Fusion
from fuser.ir.index import Expr
from fuser.ir.launch import Binary, Launch, LaunchSpec
from fuser.ir.program import Sizes
from fuser.ir.subnormals import keeping_subnormals
from fuser.options import Options
from fuser.schedule.neighbours import neighbours
from fuser.schedule.problem import Heuristic, Problem, Traits, launch_sizes
from fuser.schedule.schedule import Schedule
from fuser.targets.cuda.target import Generated, Generator


@dataclass(eq=False)
class Variant:
    """One schedule of a fusion, as the kernels of its launches. `binaries` is empty until compiled."""

    generator: Generator
    scheduler: str
    fusion: Fusion
    generated: list[Generated]
    requirements: list[tuple[Expr, Expr, str]]
    binaries: list[Binary] = field(default_factory=list)
    error: Exception | None = None

    @classmethod
    @keeping_subnormals()
    def of(cls, schedule: Schedule, scheduler: str, dtype: torch.dtype, generator: Generator) -> Variant:
        generated = generator.generate(schedule, scheduler.replace(" ", "_").replace("-", "_"), dtype)
        return cls(generator, scheduler, schedule.flow.fusion, generated, schedule.flow.axes.requirements)


@dataclass(frozen=True)
class SizedVariant:
    variant: Variant
    sizes: Sizes
    heuristic: Heuristic | None = None
    alternatives: Sequence[Callable[[], SizedVariant]] = ()  # for the autotuner

    def specs(self) -> list[LaunchSpec]:
        for needed, available, axis in self.variant.requirements:
            if (length := needed.evaluate(self.sizes)) > (room := available.evaluate(self.sizes)):
                raise ScheduleError(f"axis {axis} was widened to {room}, and needs {length}")
        return [self.variant.generator.launch_spec(g.kernel, self.sizes) for g in self.variant.generated]

    def prepare(self, device: torch.device) -> Launch:
        """A function of the fusion's arguments that allocates scratch and launches."""
        variant = self.variant
        launches = [variant.generator.target.prepare(*pair) for pair in zip(variant.binaries, self.specs())]
        kernels = [generated.kernel for generated in variant.generated]
        scratch = [buffer for kernel in kernels for buffer in kernel.scratch]
        order: list[Any] = [*variant.fusion.arguments, *scratch]
        picks = [[order.index(buffer.argument or buffer) for buffer in kernel.buffers] for kernel in kernels]
        if picks == [list(range(len(variant.fusion.arguments)))]:
            return launches[0]
        shapes = [(buffer.size.evaluate(self.sizes), buffer.dtype) for buffer in scratch]

        def launch(*args: Any) -> None:
            # Scratch belongs to the call: a kept counter would break under streams and CUDA graphs.
            given = [*args, *(torch.empty(count, dtype=dtype, device=device) for count, dtype in shapes)]
            for run, positions in zip(launches, picks):
                run(*(given[position] for position in positions))

        return launch


@keeping_subnormals()
def compile_variants(variants: Sequence[Variant]) -> None:
    """Compile those that are new, all at once. A failure is left in its variant."""
    pending = [variant for variant in dict.fromkeys(variants) if not variant.binaries and not variant.error]
    for generator in dict.fromkeys(variant.generator for variant in pending):
        own = [variant for variant in pending if variant.generator is generator]
        results = iter(generator.target.compile([g.source for variant in own for g in variant.generated]))
        for variant in own:
            outcomes = [next(results) for _ in variant.generated]
            variant.error = next((outcome for outcome in outcomes if isinstance(outcome, Exception)), None)
            variant.binaries = [outcome for outcome in outcomes if isinstance(outcome, Binary)]


class KernelCache:
    """For one fusion, which all identical layers of a graph share."""

    def __init__(self, fusion: Fusion, generator: Generator, options: Options) -> None:
        self.fusion, self.generator, self.options = fusion, generator, options
        self.specializer = Specializer(fusion)
        self._traits: dict[tuple, Traits] = {}
        self._variants: dict[tuple, Variant] = {}

    def find(self, sizes: Sizes, alignments: tuple[int, ...]) -> SizedVariant:
        factors = self.specializer.factors(sizes)
        sizes = sizes | {
            quotient_of(variable, factor): sizes[variable] // factor for variable, factor in factors
        }
        heuristic = self.generator.choose(Problem(self._specialized(factors, alignments), sizes))
        sized = partial(self._sized, factors, alignments, sizes)
        others = neighbours(heuristic) if self.options.mode.startswith("max-autotune") else []
        return replace(sized(heuristic), alternatives=[partial(sized, other) for other in others])

    def _sized(
        self, factors: Factors, alignments: tuple[int, ...], sizes: Sizes, heuristic: Heuristic
    ) -> SizedVariant:
        key = (factors, alignments, self.specializer.index_dtype(sizes), heuristic)
        if key not in self._variants:
            if self._variants:
                dump(
                    self.options,
                    "recompiles",
                    heuristic.name,
                    lambda: _cause(next(reversed(self._variants)), key),
                )
            self._variants[key] = self._generate(self._specialized(factors, alignments), heuristic, key[2])
        return SizedVariant(self._variants[key], sizes | dict(launch_sizes(heuristic)), heuristic)

    def _specialized(self, factors: Factors, alignments: tuple[int, ...]) -> Traits:
        if (factors, alignments) not in self._traits:
            multiples = {
                variable: quotient_of(variable, factor).expr * factor for variable, factor in factors
            }
            self._traits[factors, alignments] = Traits(self.fusion.specialized(multiples, alignments))
        return self._traits[factors, alignments]

    @keeping_subnormals()
    def _generate(self, traits: Traits, heuristic: Heuristic, index_dtype: torch.dtype) -> Variant:
        with scope("schedule", scheduler=heuristic.name):
            schedule = heuristic.apply(traits)
        dump(self.options, "schedule", heuristic.name, lambda: f"{heuristic}\n{schedule}")
        return Variant.of(schedule, heuristic.name, index_dtype, self.generator)


def _cause(old: tuple, new: tuple) -> str:
    aspects = ("the sizes that are multiples", "the alignments", "the index type", "the schedule")
    return "\n".join(f"{what} changed from {a} to {b}" for what, a, b in zip(aspects, old, new) if a != b)
