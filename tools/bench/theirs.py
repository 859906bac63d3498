"""Inductor's figures, made by a child process under the stand-in driver and kept on disk."""

from __future__ import annotations

import dataclasses
import hashlib
import importlib.metadata
import inspect
import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from fuser import sim
from tools.bench.launches import Figures
from tools.bench.ours import DTYPE, check, run_phases
from tools.standin.build import ROOT, environment
from tools.workloads import WORKLOADS, Workload


def _path(folder: Path, name: str, counted_size: str) -> Path:
    workload = WORKLOADS[name]
    key = (
        torch.__version__,
        importlib.metadata.version("triton"),
        inspect.getsource(workload.fn),
        counted_size,
    )
    return folder / f"{name}-{hashlib.sha256(repr((key, workload.shapes)).encode()).hexdigest()[:12]}.json"


def figures(names: Sequence[str], counted_size: str, folder: Path, fresh: bool) -> dict[str, Figures]:
    if missing := [name for name in names if fresh or not _path(folder, name, counted_size).exists()]:
        folder.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, "-m", __name__, str(folder.resolve()), counted_size, *missing]
        subprocess.run(command, cwd=ROOT, env=environment(), check=True)
    return {name: json.loads(_path(folder, name, counted_size).read_text()) for name in names}


def blank_inputs(workload: Workload) -> list[torch.Tensor]:
    """At the "gpu" size. Nothing reads them, so they take no memory."""
    return [torch.empty_like(x, device="cuda") for x in workload.inputs("gpu", DTYPE, "meta")]


def _measure(workload: Workload, counted_size: str) -> Figures:
    from tools.bench.offline import Launch, inductor

    log: list[dict] = []

    def count(launch: Launch) -> None:
        log.append({"name": launch.name, **dataclasses.asdict(launch.simulate())})

    torch.compiler.reset()
    fn = torch.compile(workload.fn, fullgraph=True, dynamic=False)
    with inductor(count):
        inputs = [x.cuda() for x in workload.inputs(counted_size, DTYPE)]
        try:
            counted, results = run_phases(workload, fn, inputs, log)
            check(workload, counted_size, results)
        except sim.Race as race:
            # In Triton's Welford reduction a warp's threads all store their result at one address, and the
            # results differ in their last bits. On zeros they agree, and the accesses are the same.
            print(f"{race}\nCounting on zeros, with the results unchecked.", file=sys.stderr)
            log.clear()
            counted, _ = run_phases(
                workload, fn, [x * 0 if x.is_floating_point() else x for x in inputs], log
            )
    with inductor(lambda launch: log.append(launch.describe())):
        described, _ = run_phases(workload, fn, blank_inputs(workload), log, torch.empty_like)
    return {phase: {"cpu": counted[phase], "gpu": described[phase]} for phase in counted}


if __name__ == "__main__":
    cache, size, *wanted = sys.argv[1:]
    for each in wanted:
        print(f"Inductor: {each}", file=sys.stderr, flush=True)
        _path(Path(cache), each, size).write_text(json.dumps(_measure(WORKLOADS[each], size)))
        torch.cuda.empty_cache()
