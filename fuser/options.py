"""Options, from the caller and from the environment. docs/options.md describes each."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from fuser.errors import OptionError
from fuser.gpu import GPUS, Gpu

PREFIXES = ("FUSER_", "PYTORCH_CUDA_FUSER_")  # the second is nvFuser's; the first wins
MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
STAGES = (
    *("fx", "fusion_ir", "graphviz", "segments", "schedule", "kernel_ir"),
    *("cuda", "ptx", "sass", "llvm", "assembly", "launch", "recompiles"),
)


def default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fuser")


@dataclass(frozen=True)
class Options:
    """Settled options. Make them with `resolve_options`, which checks the values."""

    target: str = "auto"
    arch: str | Gpu = "sm_90"
    matmul: str = "auto"
    fallback: bool = True
    fma: bool = True
    opt_level: int = 3
    static_shared: bool = False
    overlap_launches: bool = False
    mode: str = "default"
    dump: frozenset[str] = frozenset()
    cache_dir: Path = field(default_factory=default_cache_dir)
    cache_mib: int = 1024
    source_dir: Path | None = None

    @property
    def gpu(self) -> Gpu:
        """The GPU that the simulator and `explain` stand for."""
        return self.arch if isinstance(self.arch, Gpu) else GPUS[self.arch]


# Each parser returns the settled value, or raises a ValueError that says what it takes.


def _choice(value: Any, choices: Collection[str]) -> str:
    word = str(value).strip().lower()
    if word not in choices:
        raise ValueError("one of " + ", ".join(choices))
    return word


def _switch(value: Any) -> bool:
    on, off = ("1", "true", "on", "yes"), ("0", "false", "off", "no")
    return _choice(value, on + off) in on


def _stages(value: Any) -> frozenset[str]:
    words = (
        value if isinstance(value, list | tuple | set | frozenset) else str(value).replace(",", " ").split()
    )
    stages = frozenset(str(word).strip().lower() for word in words)
    if not stages <= {*STAGES, "all"}:
        raise ValueError(f"any of {', '.join(STAGES)}, or all")
    return frozenset(STAGES) if "all" in stages else stages


def _count(value: Any) -> int:
    if not str(value).strip().isdecimal():
        raise ValueError("a whole number, 0 or more")
    return int(value)


def _folder(value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ValueError("the path of a folder")
    return Path(os.path.abspath(os.path.expanduser(value)))  # absolute, to outlast a chdir


class _Setting(NamedTuple):
    variable: str  # without its prefix; DISABLE_ says the opposite of the option
    parse: Callable[[Any], Any]


_SETTINGS = {
    "target": _Setting("TARGET", lambda value: _choice(value, ("auto", "sim"))),
    "arch": _Setting("ARCH", lambda value: value if isinstance(value, Gpu) else _choice(value, GPUS)),
    "matmul": _Setting("MATMUL", lambda value: _choice(value, ("auto", "library", "fused"))),
    "fallback": _Setting("DISABLE_FALLBACK", _switch),
    "fma": _Setting("DISABLE_FMA", _switch),
    "opt_level": _Setting("JIT_OPT_LEVEL", lambda value: int(_choice(value, ("0", "1", "2", "3")))),
    "static_shared": _Setting("STATIC_SHARED", _switch),
    "overlap_launches": _Setting("OVERLAP_LAUNCHES", _switch),
    "mode": _Setting("MODE", lambda value: _choice(value, MODES)),
    "dump": _Setting("DUMP", _stages),
    "cache_dir": _Setting("CACHE_DIR", _folder),
    "cache_mib": _Setting("CACHE_MIB", _count),
    "source_dir": _Setting("SOURCE_DIR", _folder),
}
# A trace belongs to the process, not to one compilation, so it has no option.
VARIABLES = (*(setting.variable for setting in _SETTINGS.values()), "TRACE")


def read_variable(name: str) -> tuple[str, str] | None:
    """The spelling and the value of a variable that is set. An empty one counts as not set."""
    for prefix in PREFIXES:
        if value := os.environ.get(prefix + name, "").strip():
            return prefix + name, value
    return None


def resolve_options(given: Mapping[str, Any] | None = None, mode: str | None = None) -> Options:
    """Settle every option: the caller's value, else the environment's, else the default."""
    given = dict(given or {})
    _reject_unknown("option", given, _SETTINGS)
    for prefix in PREFIXES:
        names = [name for name in os.environ if name.startswith(prefix)]
        _reject_unknown("environment variable", names, [prefix + name for name in VARIABLES])
    if given.get("mode") is None:
        given["mode"] = mode

    settled = {}
    for name, setting in _SETTINGS.items():
        if given.get(name) is not None:
            settled[name] = _parse(setting, f"option {name}", given[name])
        elif found := read_variable(setting.variable):
            value = _parse(setting, *found)
            settled[name] = not value if setting.variable.startswith("DISABLE_") else value
    return Options(**settled)


def _parse(setting: _Setting, origin: str, value: Any) -> Any:
    try:
        return setting.parse(value)
    except ValueError as expected:
        raise OptionError(f"{origin} can't be {value!r}: it takes {expected}") from None


def _reject_unknown(kind: str, names: Iterable[str], valid: Collection[str]) -> None:
    for name in names:
        if name not in valid:
            raise OptionError(f"fuser has no {kind} {name!r}. It has: {', '.join(valid)}")
