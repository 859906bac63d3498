"""The instruction set, a family to a file. Importing a family registers its rules."""

from . import async_copy, atomic, barrier, bits, cluster, compare, convert, floating  # noqa: F401, I001
from . import integer, load_store, matrix, mbarrier, warp, wgmma  # noqa: F401
from .rules import decode

__all__ = ["decode"]
