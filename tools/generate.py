"""Generates greedily from a pretrained model, in eager and through fuser, and checks that the tokens agree.

    python -m tools.generate [--model distilbert/distilgpt2] [--tokens 20]

It downloads the model. Without a GPU the simulator runs the kernels, unless FUSER_TARGET says otherwise.
"""

from __future__ import annotations

import argparse
import functools
import os
import sys
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import fuser

# The prompt, the first step with a cache, and the first at which the cache's length has changed.
WARM_UP_STEPS = 3


def generate_both_ways(model: Any, prompt: Tensor, tokens: int) -> tuple[Tensor, Tensor, list[Any]]:
    """fuser's tokens, eager's, and a profile of each of fuser's steps."""
    settings = {"max_new_tokens": tokens, "min_new_tokens": tokens, "do_sample": False, "use_cache": True}
    settings["attention_mask"] = torch.ones_like(prompt)
    eager = model.generate(prompt, **settings)
    compiled = torch.compile(model.forward, backend="fuser", options={"fallback": False})
    steps = []

    @functools.wraps(model.forward)  # `generate` reads its signature
    def forward(*args: Any, **kwargs: Any) -> Any:
        with fuser.profile() as seen:
            steps.append(seen)
            return compiled(*args, **kwargs)

    with mock.patch.object(model, "forward", forward):
        return model.generate(prompt, **settings), eager, steps


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--prompt", default="The best way to make a program faster is")
    parser.add_argument("--tokens", type=int, default=20)
    args = parser.parse_args()
    if (device := "cuda" if torch.cuda.is_available() else "cpu") == "cpu":
        os.environ.setdefault("FUSER_TARGET", "sim")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model).to(device).eval()
    prompt = tokenizer(args.prompt, return_tensors="pt").input_ids.to(device)
    ours, eager, steps = generate_both_ways(model, prompt, args.tokens)
    print(f"fuser: {tokenizer.decode(ours[0])!r}\neager: {tokenizer.decode(eager[0])!r}")
    print("launches at each step:", [len(step.launches) for step in steps])
    print("new kernels at each step:", new := [step.compiles + step.disk_hits for step in steps])
    return int(not torch.equal(ours, eager) or sum(map(bool, new[WARM_UP_STEPS:])) > len(steps) // 4)


if __name__ == "__main__":
    sys.exit(main())
