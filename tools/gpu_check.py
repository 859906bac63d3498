"""Everything that only a GPU can tell, in one command: python tools/gpu_check.py

It runs from a plain checkout, and needs only torch, cuda-bindings, numpy and networkx. The parts:

  correct   every workload, forward and backward, in three dtypes, against eager in a wider type
  sanitize  the same kernels under each tool of compute-sanitizer
  time      memory-bound workloads beside eager, Inductor and a device copy
  matmul    generated products beside cuBLAS, Inductor and torch's int4 product
  shared    static against dynamic shared memory, where both fit

Whatever is timed is first checked at that size. Without a GPU, `--device cpu --size check` runs the same
logic in the simulator, where the timings mean nothing.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import shutil
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

if not __package__:
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

import torch

from tools.checks.tables import label, summary
from tools.checks.workers import SERVER, Record, Worker, drain
from tools.workloads import INT4_SHAPES, SIZES, WORKLOADS

# Each part's share of the time. What one doesn't use goes to those after it.
PARTS = {"correct": 2, "sanitize": 3, "time": 5, "matmul": 5, "shared": 1}
DTYPES = ("float32", "float16", "bfloat16")
RIVALS = ("eager", "inductor", "cublas", "int4pack")
SANITIZERS = ("memcheck", "racecheck", "synccheck", "initcheck")
SHARING = ("sum_outer", "softmax", "layer_norm", "group_norm_silu", "transpose_add")
GPU_BYTES_PER_WORKER = 12 << 30
# The sanitizer's lines that are findings, not its banner or its totals.
_FINDING = re.compile(r"^={9} (?!COMPUTE-SANITIZER|\w+ SUMMARY: 0 )(\S.*)", re.MULTILINE)


class Check:
    def __init__(self, settings: argparse.Namespace) -> None:
        self.settings, self.part, self.deadline = settings, "", 0.0
        self.products = [name for name in settings.workloads if WORKLOADS[name].family == "matmul"]
        # The workers have the cores, so Inductor needs no pool of its own in each.
        environment = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}
        self.workers = [Worker(environment=environment) for _ in range(settings.workers)]
        self.records: list[Record] = []
        self.saving = threading.Lock()
        self.machine = {"torch": torch.__version__, "device": "the simulator", "is_gpu": False}
        if settings.device == "cuda":
            name = torch.cuda.get_device_name()
            self.machine |= {"device": name, "is_gpu": not name.startswith("Stand-in")}

    def run(self) -> None:
        parts = [part for part in PARTS if part in self.settings.parts]
        end = time.monotonic() + self.settings.minutes * 60 - 20  # closing takes a moment
        try:
            for k, self.part in enumerate(parts):
                share = PARTS[self.part] / sum(PARTS[part] for part in parts[k:])
                self.deadline = time.monotonic() + share * (end - time.monotonic())
                getattr(self, self.part)()
        finally:
            with ThreadPoolExecutor(len(self.workers)) as pool:
                list(pool.map(Worker.close, self.workers))

    def record(self, result: Record) -> None:
        result["part"] = self.part
        with self.saving:  # after each case, so that a run that is cut short leaves its results
            self.records.append(result)
            text = json.dumps({"machine": self.machine, "cases": self.records}, indent=1)
            (self.settings.out / "gpu_check.json").write_text(text)
            if self.settings.verbose:
                print(self.part, label(result), result.get("dtype", ""), result["status"], flush=True)

    def cases(self, action: str, names: Sequence[str], **details: object) -> list[Record]:
        """One for each workload, and another with the backward pass for those that are trained."""
        common = {"action": action, "device": self.settings.device, "dtype": "bfloat16", **details}
        return [
            {**common, "name": name, "training": training}
            for name in names
            for training in (False, True)[: 1 + bool(WORKLOADS[name].backward)]
            if name not in self.products or common["dtype"] != "float32"
        ]

    def in_parallel(self, cases: Sequence[Record]) -> None:
        work = partial(drain, cases=iter(cases), deadline=self.deadline, record=self.record)
        with ThreadPoolExecutor(len(self.workers)) as pool:
            list(pool.map(work, self.workers))

    def alone(self, cases: Sequence[Record]) -> None:
        drain(self.workers[0], iter(cases), self.deadline, self.record)

    def check_then_time(self, cases: Sequence[Record]) -> None:
        """Checking compiles on every core. Timing then has the device to itself, and warm caches."""
        if not any(record["action"] == "time_copy" for record in self.records):
            self.alone([{"action": "time_copy", "device": self.settings.device, "size": self.settings.size}])
        start, end = len(self.records), self.deadline
        self.deadline -= 0.4 * (end - time.monotonic())
        self.in_parallel([case | {"action": "compare"} for case in cases])
        self.deadline = end
        right = {label(record) for record in self.records[start:] if record["status"] == "passed"}
        self.alone([case for case in cases if label(case) in right])

    def correct(self) -> None:
        names, dtypes = self.settings.workloads, self.settings.dtypes
        self.in_parallel([case for dtype in dtypes for case in self.cases("compare", names, dtype=dtype)])

    def sanitize(self) -> None:
        folders = [*os.get_exec_path(), os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")]
        program = shutil.which(self.settings.sanitizer, path=os.pathsep.join(folders))
        if program is None:
            self.record(
                {"action": "launch", "status": "skipped", "problem": "no compute-sanitizer was found"}
            )
            return

        def under(tool: str) -> None:
            flags = ["--tool", tool, "--report-api-errors", "no", "--print-limit", "10"]
            # With torch's allocator, a stray access would land in its pool and go unseen.
            worker = Worker([program, *flags, *SERVER], {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})

            def record(result: Record) -> None:
                if finding := _FINDING.search(result.get("log", "")):
                    result |= {"status": "failed", "problem": finding[1]}
                    worker.close()  # past its print limit, it would be silent about later cases
                self.record(result | {"tool": tool})

            drain(worker, iter(self.cases("launch", self.settings.workloads)), self.deadline, record)
            record({"action": "launch", "name": "at exit", "status": "passed", "log": worker.close()})

        with ThreadPoolExecutor(len(self.workers)) as pool:
            list(pool.map(under, SANITIZERS))

    def against(self, *rivals: str) -> Record:
        return {"size": self.settings.size, "against": [r for r in rivals if r in self.settings.against]}

    def time(self) -> None:
        names = [name for name in self.settings.workloads if name not in self.products]
        self.check_then_time(self.cases("time", names, **self.against("eager", "inductor")))

    def matmul(self) -> None:
        cases = []
        for name in self.products:
            cases += self.cases("time", [name], **self.against(*RIVALS[: 3 + (name == "int4_linear")]))
        if "int4_linear" in self.products:
            shapes = INT4_SHAPES if self.settings.size == "gpu" else [(1, 256, 512)]
            for shape in shapes:
                details = {"dtype": "float16", "shape": shape, **self.against(*RIVALS)}
                cases += self.cases("time", ["int4_linear"], **details)
        self.check_then_time(cases)

    def shared(self) -> None:
        names = [name for name in self.settings.workloads if name in (*SHARING, *self.products)]
        self.alone(
            [c for c in self.cases("time_shared", names, size=self.settings.size) if not c["training"]]
        )


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for flag, choices in ("parts", PARTS), ("workloads", WORKLOADS), ("dtypes", DTYPES), ("against", RIVALS):
        names = list(choices)
        parser.add_argument(
            f"--{flag}", nargs="+", choices=names, default=names, metavar="NAME", help=" ".join(names)
        )
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu is the simulator")
    parser.add_argument("--size", choices=SIZES, default="gpu", help="of what is timed")
    parser.add_argument("--minutes", type=float, default=8, help="cases that don't fit are left unfinished")
    parser.add_argument("--workers", type=int, default=0, help="by default, what cores and memory allow")
    parser.add_argument("--sanitizer", default="compute-sanitizer", help="its name or path")
    parser.add_argument("--out", type=Path, default=Path("results"), help="the folder for gpu_check.json")
    parser.add_argument("--verbose", action="store_true", help="print each case as it ends")
    settings = parser.parse_args(arguments)
    if settings.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU. To try the check in the simulator, add --device cpu --size check")
    if settings.workers < 1:
        settings.workers = max(len(os.sched_getaffinity(0)) // 2, 1)
        if settings.device == "cuda":
            fitting = torch.cuda.get_device_properties(0).total_memory // GPU_BYTES_PER_WORKER
            settings.workers = max(min(settings.workers, fitting), 1)
    return settings


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 1 if a case failed or was left unfinished. A missed aim is reported, and is no failure."""
    check = Check(parse(arguments))
    check.settings.out.mkdir(parents=True, exist_ok=True)
    check.run()
    print("\n".join(summary(check.records)))
    print("On {device}, with torch {torch}.".format(**check.machine), end=" ")
    print("That is no GPU, so the timings mean nothing. " * (not check.machine["is_gpu"]), end="")
    print(f"Every figure and log is in {check.settings.out / 'gpu_check.json'}.")
    return int(any(record["status"] in ("failed", "unfinished") for record in check.records))


if __name__ == "__main__":
    sys.exit(main())
