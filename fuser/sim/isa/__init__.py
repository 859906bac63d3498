"""The instruction set, a family to a file. Importing a family registers its rules."""

from . import atomic, barrier, bits, compare, convert, floating, integer, load_store, warp
from .rules import decode

__all__ = [
    "atomic",
    "barrier",
    "bits",
    "compare",
    "convert",
    "decode",
    "floating",
    "integer",
    "load_store",
    "warp",
]
