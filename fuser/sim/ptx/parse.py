"""PTX text to functions, variables and statements. Opcodes and operands get their meaning later."""

import re
import struct
from dataclasses import dataclass, field

from ..errors import PtxError
from ..limits import MAX_NESTING, MAX_STATEMENT_TEXT, MAX_STATEMENTS, MAX_TEXT, check_limit
from ..values import DTYPES

SourceLine = tuple[int, int]  # file number, line
_DIGITS = 20  # of any 64-bit number


@dataclass(eq=False)
class Variable:
    name: str
    space: str
    type: str
    size: int  # in bytes; 0 for dynamic shared memory
    alignment: int
    is_array: bool
    initializer: list[str]
    line: int

    def initial_bytes(self) -> bytes:
        """Those that the initializer gives. The rest are zero."""
        dtype = DTYPES[self.type]
        if len(self.initializer) * dtype.itemsize > self.size:
            raise PtxError(f"PTX line {self.line}: {self.name} has more initial values than elements")
        try:
            values = [literal_bits(text, dtype.itemsize) % 256**dtype.itemsize for text in self.initializer]
        except (ValueError, OverflowError):
            raise PtxError(f"PTX line {self.line}: only numbers can initialize {self.name}") from None
        return b"".join(value.to_bytes(dtype.itemsize, "little") for value in values)


@dataclass(eq=False)
class Scope:
    """The names declared between a pair of braces."""

    parent: "Scope | None" = None
    registers: dict[str, str] = field(default_factory=dict)  # name to type
    register_ranges: dict[str, tuple[str, int]] = field(default_factory=dict)  # %r<8>: prefix to type, count
    variables: dict[str, Variable] = field(default_factory=dict)
    labels: set[str] = field(default_factory=set)
    jump_tables: dict[str, list[str]] = field(default_factory=dict)

    def register_type(self, name: str) -> str | None:
        prefix = name.rstrip("0123456789")
        if 0 < len(name) - len(prefix) <= _DIGITS and prefix in self.register_ranges:
            type_, count = self.register_ranges[prefix]
            if int(name[len(prefix) :]) < count:
                return type_
        return self.registers.get(name)

    def outward(self) -> list["Scope"]:
        scopes = [self]
        while parent := scopes[-1].parent:
            scopes.append(parent)
        return scopes

    def declared_type(self, name: str) -> str | None:
        """That of a register here or in an enclosing scope."""
        return next(filter(None, (scope.register_type(name) for scope in self.outward())), None)

    def variable(self, name: str) -> Variable | None:
        return next((scope.variables[name] for scope in self.outward() if name in scope.variables), None)


@dataclass(eq=False)
class Statement:
    """An instruction, or a label (whose name is in `opcode`)."""

    opcode: str
    operands: list[str]
    guard: str  # "", "%p" or "!%p"
    scope: Scope
    line: int
    origin: tuple[SourceLine, ...]  # the source line, then the lines that it was inlined at
    is_label: bool = False

    def __str__(self) -> str:
        text = f"{'@' + self.guard if self.guard else ''} {self.opcode} {', '.join(self.operands)}".strip()
        text = " ".join(text.split())
        return text if len(text) <= 120 else text[:117] + "..."

    def error(self, problem: str) -> PtxError:
        return PtxError(f"PTX line {self.line}: {problem}, in `{self}`")


@dataclass(eq=False)
class Function:
    name: str
    is_kernel: bool
    results: list[Variable]
    parameters: list[Variable]
    directives: dict[str, tuple[int, ...]]  # .maxntid and the like
    body: list[Statement] = field(default_factory=list)


@dataclass
class Module:
    functions: dict[str, Function] = field(default_factory=dict)
    files: dict[int, str] = field(default_factory=dict)


