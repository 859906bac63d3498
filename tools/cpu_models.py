"""Whole models on the CPU under eager, Inductor and fuser: `python -m tools.cpu_models [--first-call]`.

It needs transformers, and downloads all-MiniLM-L6-v2 (90 MB).
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import accumulate

import torch
from transformers import AutoModel, GPT2Config, GPT2LMHeadModel

from tools.cpu_benchmark import BACKENDS, Run, best_times, compiled, keep_freed_memory, print_row

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def minilm_inference(backend: str, batch: int = 16, tokens: int = 128) -> Run:
    model = compiled(AutoModel.from_pretrained(MINILM).eval(), backend)
    ids = torch.randint(30000, (batch, tokens))
    mask = (torch.arange(tokens) < torch.randint(tokens // 2, tokens + 1, (batch, 1))).long()
    return torch.no_grad()(lambda: model(input_ids=ids, attention_mask=mask).last_hidden_state)


def gpt_training_step(backend: str) -> Run:
    """Four layers of width 256 on 8 x 128 tokens, with dropout. The optimizer is eager's for all."""
    config = GPT2Config(
        vocab_size=4096,
        n_positions=128,
        n_embd=256,
        n_layer=4,
        n_head=4,
        use_cache=False,
        bos_token_id=0,
        eos_token_id=0,
    )
    model = GPT2LMHeadModel(config).train()
    optimizer, ids = torch.optim.AdamW(model.parameters(), 1e-4), torch.randint(4096, (8, 128))
    loss = compiled(lambda: model(input_ids=ids, labels=ids).loss, backend)

    def step() -> None:
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


MODELS: dict[str, Callable[[str], Run]] = {
    "MiniLM, 16 x 128": minilm_inference,
    "MiniLM, 1 x 16": lambda backend: minilm_inference(backend, 1, 16),
    "GPT step": gpt_training_step,
}


def peak_mib(run: Run) -> float:
    """The most that torch's allocator holds during a call, beyond what it held before."""
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as seen:
        run()
    events = [event for event in seen.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns()))) / 2**20


def first_call_seconds(backend: str) -> float:
    """In a new process, with empty caches. The backend "aot_eager" captures and compiles nothing."""
    with tempfile.TemporaryDirectory() as folder:
        caches = dict.fromkeys(("FUSER_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"), folder)
        command = [sys.executable, "-m", "tools.cpu_models", "--time-first-call", backend]
        done = subprocess.run(command, env=os.environ | caches, check=True, capture_output=True, text=True)
    return float(done.stdout.split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-call", action="store_true", help="time MiniLM's first call instead")
    parser.add_argument("--time-first-call", help=argparse.SUPPRESS)
    parser.add_argument("--default-allocator", action="store_true", help="let glibc unmap freed memory")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    if args.time_first_call:
        run, start = minilm_inference(args.time_first_call), time.perf_counter()
        run()
        print(time.perf_counter() - start)
    elif args.first_call:
        for backend in ("aot_eager", "inductor", "fuser"):
            print_row(f"{backend}, seconds", [first_call_seconds(backend)])
    else:
        if not args.default_allocator:
            keep_freed_memory()
        print_row("", [f"{backend} {unit}" for unit in ("ms", "MiB") for backend in BACKENDS])
        for name, make in MODELS.items():
            torch.compiler.reset()
            runs = {backend: torch.manual_seed(0) and make(backend) for backend in BACKENDS}
            print_row(name, [*best_times(runs, args.rounds).values(), *map(peak_mib, runs.values())])


if __name__ == "__main__":
    main()
