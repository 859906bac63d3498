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
from torch._C import _is_tracing, _len_torch_dispatch_stack
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo import eval_frame
from torch._dynamo.exc import ShortenTraceback
from torch.fx._symbolic_trace import is_fx_symbolic_tracing


def short_way_in(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Like `compiled`, a result of torch.compile, which still takes every call that isn't a plain one."""
    closure = inspect.getclosurevars(compiled).nonlocals
    if "fn" not in closure or "callback" not in closure:  # Dynamo is switched off
        return compiled
    function, callback = closure["fn"], closure["callback"]
    plain_stance = None  # the default stance, once a call has gone the long way and set Dynamo up

    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal plain_stance
        prior = set_eval_frame(None)
        try:
            if (
                prior is not None
                or eval_frame._stance is not plain_stance
                or compiler.is_compiling()
                or is_fx_symbolic_tracing()
                or _len_torch_dispatch_stack()
                or _is_tracing()
            ):
                if eval_frame._stance == eval_frame.DynamoStance():
                    plain_stance = eval_frame._stance
                set_eval_frame(prior)
                return compiled(*args, **kwargs)
            set_eval_frame(callback)
            return function(*args, **kwargs)
        except ShortenTraceback as error:
            set_eval_frame(None)
            raise error.remove_dynamo_frames() from None
        finally:
            set_eval_frame(prior)

    eval_frame.skip_code(call.__code__)
    functools.update_wrapper(call, compiled)
    call._torchdynamo_wrapper_id = id(call)  # type: ignore[attr-defined]  # or Dynamo won't unwrap it
    return call


def shorten_ways_out(code: CodeType, frame_globals: dict[str, Any]) -> None:
    """For a frame that was just compiled, and calls its graphs by global names."""
    for name in code.co_names:
        if name.startswith("__compiled_fn"):
            frame_globals[name] = _untraced(eval_frame.innermost_fn(frame_globals[name]))


def _untraced(graph: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        prior = set_eval_frame(None)
        try:
            return graph(*args)
        finally:
            set_eval_frame(prior)

    eval_frame.skip_code(call.__code__)
    return call
