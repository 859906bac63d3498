"""Shrinks a failing program, greedily, for as long as it fails in the same way."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from tools.fuzz.check import check
from tools.fuzz.compare import Failure
from tools.fuzz.program import DTYPE_NAMES, Input, Program
from tools.fuzz.trace import Refused, Trace

REDUCE_SECONDS = 40


def _without_dead_code(program: Program) -> Program:
    live, statements = set(program.outputs), []
    for statement in reversed(program.statements):
        if statement.name in live or statement.writes:
            live.update(statement.operands)
            statements.insert(0, statement)
    return replace(program, statements=statements, inputs=[x for x in program.inputs if x.name in live])


def _simplifications(program: Program) -> Iterator[Program]:
    if len(program.calls) > 1:
        for call in program.calls:
            inputs = [replace(x, shapes=[x.shapes[call]]) for x in program.inputs]
            yield replace(program, inputs=inputs, scalars=[program.scalars[call]])
    elif program.dynamic:
        yield replace(program, dynamic=False)
    if program.grad:
        yield replace(program, grad=False, inputs=[replace(x, grad=False) for x in program.inputs])
    if len(program.outputs) > 1:
        for name in program.outputs:
            yield replace(program, outputs=[name])
        for name in program.outputs:
            yield replace(program, outputs=[y for y in program.outputs if y != name])
    yield from _with_a_result_as_input(program)
    yield replace(program, inputs=[replace(x, layout="plain", values="small") for x in program.inputs])


def _with_a_result_as_input(program: Program) -> Iterator[Program]:
    trace = Trace(program)
    for statement in reversed(program.statements):
        values = [scope[statement.name] for scope in trace.eager]
        rest = [other for other in program.statements if other != statement]
        shapes, dtype = [tuple(value.shape) for value in values], DTYPE_NAMES[values[0].dtype]
        x = Input(statement.name, shapes, dtype, "plain", seed=len(rest), grad=values[0].requires_grad)
        outputs = [y for y in program.outputs if y != statement.name]
        if statement.name in program.outputs:
            outputs += [y for y in statement.operands if y not in outputs]
        yield replace(program, inputs=[*program.inputs, x], statements=rest, outputs=outputs)


def reduce(program: Program, failure: Failure, strides: bool = False) -> tuple[Program, Failure]:
    deadline, tried = time.monotonic() + REDUCE_SECONDS, {str(program)}
    candidates = _simplifications(program)
    while time.monotonic() < deadline and (candidate := next(candidates, None)):
        simpler = _without_dead_code(candidate)
        if str(simpler) in tried:
            continue
        tried.add(str(simpler))
        with suppress(Refused):
            if (found := check(simpler, strides)) and found.kind == failure.kind:
                program, failure, candidates = simpler, found, _simplifications(simpler)
    return program, failure
