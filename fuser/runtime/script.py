"""A segmented program as one straight-line Python function, so that a call walks no graph.

The function is the same for every input signature. What differs, sizes and prepared launches, is in a plan.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from fuser.capture.torch_compat.tensors import allocator
from fuser.gpu import VECTOR_BYTES
from fuser.ir.graph import Input
from fuser.ir.index import Expr
from fuser.ir.program import Call, Handle, Program, Segment, Sizes, Slot, slots_in
from fuser.profile import Fallback, active, record_fallback, record_library_call
from fuser.runtime.tensors import alignments, conform, conform_in_place, require

LOW_BITS = VECTOR_BYTES - 1  # of an address that is aligned for any vector, these are zero


class Script:
    """`run(args)` empties its list, so that inputs can be freed at their last use.

    It finds its plan, `(constants, launches)`, by a key: the sizes' values, then the `watched` inputs'
    alignments, or 0 if all are full. `plan_for` makes the plan of a key that `plans` lacks.
    """

    def __init__(self, program: Program, plans: dict, plan_for: Callable[[tuple], tuple]) -> None:
        self.program = program
        self.segments = [step for step in program.steps if isinstance(step, Segment)]
        self._in_kernels = {b for segment in self.segments for b in segment.buffers if not b.by_value}
        self.watched = [slot for slot in program.inputs if slot in self._in_kernels]
        # Views, too, are made from the strides that capture saw.
        viewed = {step.aliases for step in program.steps if isinstance(step, Call)}
        self._laid_out = self._in_kernels | viewed
        self._updated = {
            segment.buffers[segment.fusion.arguments.index(store.argument)]
            for segment in self.segments
            for store in segment.fusion.stores
        }
        self._constants: list[Any] = []
        self._names: dict[Slot, str] = {}
        self._globals: dict[str, Any] = {"plans": plans, "plan_for": plan_for, "profiles": active}
        self._globals |= {"require": require, "alignments": alignments}
        self._lines: list[str] = []
        self._write()
        self.source = "def run(args):\n" + "".join(f"    {line}\n" for line in self._lines)
        exec(compile(self.source, "<fuser program>", "exec"), self._globals)
        self.run: Callable[[list], Any] = self._globals["run"]

    def constants(self, sizes: Sizes) -> list[Any]:
        return [
            item.evaluate(sizes) if isinstance(item, Expr) else tuple(expr.evaluate(sizes) for expr in item)
            for item in self._constants
        ]

    def _write(self) -> None:
        program, add = self.program, self._lines.append
        add(f"[{', '.join(self._define(slot) for slot in program.inputs)}] = args")
        addresses = [f"{self._names[slot]}.data_ptr()" for slot in self.watched]
        key = [f"args[{source.position}]{source.accessor}" for source in program.sources]
        add("bits = 0")
        for start in range(0, len(addresses), 64):  # Python's compiler recurses along a chain of operators
            add(f"bits |= {' | '.join(addresses[start : start + 64])}")
        key.append(f"bits & {LOW_BITS} and alignments({', '.join(addresses)})")
        add(f"key = ({', '.join(key)},)")
        add("constants, launches = plans.get(key) or plan_for(key)")
        add("args.clear()")
        for slot in program.inputs:
            if slot in self._laid_out:
                self._conform(slot, "an input of the graph", False)
        steps = [step for step in program.steps if isinstance(step, Call | Segment)]
        touched = [
            step.buffers if isinstance(step, Segment) else (*step.reads, step.result) for step in steps
        ]
        last_use = {slot: k for k, slots in enumerate(touched) for slot in slots}
        kept, launched = set(slots_in(program.outputs)), 0
        for k, step in enumerate(steps):
            if isinstance(step, Call):
                self._call(step)
            else:
                add(f"launches[{launched}]({', '.join(map(self._value, step.buffers))})")
                launched += 1
            if dead := [
                self._names[s] for s in dict.fromkeys(touched[k]) if last_use[s] == k and s not in kept
            ]:
                add(f"del {', '.join(dead)}")
        add(f"return {self._value(list(program.outputs))}")

    def _define(self, slot: Slot) -> str:
        self._names[slot] = f"v{len(self._names)}"
        return self._names[slot]

    def _global(self, value: Any) -> str:
        """Values are passed by name, so that none has to be written as source."""
        self._globals[name := f"g{len(self._globals)}"] = value
        return name

    def _constant(self, value: Expr | Sequence[Expr]) -> str:
        static = [expr.value for expr in ([value] if isinstance(value, Expr) else value)]
        if None not in static:
            return repr(static[0] if isinstance(value, Expr) else tuple(static))
        self._constants.append(value)
        return f"constants[{len(self._constants) - 1}]"

    def _value(self, value: Any) -> str:
        if isinstance(value, Input | Handle):
            if value not in self._names:
                assert isinstance(value, Input), "a result is used before its call"
                shape, strides = self._constant(value.shape), self._constant(value.strides)
                layout = f"{shape}, {strides}, {self._global(value.dtype)}"
                self._lines.append(
                    f"{self._define(value)} = {self._global(allocator(value.device))}({layout})"
                )
            return self._names[value]
        if isinstance(value, Expr):
            return self._constant(value)
        if isinstance(value, list | tuple):
            items = "".join(f"{self._value(item)}, " for item in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        if isinstance(value, dict):
            return (
                "{"
                + ", ".join(f"{self._global(key)}: {self._value(item)}" for key, item in value.items())
                + "}"
            )
        return self._global(value)

    def _call(self, call: Call) -> None:
        arguments = [
            *map(self._value, call.args),
            *([f"**{self._value(call.kwargs)}"] if call.kwargs else []),
        ]
        if call.role == "library":
            self._lines.append(f"if profiles: {self._global(record_library_call)}({self._global(call.name)})")
        elif call.role == "fallback":
            fallback = self._global(Fallback(call.name, call.reason))
            self._lines.append(f"if profiles: {self._global(record_fallback)}({fallback})")
        self._lines.append(
            f"{self._define(call.result)} = {self._global(call.function)}({', '.join(arguments)})"
        )
        if call.result in self._laid_out:
            self._conform(call.result, f"the result of {call.name or 'a view'}", call.aliases is None)

    def _conform(self, slot: Slot, origin: str, align: bool) -> None:
        """Before a kernel sees a tensor from outside, make sure that it is what was traced."""
        if not isinstance(slot, Input):
            return
        name, shape, strides = self._names[slot], self._constant(slot.shape), self._constant(slot.strides)
        dtype, index = self._global(slot.dtype), -1 if slot.device.index is None else slot.device.index
        differences = [
            *(f"{name}.stride() != {strides}", f"{name}.shape != {shape}", f"{name}.dtype is not {dtype}"),
            *(f"{name}.get_device() != {index}", f"{name}.is_neg()"),
            f"(address := {name}.data_ptr()) == {name}.storage_offset() * {slot.dtype.itemsize}",  # no memory
            *([f"address & {LOW_BITS}"] if align else []),
        ]
        mend = self._global(conform_in_place if slot in self._updated else conform)
        self._lines += [
            f"if {' or '.join(differences)}:",
            f"    require({name}, {shape}, {dtype}, {self._global(slot.device)}, {self._global(origin)})",
            f"    {name} = {mend}({name}, {shape}, {strides}, {align})",
        ]
