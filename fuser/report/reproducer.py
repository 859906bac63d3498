"""A program that compiles one segment again. It holds ops and shapes, and no data or source."""

from __future__ import annotations

import operator
import tempfile
from typing import Any

import torch
from torch import fx

from fuser.capture.torch_compat.tracing import hint
from fuser.ir.program import Program, Segment
from fuser.report.steps import nodes_by_segment
from fuser.targets.target import Target

_TEMPLATE = '''\
"""Compiles the ops of a kernel that fuser failed to compile with torch {version}. It needs no GPU."""

{error}

from math import inf, nan

import torch

import fuser
from fuser import Gpu


def tensor(shape, strides, offset, dtype):
    length = offset + 1 + sum(max(extent - 1, 0) * stride for extent, stride in zip(shape, strides))
    return torch.zeros(length, dtype=dtype).as_strided(shape, strides, offset)


def segment({parameters}):
{body}


inputs = [
{inputs}
]
options = {options}
torch.compile(segment, backend="fuser", fullgraph=True, dynamic={dynamic}, options=options)(*inputs)
print("It compiled and ran.")
'''


class _Verbatim(str):
    __repr__ = str.__str__


def write_reproducer(segment: Segment, program: Program, error: Exception, target: Target) -> str:
    """Returns the new file's path."""
    inside = dict.fromkeys(nodes_by_segment(program)[segment])
    inputs = list(dict.fromkeys(n for node in inside for n in node.all_input_nodes if n not in inside))
    outputs = [node.name for node in inside if any(user not in inside for user in node.users)]
    examples = [node.meta["val"] for node in inputs]
    sizes = [s for e in examples for s in ((*e.shape, *e.stride()) if isinstance(e, torch.Tensor) else [e])]

    options, kept = target.options, dict(target.portable_options)
    kept |= {name: getattr(options, name) for name in ("matmul", "fma", "opt_level", "static_shared")}
    kept |= {"source_dir": options.source_dir and str(options.source_dir), "fallback": False}
    text = _TEMPLATE.format(
        version=torch.__version__,
        error="\n".join(map(_comment, f"{type(error).__name__}: {error}".splitlines())),
        parameters=", ".join(node.name for node in inputs),
        body="\n".join(f"    {line}" for line in (*map(_statement, inside), f"return {', '.join(outputs)}")),
        inputs="\n".join(f"    {_input(example)}," for example in examples),
        options=kept,
        dynamic=any(isinstance(size, torch.SymInt) for size in sizes),
    )
    with tempfile.NamedTemporaryFile(prefix="fuser_reproducer_", suffix=".py", delete=False) as file:
        file.write(text.encode())
    return file.name


def _comment(line: str) -> str:
    return "# " + "".join(character if character.isprintable() else " " for character in line)


def _statement(node: fx.Node) -> str:
    def written(argument: Any) -> Any:
        if isinstance(argument, torch.device):
            return _Verbatim('torch.device("cpu")')
        return _Verbatim(argument.name) if isinstance(argument, fx.Node) else argument

    args: Any = fx.node.map_aggregate(node.args, written)
    if node.target is operator.getitem:
        return f"{node.name} = {args[0]}[{args[1]}]"
    keywords = [f"{key}={fx.node.map_aggregate(value, written)!r}" for key, value in node.kwargs.items()]
    return f"{node.name} = torch.ops.{node.target}({', '.join([*map(repr, args), *keywords])})"


def _input(example: Any) -> str:
    if isinstance(example, torch.Tensor):
        shape, strides = (list(map(hint, sizes)) for sizes in (example.shape, example.stride()))
        return f"tensor({shape}, {strides}, {hint(example.storage_offset())}, {example.dtype})"
    # A number that depends on data has no example.
    return repr(1 if hint(example) is None else hint(example))