_COMMENT = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?(?:\*/|(\Z))', re.S)
_LINKAGE = r"(?:\.(?:visible|weak|extern|common)\s++)*+"
# Possessive repeats keep a long text that doesn't match from taking quadratic time.
_ITEM = re.compile(
    rf"""\s*(?:
      (?P<instruction>(?:@(?P<guard>!?[\w%$]+)\s+)?(?P<opcode>[a-z]\w*(?:\.\w+(?:::\w+)*)*)
          (?P<operands>(?:[\s{{\[](?!\s*:)[^;]*)?);)
    | (?P<loc>\.loc\s[^\n]*)
    | (?P<table>(?P<table_name>[\w$%]+)\s*:\s*\.branchtargets(?P<targets>[^;]*);)
    | (?P<label>[\w$%]+)\s*:
    | (?P<open>\{{) | (?P<close>\}})
    | (?P<file>\.file\s+(?P<file_number>\d+)\s+"(?P<file_name>[^"]*)"[^\n]*)
    | (?P<ignored>\.(?:version|target|address_size\s+64)\b[^\n]*
          | \.section\s[^{{]*\{{[^}}]*\}} | \.pragma[^;]*; | ;)
    | (?P<function>{_LINKAGE}\.(?P<kind>entry|func)\s*+(?:\((?P<results>[^)]*)\))?\s*+(?P<name>[\w$%]++)\s*+
          (?:\((?P<parameters>[^)]*)\))?(?P<directives>[^{{;]*+)(?P<end>[{{;]))
    | (?P<declaration>{_LINKAGE}\.(?:reg|global|const|shared|local|param)\b[^;]*);
    | (?P<eof>\Z) | (?P<junk>[^\n]+))""",
    re.X,
)
_DECLARATION = re.compile(
    r"\s*(?P<qualifiers>(?:\.align\s+[1-9]\d{0,19}\b\s*|\.(?!align)\w+\b\s*)+)(?P<names>[^=]+)(?:=(?P<values>.*))?",
    re.S,
)
_NAME = re.compile(r"\s*+([\w$%]++)\s*+(?:<(\d{1,20})>|((?:\[\d{0,20}\]){0,32}))\s*")
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|\([^)]*\)|[^,\s][^,]*")


def literal_bits(text: str, size: int) -> int:
    """The bits of a number, as an operand of `size` bytes. Raises ValueError for anything else."""
    prefix = text[:2].lower()
    if prefix in ("0f", "0d"):
        if size == (4 if prefix == "0f" else 8):
            return int(text[2:], 16)
        if len(text) != (10 if prefix == "0f" else 18):
            raise ValueError(text)
        (value,) = struct.unpack(">" + prefix[1], bytes.fromhex(text[2:]))
    elif "." in text:
        value = float(text)
    else:
        digits = text.rstrip("U")
        return int(digits, 8 if re.fullmatch(r"-?0\d+", digits) else 0)
    return int.from_bytes(struct.pack({2: "<e", 4: "<f"}.get(size, "<d"), value), "little")


def _declare(text: str, scope: Scope, line: int) -> list[Variable]:
    malformed = PtxError(f"PTX line {line}: malformed or unsupported declaration `{text.strip()[:80]}`")
    match = _DECLARATION.fullmatch(text)
    if match is None:
        raise malformed
    words = re.findall(r"\w+", match["qualifiers"])
    space = next((w for w in words if w in ("reg", "global", "const", "shared", "local", "param")), None)
    type_ = next((w for w in words if w in DTYPES), None)
    if space is None or type_ is None:
        raise malformed
    element = DTYPES[type_].itemsize * (4 if "v4" in words else 2 if "v2" in words else 1)
    # After .ptr, .align speaks of what the parameter points to.
    alignment = int(words[words.index("align") + 1]) if "align" in words and "ptr" not in words else element
    values = re.findall(r"[^\s,{}]+", match["values"] or "")
    variables = []
    for declarator in match["names"].split(","):
        parts = _NAME.fullmatch(declarator)
        if parts is None:
            raise malformed
        name, count, extents = parts.groups()
        if space == "reg" and count:
            scope.register_ranges[name] = type_, int(count)
        elif space == "reg":
            scope.registers[name] = type_
        else:
            size = element
            for extent in re.findall(r"\[(\d*)\]", extents or ""):
                size *= int(extent or len(values))
            scope.variables[name] = Variable(name, space, type_, size, alignment, bool(extents), values, line)
            variables.append(scope.variables[name])
    return variables


