"""The benchmark's tables, and the aims that a kernel near the speed of light has to meet."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fuser.gpu import KIB
from fuser.report.text import table
from tools.workloads import WORKLOADS

MAX_LAUNCHES = {"forward": 26, "backward": 16}  # of kernels
MAX_OVER_IDEAL, MAX_OVER_INDUCTOR, MIN_COALESCING = 1.1, 1.05, 0.85
MAX_CONFLICTS, MAX_INSTRUCTIONS_PER_BYTE = 0.05, 8

# For each workload: "ideal_bytes" by phase, and the Figures of "fuser" and perhaps of "inductor".
Results = Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True)
class Totals:
    """One compiler's launches in one phase: `counted` in the simulator, `described` at the "gpu" size."""

    counted: Sequence[Mapping[str, Any]]
    described: Sequence[Mapping[str, Any]]

    @classmethod
    def of(cls, result: Mapping[str, Any], compiler: str, *phases: str) -> Totals:
        return cls(
            *([k for phase in phases for k in result[compiler][phase][size]] for size in ("cpu", "gpu"))
        )

    @property
    def memsets(self) -> int:
        return sum(launch.get("memsets", 0) for launch in self.described)

    def total(self, counter: str) -> int:
        return sum(launch[counter] for launch in self.counted)

    def ratio(self, counter: str, to: str) -> float:
        return self.total(counter) / max(self.total(to), 1)

    def most(self, figure: str) -> int:
        return max(launch[figure] for launch in self.described)

    def mean(self, figure: str) -> float:
        """Weighted by the size of each launch's tensors."""
        weights = [launch["tensor_bytes"] for launch in self.described]
        return sum(launch[figure] * weight for launch, weight in zip(self.described, weights)) / sum(weights)

    def cells(self, ideal_bytes: int) -> dict[str, str]:
        return {
            "launches": f"{len(self.described)}" + f"+{self.memsets}" * bool(self.memsets),
            "traffic": f"{self.total('memory_bytes') / ideal_bytes:.2f}",
            "coalescing": f"{self.ratio('requested_bytes', 'sector_bytes'):.2f}",
            "conflicts": f"{self.ratio('bank_conflicts', 'shared_accesses'):.0%}",
            "instr/byte": f"{self.ratio('instructions', 'memory_bytes'):.1f}",
            "registers": f"{self.most('registers')}",
            "spills": f"{self.most('spill_bytes')}",
            "occupancy": f"{self.mean('occupancy'):.0%}",
            "KiB in flight": f"{self.mean('bytes_in_flight') / KIB:.0f}",
        }


def compilers(results: Results) -> list[str]:
    return [name for name in ("fuser", "inductor") if all(name in result for result in results.values())]


def over_inductor(result: Mapping[str, Any], *phases: str) -> float:
    ours, theirs = (Totals.of(result, name, *phases).total("memory_bytes") for name in ("fuser", "inductor"))
    return ours / theirs


def rows(results: Results, phase: str) -> list[list[str]]:
    found, header = [], []
    for name, result in results.items():
        if phase in result["fuser"]:
            sides = [
                Totals.of(result, c, phase).cells(result["ideal_bytes"][phase]) for c in compilers(results)
            ]
            cells = {key: " / ".join(side[key] for side in sides) for key in sides[0]}
            if phase == "backward" and "inductor" in result:
                cells["both passes ÷ Inductor"] = f"{over_inductor(result, 'saving', 'backward'):.2f}"
            header = [phase, *cells]
            found.append([name, *cells.values()])
    return [header, *found] if found else []


def launch_count(results: Results, compiler: str, phase: str, size: str) -> int:
    return sum(len(r[compiler][phase][size]) for r in results.values() if phase in r[compiler])


def stream_operations(results: Results, compiler: str, phase: str) -> int:
    """Kernels and memsets, at the "gpu" size."""
    sides = [Totals.of(result, compiler, phase) for result in results.values() if phase in result[compiler]]
    return sum(len(side.described) + side.memsets for side in sides)


def summary(results: Results) -> Iterator[str]:
    for phase in MAX_LAUNCHES:
        if found := rows(results, phase):
            counts = " / ".join(str(stream_operations(results, c, phase)) for c in compilers(results))
            yield f"{table(found)}\n{counts} {phase} launches in all, memsets included\n"


def misses(results: Results) -> Iterator[str]:
    for phase, limit in MAX_LAUNCHES.items():
        for size in "cpu", "gpu":
            if (count := launch_count(results, "fuser", phase, size)) > limit:
                yield f'{count} {phase} launches at the "{size}" size, over {limit}'
    for name, result in results.items():
        for what, figure, low, high in _bounds(name, result):
            if not low <= figure <= high:
                yield f"{name}: {what} is {figure:.3g}, " + (
                    f"over {high}" if figure > high else f"under {low}"
                )


def _bounds(name: str, result: Mapping[str, Any]) -> Iterator[tuple[str, float, float, float]]:
    forward, limits = Totals.of(result, "fuser", "forward"), WORKLOADS[name]
    yield (
        "traffic over ideal",
        forward.total("memory_bytes") / result["ideal_bytes"]["forward"],
        0,
        MAX_OVER_IDEAL,
    )
    yield "coalescing", forward.ratio("requested_bytes", "sector_bytes"), MIN_COALESCING, float("inf")
    yield "bank conflicts' share", forward.ratio("bank_conflicts", "shared_accesses"), 0, MAX_CONFLICTS
    yield "instructions per byte", forward.ratio("instructions", "memory_bytes"), 0, MAX_INSTRUCTIONS_PER_BYTE
    for phase in result["fuser"]:
        totals, most = (
            Totals.of(result, "fuser", phase),
            limits.backward if phase == "backward" else limits.kernels,
        )
        yield f"{phase} spilled bytes", totals.most("spill_bytes"), 0, 0
        yield f"{phase} launches", max(len(totals.counted), len(totals.described)), 0, most
    if "inductor" in result:
        yield "forward traffic over Inductor's", over_inductor(result, "forward"), 0, MAX_OVER_INDUCTOR
        if limits.backward:
            both = over_inductor(result, "saving", "backward")
            yield "both passes' traffic over Inductor's", both, 0, MAX_OVER_INDUCTOR
