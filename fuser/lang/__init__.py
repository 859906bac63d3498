"""Define a fusion, schedule it by hand, and run it. docs/scheduling.md is the tutorial."""

from fuser.ir.graph import Tensor, apply, dot, where
from fuser.ir.relayouts import cat, flip, narrow, pad, permute, reshape, unsqueeze
from fuser.lang.definition import capture, reduce, scan, size, tensor
from fuser.lang.kernel import Kernel
from fuser.lang.manual import Schedule

__all__ = [
    "Kernel",
    "Schedule",
    "Tensor",
    "apply",
    "capture",
    "cat",
    "dot",
    "flip",
    "narrow",
    "pad",
    "permute",
    "reduce",
    "reshape",
    "scan",
    "size",
    "tensor",
    "unsqueeze",
    "where",
]
