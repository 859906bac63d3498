"""What one call costs when there is next to no work, as in a tiny LSTM cell: python -m tools.call_overhead

It runs on the CPU, on one thread. Contenders take turns, and each figure is its best round.
"""

from __future__ import annotations

import argparse
import sys
import timeit
from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType
from typing import Any

import torch

import fuser
from fuser.report.text import table
from tools.workloads import WORKLOADS, lstm_cell

OPTIONS = {"target": "auto", "fallback": False}
AIMS = {"torch.compile": 1.0, "fuser.jit": 0.5}  # the most, as a share of Inductor's time


def _doing_nothing(graph: torch.fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
    results = [torch.empty(0), torch.empty(0)]
    return lambda *inputs: results


CONTENDERS: dict[str, Callable[[Any], Any]] = {
    "eager": lambda function: function,
    "Inductor": torch.compile,
    "torch.compile": partial(torch.compile, backend="fuser", options=OPTIONS),
    "fuser.jit": partial(fuser.jit, **OPTIONS),
    "Dynamo alone": partial(torch.compile, backend=_doing_nothing),
}


def microseconds(names: Sequence[str], rounds: int, calls: int) -> dict[str, float]:
    inputs = WORKLOADS["lstm_cell"].recipe(torch.randn, 1, 16)
    runs = {}
    for name in names:
        # A copy for each, or Dynamo would search the others' entries at every call.
        function = CONTENDERS[name](FunctionType(lstm_cell.__code__.replace(), lstm_cell.__globals__))
        runs[name] = partial(function, *inputs)
        with fuser.profile() as seen:
            result = runs[name]()
        assert len(seen.launches) == (name in AIMS)
        if name != "Dynamo alone":
            torch.testing.assert_close(result, lstm_cell(*inputs))
    times = [{name: timeit.timeit(run, number=calls) for name, run in runs.items()} for _ in range(rounds)]
    return {name: min(each[name] for each in times) / calls * 1e6 for name in names}


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 1 if an aim is missed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--calls", type=int, default=50, help="in a round")
    settings = parser.parse_args(arguments)
    torch.set_num_threads(1)
    times = microseconds(list(CONTENDERS), settings.rounds, settings.calls)
    rows = [[name, time, time / times["Inductor"], AIMS.get(name)] for name, time in times.items()]
    print(table([["", "µs a call", "of Inductor's", "aim"], *rows]))
    return int(any(times[name] > aim * times["Inductor"] for name, aim in AIMS.items()))


if __name__ == "__main__":
    sys.exit(main())
