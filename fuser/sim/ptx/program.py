"""A kernel in the form that runs: basic blocks of steps over numbered slots."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ..isa.rules import Action
from ..values import Array
from .parse import Statement, Variable


@dataclass(eq=False, slots=True)
class Step:
    action: Action
    sources: list[tuple[int, np.dtype]]
    targets: list[int]
    guard: int | None
    guard_negated: bool
    statement: Statement
    last_uses: tuple[int, ...] = ()  # slots that these threads don't need afterwards
    decides_branch: bool = False  # the block's branch depends on its result


@dataclass(eq=False)
class Block:
    """Only the first step may wait for other threads.

    `selector` is the slot of a predicate or an index that chooses among `successors`. With no successor,
    threads exit.
    """

    steps: list[Step] = field(default_factory=list)
    successors: list["Block"] = field(default_factory=list)
    selector: int | None = None
    statement: Statement | None = None  # the last one
    length: int = 0  # in instructions
    weight: int = 0  # its share of `Counters.instructions`, for each thread
    index: int = -1  # its place in the order of execution
    live_in: frozenset[int] = frozenset()
    spins: bool = False  # it heads a loop that may be waiting for another thread's write

    @cached_property
    def reachable(self) -> set["Block"]:
        found, frontier = {self}, [self]
        while frontier:
            fresh = set(frontier.pop().successors) - found
            found |= fresh
            frontier += fresh
        return found


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str  # of the elements, for an array
    size: int
    alignment: int
    offset: int  # in the parameter buffer
    is_array: bool  # which is how structs are passed


@dataclass(frozen=True)
class Signature:
    """What a launch has to know about a kernel."""

    name: str
    parameters: tuple[Parameter, ...]
    static_shared_bytes: int
    local_bytes: int  # for each thread
    max_threads: tuple[int, ...] | None  # .maxntid
    required_threads: tuple[int, ...] | None  # .reqntid
    required_cluster: tuple[int, ...] | None  # .reqnctapercluster


@dataclass
class Program:
    signature: Signature
    blocks: list[Block]
    slots: list[Array | None]  # what the registers hold at the start; literals have slots too
    slot_types: list[np.dtype]
    special_slots: dict[str, int]
    global_slots: dict[Variable, int]  # the addresses of global variables, which each launch allocates
    constant_bank: bytes  # room for the parameters, then the .const variables
    dynamic_shared_start: int
    files: dict[int, str]

    def locate(self, statement: Statement, source: str | None) -> str:
        """Where a statement comes from, one indented line for each level of inlining."""
        lines = []
        quotable = source.splitlines() if source else []
        for file, line in statement.origin:
            text = f"{self.files.get(file, 'source').rsplit('/', 1)[-1]} line {line}"
            if file == statement.origin[-1][0] and 0 < line <= len(quotable):
                text += f": {quotable[line - 1].strip()}"
            lines.append(text)
        lines.append(f"PTX line {statement.line}: {statement}")
        return "".join(f"\n    {text}" for text in lines)
