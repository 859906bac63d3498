"""A fusion JIT for PyTorch graphs."""

from fuser.backend import register as _register
from fuser.errors import CompileError, CudaError, FallbackError, FuserError, OptionError, ScheduleError
from fuser.explain import explain
from fuser.gpu import Gpu
from fuser.jit import jit
from fuser.profile import profile

from fuser import sim  # isort: skip

__all__ = [
    "CompileError",
    "CudaError",
    "FallbackError",
    "FuserError",
    "Gpu",
    "OptionError",
    "ScheduleError",
    "explain",
    "jit",
    "profile",
    "sim",
]

_register()
