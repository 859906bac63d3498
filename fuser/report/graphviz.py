"""A segment's fusion IR as a Graphviz graph."""

from __future__ import annotations

from collections.abc import Iterable

from fuser.ir.fusion import Load, Reduction, Running, Store
from fuser.ir.program import Program, Segment
from fuser.report.steps import users_line

_COLOURS = {Load: "#dcebff", Store: "#d9f2dc", Reduction: "#ffe8cc", Running: "#ffe8cc"}
# Graphviz gives a meaning to backslashes and to HTML's entities, even between quotes.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"} | dict.fromkeys(map(chr, range(32)), " "))


def graphviz(segment: Segment, program: Program) -> str:
    axes, *labels = str(segment.fusion).split("\n")  # a line for each value
    numbers = {value: k for k, value in enumerate(segment.fusion.values)}
    places = dict.fromkeys(map(users_line, program.nodes_of(segment)))
    caption = [axes, *(f"{file}:{line}: {code}" for file, line, code in places if file)]
    lines = [f"graph [label={_quoted(caption)}, labelloc=t, fontname=monospace]"]
    lines.append("node [shape=box, style=filled, fontname=monospace]")
    for (value, k), label in zip(numbers.items(), labels, strict=True):
        lines.append(f'v{k} [label={_quoted([label])}, fillcolor="{_COLOURS.get(type(value), "white")}"]')
        lines += [f"v{numbers[operand]} -> v{k}" for operand in value.operands]
    return "digraph fusion {\n" + "".join(f"  {line};\n" for line in lines) + "}"


def _quoted(lines: Iterable[str]) -> str:
    return '"' + "".join(line.translate(_ESCAPES) + "\\l" for line in lines) + '"'
