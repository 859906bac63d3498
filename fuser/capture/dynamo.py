"""What fuser needs of Dynamo's private API to compile a frame. `entry.py` has what it needs to call one.

Dynamo's settings are global, and it offers a backend no say in them. So the function that compiles one frame
is wrapped: for fuser's backends it runs under fuser's settings, and for any other exactly as before.
A call that finds its frame compiled never comes here.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType, MethodType
from typing import Any

import torch
from torch._dynamo import config, convert_frame
from torch._dynamo.eval_frame import innermost_backend
from torch._dynamo.exc import TorchRuntimeError
from torch._dynamo.types import ConvertFrameReturn
from torch._dynamo.utils import get_compilation_metrics
from torch.utils.weak import WeakIdKeyDictionary

from fuser.capture.entry import shorten_ways_out
from fuser.debug import trace
from fuser.debug.dump import dump
from fuser.options import Options, resolve_options
from fuser.profile import Fallback, record_fallback

# With each of these Dynamo skips some guards, and so may give a stale answer.
_SHORTCUTS = (
    "assume_dunder_attributes_remain_unchanged",
    "skip_guards_on_constant_func_defaults",
    "skip_nnmodule_hook_guards",
    "skip_tensor_guards_with_matching_dict_tags",
    "use_recursive_dict_tags_for_guards",
)

_backends: list[Callable[..., Any]] = []
_compile_frame = convert_frame._compile


@dataclass(frozen=True)
class JitBackend:
    """The backend of `fuser.jit`. Equal ones share compiled frames."""

    compile_graph: Callable[..., Any]
    options: dict[str, Any] = field(compare=False)  # as given: the environment is read at each compilation
    settled: Options  # as they stood at decoration
    dynamic: bool | None

    def __call__(self, graph: torch.fx.GraphModule, example_inputs: list[Any]) -> Any:
        return self.compile_graph(graph, example_inputs, options=self.options)


def supervise(backend: Callable[..., Any]) -> None:
    """Let the options of `backend` reach Dynamo: with fallback off, its recompile limit raises."""
    _backends.append(backend)


def _compile_supervised(*args: Any, **kwargs: Any) -> Any:
    code, frame_globals, frame_locals, _, _, compiler = args[:6]
    wrapper = innermost_backend(compiler)  # torch.compile's, which holds the backend and its keywords
    backend = getattr(wrapper, "compiler_fn", wrapper)
    if isinstance(backend, JitBackend):
        options = resolve_options(backend.options)
        settings = _jit_settings(code, frame_locals, backend.dynamic)
    elif any(backend is ours for ours in _backends):
        keywords = getattr(wrapper, "kwargs", {})
        options, settings = resolve_options(keywords.get("options"), keywords.get("mode")), {}
    else:
        return _compile_frame(*args, **kwargs)

    settings["record_runtime_overhead"] = False  # two profiler markers, which cost 2 us a call
    if not options.fallback:
        settings["fail_on_recompile_limit_hit"] = True
    trace.follow_environment()
    with config.patch(settings), _compiling(), trace.scope("dynamo", function=code.co_qualname):
        try:
            result = _compile_frame(*args, **kwargs)
        except TorchRuntimeError as error:
            # An op rejects its fake arguments. Most likely eager does too, so let it raise its own error.
            lines = str(error).splitlines()[:2]  # the rest is Dynamo's hints
            reason = f"it can't be traced: {' '.join(map(str.strip, lines))}"
            record_fallback(Fallback(code.co_qualname, reason))
            warnings.warn(f"This call of {code.co_qualname} runs in eager, since {reason}", stacklevel=2)
            return ConvertFrameReturn(apply_to_code=False)
    if isinstance(backend, JitBackend) and result.guarded_code:
        shorten_ways_out(result.guarded_code.code, frame_globals)
    metrics = get_compilation_metrics() if "recompiles" in options.dump else []
    if metrics and (cause := metrics[-1].recompile_reason):
        title = f"Dynamo traced {code.co_qualname} ({code.co_filename}:{code.co_firstlineno}) again"
        dump(options, "recompiles", title, lambda: cause)
    return result


@contextmanager
def _compiling() -> Iterator[None]:
    """Later versions set this flag themselves. Without it torch 2.11 takes a call on another thread
    for part of this thread's FX tracing, and raises."""
    if torch.__version__ >= "2.13":
        yield
        return
    before, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before


@dataclass
class _Callers:
    """Those for whom one function has been compiled."""

    living_modules: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)
    instances: int = 0
    threads: set[int] = field(default_factory=set)


_callers = WeakIdKeyDictionary()  # by code object; Dynamo's lock is held around every use


def _jit_settings(code: CodeType, frame_locals: Mapping[str, Any], dynamic: bool | None) -> dict[str, Any]:
    callers = _callers.setdefault(code, _Callers())
    new_modules = [module for module in _modules(frame_locals) if module not in callers.living_modules]
    for module in new_modules:
        callers.living_modules[module] = None
    callers.instances += bool(new_modules)
    callers.threads.add(threading.get_ident())

    # Dynamo's limit is for a function, but all instances of a class share its forward, and threads that
    # miss the cache together each compile. Neither is a runaway, so each instance and thread gets a share.
    limit = config.recompile_limit * max(callers.instances, 1)
    settings: dict[str, Any] = dict.fromkeys(_SHORTCUTS, False)
    settings["recompile_limit"] = limit * len(callers.threads)
    settings["accumulated_recompile_limit"] = max(config.accumulated_recompile_limit, limit)
    if dynamic is not None:  # torch.compile would set and restore these at every call
        settings |= {"assume_static_by_default": not dynamic, "automatic_dynamic_shapes": dynamic}
    return settings


def _modules(frame_locals: Mapping[str, Any]) -> Iterator[Any]:
    for value in frame_locals.values():
        for item in value if type(value) is tuple else (value,):  # the tuple may be *args
            owner = item.__self__ if type(item) is MethodType else item
            if issubclass(type(owner), torch.nn.Module):
                yield owner


convert_frame._compile = _compile_supervised  # type: ignore[assignment]
