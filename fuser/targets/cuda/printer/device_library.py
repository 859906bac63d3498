"""The helpers of csrc_templates/, of which a kernel's source gets only those that it calls.

In those files a blank line ends a helper, and a helper comes after those that it uses.
"""

from __future__ import annotations

import re
from functools import cache
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[3]
_DEFINED = re.compile(
    r"__device__ [^(]*?(\w+)\(|struct (?:__align__\S+ )?(\w+)|^typedef .* (\w+);", re.MULTILINE
)
_WORD = re.compile(r"\w+")


@cache
def _helpers() -> dict[str, str]:
    installed = _PACKAGE / "csrc_templates"
    folder = installed if installed.is_dir() else _PACKAGE.parent / "csrc_templates"
    helpers = {}
    for path in sorted(folder.glob("*.cuh")):
        for block in path.read_text().split("\n\n"):
            if match := _DEFINED.search(block):
                helpers[next(filter(None, match.groups()))] = block.strip()
    return helpers


def helpers_for(code: str) -> list[str]:
    helpers, found = _helpers(), dict[str, str]()

    def include(text: str, within: str) -> None:
        words = set(_WORD.findall(re.sub("//.*", "", text)))
        for name in helpers:
            if name in words and name != within and name not in found:
                include(helpers[name], name)
                found[name] = helpers[name]

    include(code, "")
    return list(found.values())
