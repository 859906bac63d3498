"""One kernel of a parsed module to a Program: inline its calls, place its variables, decode its steps."""

import re
from dataclasses import dataclass, field, replace

import numpy as np

from ..errors import PtxError
from ..geometry import SPECIAL_REGISTERS
from ..isa import decode
from ..isa.rules import Unsupported
from ..memory.onchip import SHARED_START
from ..values import DTYPES, POISON, UNSIGNED, Array, constant, round_up
from .flow import find_live_registers, order_blocks
from .parse import Function, Module, Scope, Statement, Variable, literal_bits
from .program import Block, Parameter, Program, Signature, Step

_PRED = DTYPES["pred"]
_ADDRESS = re.compile(r"\[\s*([^\s+\]-]+)\s*(?:\+?\s*(-?\s*\w+))?\s*\]")
_ELEMENT = re.compile(r"[^\s,{}()\[\]|]+")


@dataclass(eq=False)
class _Frame:
    """One inlined copy of a function."""

    callers: tuple[Function, ...]
    after: Block  # where `ret` goes
    offsets: dict[Variable, int] = field(default_factory=dict)  # in local memory
    registers: dict[tuple[Scope, str], int] = field(default_factory=dict)
    labels: dict[tuple[Scope, str], Block] = field(default_factory=dict)


def _elements(operand: str) -> list[str]:
    """The scalars in an operand. An address has two, its base and its offset."""
    if operand[0] == "[" and (address := _ADDRESS.fullmatch(operand)):
        return [address[1], (address[2] or "0").replace(" ", "")]
    return _ELEMENT.findall(operand)


def _scopes(scope: Scope | None) -> list[Scope]:
    return [] if scope is None else [scope, *_scopes(scope.parent)]


