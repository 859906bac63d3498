"""The benchmark's forward figures as a picture."""

from __future__ import annotations

from pathlib import Path

from matplotlib.figure import Figure

from tools.bench import aims

COLOURS = {"fuser": "#2463c4", "inductor": "#e08a3c"}


def save(results: aims.Results, path: Path) -> None:
    figure = Figure(figsize=(10, 1.4 + 0.24 * len(results)), layout="constrained")
    figure.suptitle("Forward pass in bfloat16 for sm_90: simulated counts, not timings. Less is better.")
    traffic, instructions = figure.subplots(1, 2, sharey=True)
    for k, compiler in enumerate(aims.compilers(results)):
        totals = [aims.Totals.of(result, compiler, "forward") for result in results.values()]
        ideals = [result["ideal_bytes"]["forward"] for result in results.values()]
        rows = [row + 0.4 * k - 0.2 for row in range(len(results))]
        for axes, counter in (traffic, "memory_bytes"), (instructions, "instructions"):
            lengths = [own.total(counter) / ideal for own, ideal in zip(totals, ideals)]
            axes.barh(rows, lengths, 0.38, color=COLOURS[compiler], label=compiler)
    traffic.set_yticks(range(len(results)), list(results))
    traffic.set(xlabel="modelled traffic ÷ ideal bytes", ylim=(len(results) - 0.4, -0.6))
    traffic.axvline(1, color="black", linewidth=0.8)
    instructions.set(xlabel="instructions ÷ ideal bytes")
    instructions.legend(frameon=False)
    figure.savefig(path, dpi=90)
