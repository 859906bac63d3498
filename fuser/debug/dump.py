"""FUSER_DUMP: print a stage of compilation."""

from __future__ import annotations

import sys
from collections.abc import Callable

from fuser.options import STAGES, Options


def dump(options: Options, stage: str, title: str, render: Callable[[], str]) -> None:
    """Print `render()` to stderr if the options ask for `stage`; otherwise don't even call it."""
    assert stage in STAGES, stage
    if stage in options.dump:
        # The heading is a comment in CUDA, PTX and Graphviz alike. One write keeps threads apart.
        sys.stderr.write(f"// ==== {stage}: {' '.join(title.split())} ====\n{render().rstrip()}\n")
        sys.stderr.flush()