class _Linker:
    def __init__(self, module: Module, kernel: Function) -> None:
        self.module, self.kernel = module, kernel
        self.slots: list[Array | None] = []
        self.slot_types: list[np.dtype] = []
        self.registers: set[int] = set()
        self.literals: dict[tuple[str, np.dtype], int] = {}
        self.special_slots: dict[str, int] = {}
        self.global_slots: dict[Variable, int] = {}
        self.offsets: dict[Variable, int] = {}  # in shared memory or in the constant bank
        self.constant_bank = b""
        self.shared_end, self.local_end = SHARED_START, 0
        self.dynamic_slot, self.dynamic_alignment = self.new_slot(UNSIGNED[8]), 16
        self.carry, self.sink = self.new_register(_PRED), self.new_register(UNSIGNED[8])
        self.block = Block()

    def link(self) -> Program:
        parameters = tuple(
            Parameter(p.name, p.type, p.size, p.alignment, self.place_constant(p), p.is_array)
            for p in self.kernel.parameters
        )
        entry = self.block
        self.inline(_Frame((self.kernel,), after=Block()))
        blocks = order_blocks(entry)
        find_live_registers(blocks, self.registers)
        for slot in entry.live_in:
            self.slots[slot] = constant(POISON, self.slot_types[slot])
        dynamic_start = round_up(self.shared_end, self.dynamic_alignment)
        self.slots[self.dynamic_slot] = constant(dynamic_start, UNSIGNED[8])
        limits = map(self.kernel.directives.get, ("maxntid", "reqntid", "reqnctapercluster"))
        signature = Signature(
            self.kernel.name, parameters, self.shared_end - SHARED_START, self.local_end, *limits
        )
        return Program(
            signature=signature,
            blocks=blocks,
            slots=self.slots,
            slot_types=self.slot_types,
            special_slots=self.special_slots,
            global_slots=self.global_slots,
            constant_bank=self.constant_bank,
            dynamic_shared_start=dynamic_start,
            files=self.module.files,
        )

    # Operands

    def new_slot(self, dtype: np.dtype, value: Array | None = None) -> int:
        self.slots.append(value)
        self.slot_types.append(dtype)
        return len(self.slots) - 1

    def new_register(self, dtype: np.dtype) -> int:
        self.registers.add(len(self.slots))
        return self.new_slot(dtype if dtype == _PRED else UNSIGNED[dtype.itemsize])

    def literal(self, text: str, dtype: np.dtype) -> int:
        if (text, dtype) not in self.literals:
            try:
                value = constant(literal_bits(text, dtype.itemsize), dtype)
            except ValueError:
                raise Unsupported(f"malformed number {text}") from None
            self.literals[text, dtype] = self.new_slot(dtype, value)
        return self.literals[text, dtype]

    def register(self, name: str, scope: Scope, frame: _Frame) -> int | None:
        if (scope, name) not in frame.registers:
            if type_ := scope.register_type(name):
                frame.registers[scope, name] = self.new_register(DTYPES[type_])
            else:
                return None if scope.parent is None else self.register(name, scope.parent, frame)
        return frame.registers[scope, name]

    def place_constant(self, variable: Variable) -> int:
        offset = self.offsets[variable] = round_up(len(self.constant_bank), variable.alignment)
        self.constant_bank = self.constant_bank.ljust(offset, b"\0") + variable.initial_bytes()
        return offset

    def offset(self, variable: Variable, frame: _Frame) -> int:
        """A variable's address in its own space. The arguments of calls live in local memory."""
        if variable in self.offsets:
            return self.offsets[variable]
        if variable.space == "const":
            return self.place_constant(variable)
        if variable.space == "shared":
            self.offsets[variable] = round_up(self.shared_end, variable.alignment)
            self.shared_end = self.offsets[variable] + variable.size
            return self.offsets[variable]
        if variable not in frame.offsets:
            frame.offsets[variable] = round_up(self.local_end, variable.alignment)
            self.local_end = frame.offsets[variable] + variable.size
        return frame.offsets[variable]

    def variable(self, name: str, scope: Scope) -> Variable | None:
        return next((s.variables[name] for s in _scopes(scope) if name in s.variables), None)

    def source(self, text: str, dtype: np.dtype, statement: Statement, frame: _Frame) -> int:
        if text[0] in "-0123456789":
            return self.literal(text, dtype)
        if (slot := self.register(text, statement.scope, frame)) is not None:
            if (self.slot_types[slot] == _PRED) != (dtype == _PRED):
                raise Unsupported(f"{text} has the wrong type")
            return slot
        if text[0] == "!":
            negated = self.new_register(_PRED)
            sources = [(self.source(text[1:], _PRED, statement, frame), _PRED)]
            self.block.steps.append(
                Step(decode("not.pred", (1, 1)), sources, [negated], None, False, statement)
            )
            return negated
        if text in SPECIAL_REGISTERS:
            if text not in self.special_slots:
                self.special_slots[text] = self.new_slot(UNSIGNED[4])
            return self.special_slots[text]
        if text == "WARP_SZ":
            return self.literal("32", dtype)
        name, _, displacement = text.partition("+")
        variable = self.variable(name, statement.scope)
        if variable is None:
            raise Unsupported(f"{text} is not declared, or is a special register that isn't simulated")
        if variable.space == "global" and not displacement:
            if variable not in self.global_slots:
                self.global_slots[variable] = self.new_slot(UNSIGNED[8])
            return self.global_slots[variable]
        if variable.space == "shared" and variable.size == 0 and not displacement:
            self.dynamic_alignment = max(self.dynamic_alignment, variable.alignment)
            return self.dynamic_slot
        if displacement:
            total = self.new_register(UNSIGNED[8])
            terms = [
                (self.source(t, UNSIGNED[8], statement, frame), UNSIGNED[8]) for t in (name, displacement)
            ]
            self.block.steps.append(
                Step(decode("add.u64", (1, 1, 1)), terms, [total], None, False, statement)
            )
            return total
        return self.literal(str(self.offset(variable, frame)), dtype)

    def target(self, text: str, statement: Statement, frame: _Frame) -> int:
        slot = self.sink if text == "_" else self.register(text, statement.scope, frame)
        if slot is None:
            raise Unsupported(f"{text} is not a declared register")
        return slot

    def label(self, name: str, scope: Scope, frame: _Frame) -> Block:
        owner = next((s for s in _scopes(scope) if name in s.labels), None)
        if owner is None:
            raise Unsupported(f"there is no label {name}")
        return frame.labels.setdefault((owner, name), Block())

    # Statements

    def continue_in(self, block: Block) -> None:
        self.block.successors = [block]
        self.block = block

    def count(self, statement: Statement, weight: int = 1) -> None:
        self.block.length += 1
        self.block.weight += weight
        self.block.statement = statement

    def branch(self, guard: str, destination: Block, statement: Statement, frame: _Frame) -> None:
        following = Block()
        self.block.statement = statement
        if guard:
            self.block.selector = self.source(guard.lstrip("!"), _PRED, statement, frame)
            self.block.successors = [destination, following] if guard[0] == "!" else [following, destination]
        else:
            self.block.successors = [destination]
        self.block = following

    def inline(self, frame: _Frame, exit_block: Block | None = None) -> None:
        exit_block = exit_block or frame.after
        for statement in frame.callers[-1].body:
            try:
                self.add_statement(statement, frame, exit_block)
            except Unsupported as problem:
                raise statement.error(str(problem)) from None
        self.continue_in(frame.after)

    def add_statement(self, statement: Statement, frame: _Frame, exit_block: Block) -> None:
        name = statement.opcode.removesuffix(".uni")
        operands, scope = statement.operands, statement.scope
        if statement.is_label:
            self.continue_in(self.label(statement.opcode, scope, frame))
        elif name == "bra" and len(operands) == 1:
            self.count(statement)
            self.branch(statement.guard, self.label(operands[0], scope, frame), statement, frame)
        elif name in ("ret", "exit"):
            self.count(statement)
            self.branch(statement.guard, frame.after if name == "ret" else exit_block, statement, frame)
        elif name not in ("call", "brx.idx") and not (statement.guard and self.may_wait(statement)):
            self.add_step(statement, frame)
        elif statement.guard:  # these can't be predicated, so branch around them
            after = Block()
            self.branch(("!" + statement.guard).removeprefix("!!"), after, statement, frame)
            self.add_statement(replace(statement, guard=""), frame, exit_block)
            self.continue_in(after)
        elif name == "call":
            self.add_call(statement, frame, exit_block)
        else:
            table = next(
                (s.jump_tables[t] for s in _scopes(scope) for t in operands if t in s.jump_tables), None
            )
            if table is None:
                raise Unsupported("the list of branch targets is missing")
            self.count(statement)
            self.block.selector = self.source(operands[0], UNSIGNED[4], statement, frame)
            self.block.successors = [self.label(label, scope, frame) for label in table]
            self.block = Block()

    def add_call(self, statement: Statement, frame: _Frame, exit_block: Block) -> None:
        name = next((operand for operand in statement.operands if operand[0] != "("), "")
        passed = [text for operand in statement.operands if operand[0] == "(" for text in _elements(operand)]
        if name == "__assertfail":
            self.add_step(replace(statement, opcode=name, operands=passed), frame, statement)
            return
        callee = self.module.functions.get(name)
        if callee is None or callee in frame.callers:
            raise Unsupported("external, indirect and recursive calls are not supported")
        arguments = [variable for text in passed if (variable := self.variable(text, statement.scope))]
        formals = callee.results + callee.parameters
        if not len(passed) == len(arguments) == len(formals):
            raise Unsupported(f"{name} takes {len(formals)} .param variables, with its results")
        self.count(statement)
        offsets = {formal: self.offset(argument, frame) for formal, argument in zip(formals, arguments)}
        self.inline(_Frame((*frame.callers, callee), Block(), offsets), exit_block)

    def may_wait(self, statement: Statement) -> bool:
        form = tuple(len(_elements(operand)) for operand in statement.operands)
        return decode(statement.opcode, form).gate is not None

    def add_step(self, statement: Statement, frame: _Frame, shown: Statement | None = None) -> None:
        operands = [_elements(operand) for operand in statement.operands]
        opcode = statement.opcode
        if opcode.startswith(("ld.param", "st.param")) and not self.reads_kernel_parameter(statement, frame):
            opcode = re.sub(r"param(::func)?", "frame", opcode)
        action = decode(opcode, tuple(map(len, operands)))
        if action.gate is not None:
            self.continue_in(Block())
        written = operands[0] if action.writes and operands else []
        read = [text for operand in operands[action.writes and not action.accumulates :] for text in operand]
        if len(read) != len(action.inputs) or (action.writes and not written):
            raise Unsupported("wrong number of operands")
        dtypes = [DTYPES[type_] for type_ in action.inputs]
        sources = [(self.source(text, dtype, statement, frame), dtype) for text, dtype in zip(read, dtypes)]
        targets = [self.target(text, statement, frame) for text in written]
        sources += [(self.carry, _PRED)] * action.carry_in
        targets += [self.carry] * action.carry_out
        guard = self.source(statement.guard.lstrip("!"), _PRED, statement, frame) if statement.guard else None
        negated = statement.guard.startswith("!")
        self.block.steps.append(Step(action, sources, targets, guard, negated, shown or statement))
        self.count(shown or statement, action.weight)

    def reads_kernel_parameter(self, statement: Statement, frame: _Frame) -> bool:
        if len(frame.callers) > 1 or statement.opcode.startswith("st") or not statement.operands:
            return False
        variables = [self.variable(text, statement.scope) for text in _elements(statement.operands[-1])[:1]]
        return all(variable is None or variable in self.kernel.parameters for variable in variables)


def link(module: Module, name: str) -> Program:
    kernels = {name: function for name, function in module.functions.items() if function.is_kernel}
    if name not in kernels:
        raise PtxError(f"the PTX has no kernel named {name!r}; it has {list(kernels)}")
    return _Linker(module, kernels[name]).link()
