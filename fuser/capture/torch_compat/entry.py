"""A short way into Dynamo's compiled frames, and out again to their graphs, for `fuser.jit`.

Dynamo still finds the frame and checks its guards. Only its Python wrappers are left out, which take
longer than a small kernel does.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import CodeType
from typing import Any

from torch import compiler

from fuser.capture.torch_compat.names import holder_of, private

_is_tracing = private("torch._C:_is_tracing")
_len_torch_dispatch_stack = private("torch._C:_len_torch_dispatch_stack")
_is_fx_symbolic_tracing = private("torch.fx._symbolic_trace:is_fx_symbolic_tracing")
_set_eval_frame = private("torch._C._dynamo.eval_frame:set_eval_frame")
_eval_frame = holder_of("torch._dynamo.eval_frame:_stance")
_DynamoStance = private("torch._dynamo.eval_frame:DynamoStance")
_skip_code = private("torch._dynamo.eval_frame:skip_code")
_innermost_fn = private("torch._dynamo.eval_frame:innermost_fn")
_ShortenTraceback = private("torch._dynamo.exc:ShortenTraceback")


def short_way_in(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Like `compiled`, a result of torch.compile, which still takes every call that isn't a plain one."""
    closure = inspect.getclosurevars(compiled).nonlocals
    if "fn" not in closure or "callback" not in closure:  # Dynamo is switched off
        return compiled
    function, callback = closure["fn"], closure["callback"]
    plain_stance = None  # the default stance, once a call has gone the long way and set Dynamo up

    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal plain_stance
        prior = _set_eval_frame(None)
        try:
            if (
                prior is not None
                or _eval_frame._stance is not plain_stance
                or compiler.is_compiling()
                or _is_fx_symbolic_tracing()
                or _len_torch_dispatch_stack()
                or _is_tracing()
            ):
                if _eval_frame._stance == _DynamoStance():
                    plain_stance = _eval_frame._stance
                _set_eval_frame(prior)
                return compiled(*args, **kwargs)
            _set_eval_frame(callback)
            return function(*args, **kwargs)
        except _ShortenTraceback as error:
            _set_eval_frame(None)
            raise error.remove_dynamo_frames() from None
        finally:
            _set_eval_frame(prior)

    _skip_code(call.__code__)
    functools.update_wrapper(call, compiled)
    call._torchdynamo_wrapper_id = id(call)  # type: ignore[attr-defined]  # or Dynamo won't unwrap it
    return call


def shorten_ways_out(code: CodeType, frame_globals: dict[str, Any]) -> None:
    """For a frame that was just compiled, and calls its graphs by global names."""
    for name in code.co_names:
        if name.startswith("__compiled_fn"):
            frame_globals[name] = _untraced(_innermost_fn(frame_globals[name]))


def _untraced(graph: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        prior = _set_eval_frame(None)
        try:
            return graph(*args)
        finally:
            _set_eval_frame(prior)

    _skip_code(call.__code__)
    return call