def _function(match: re.Match[str], scope: Scope, line: int) -> Function:
    results, parameters = (
        [v for text in (match[group] or "").split(",") if text.strip() for v in _declare(text, scope, line)]
        for group in ("results", "parameters")
    )
    directives = {
        name: tuple(map(int, re.findall(r"\d+", numbers)))
        for name, numbers in re.findall(r"\.(\w+)([\s\d,]*)", match["directives"])
    }
    return Function(match["name"], match["kind"] == "entry", results, parameters, directives)


def _blank(comment: re.Match[str]) -> str:
    if comment[2] is not None:
        raise PtxError("the PTX ends inside a comment")
    return comment[1] or "\n" * comment[0].count("\n")


def parse(ptx: str) -> Module:
    check_limit(len(ptx), MAX_TEXT, "characters")
    text = _COMMENT.sub(_blank, ptx.rstrip("\0"))
    for mark, what in (";", "statements"), (":\n", "labels"), ("}", "pairs of braces"):
        check_limit(text.count(mark), MAX_STATEMENTS, what)
    module, scope = Module(), Scope()
    body: list[Statement] = []
    origin: tuple[SourceLine, ...] = ()
    origins: dict[tuple[int, ...], tuple[SourceLine, ...]] = {}
    line, position = 1, 0
    for match in _ITEM.finditer(text):
        kind = match.lastgroup or "junk"
        line += text.count("\n", position, match.start(kind))
        position = match.start(kind)
        inside = scope.parent is not None
        if kind in ("instruction", "loc"):
            check_limit(match.end() - position, MAX_STATEMENT_TEXT, "characters in an instruction")
        if kind == "instruction" and inside:
            operands = [operand.strip() for operand in _OPERAND.findall(match["operands"])]
            body.append(Statement(match["opcode"], operands, match["guard"] or "", scope, line, origin))
        elif kind == "loc" and len(numbers := [int(n) for n in re.findall(r"\s(\d+)", match[kind])]) >= 3:
            here, caller = tuple(numbers[:3]), tuple(numbers[3:])
            callers = origins.get(caller, ((caller[0], caller[1]),)) if len(caller) == 3 else ()
            origin = origins[here] = ((here[0], here[1]), *callers[-MAX_NESTING:])
        elif kind == "label" and inside:
            scope.labels.add(match[kind])
            body.append(Statement(match[kind], [], "", scope, line, origin, is_label=True))
        elif kind == "table":
            scope.jump_tables[match["table_name"]] = re.findall(r"[^\s,]+", match["targets"])
        elif kind == "declaration":
            _declare(match[kind], scope, line)
        elif kind == "open" and inside:
            check_limit(len(scope.outward()), MAX_NESTING, "levels of braces")
            scope = Scope(scope)
        elif kind == "close" and scope.parent is not None:
            scope = scope.parent
        elif kind == "function" and not inside:
            if match["end"] == "{":
                scope = Scope(scope)
                function = module.functions[match["name"]] = _function(match, scope, line)
                body, origin = function.body, ()
        elif kind == "file":
            module.files[int(match["file_number"])] = match["file_name"]
        elif kind == "eof" and inside:
            raise PtxError(f"PTX line {line}: the text ends inside a function")
        elif kind not in ("ignored", "eof"):
            raise PtxError(f"PTX line {line}: can't parse `{match[kind].splitlines()[0][:80]}`")
    return module
