"""Reads what `cuModuleLoadData` is given: a cubin, which is an ELF file, or PTX."""

from __future__ import annotations

import ctypes
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass

_REGISTER_COUNT = b"\x04\x2f\x08\x00"  # starts a record in .nv.info: a symbol's index, then its registers


@dataclass(frozen=True)
class Image:
    ptx: str
    is_cubin: bool
    capability: int
    cuda_version: int  # of the compiler, as 1000 × major + 10 × minor
    registers: int = 0


def read_image(address: int) -> Image | None:
    """None if it is neither kind, or a cubin without the PTX that `-lineinfo` embeds."""
    sections = dict(_sections(address)) if ctypes.string_at(address, 4) == b"\x7fELF" else None
    text = ctypes.string_at(address) if sections is None else sections.get(b".nv_debug_ptx_txt", b"")
    ptx = text.replace(b"\0", b"\n").decode(errors="replace")
    header = re.search(r"\.version (\d+)\.(\d+)\s+\.target sm_(\d+)", ptx)
    if not header:
        return None
    major, minor, capability = map(int, header.groups())
    cuda_version = 1000 * (major + 4) + 10 * minor  # PTX 8.x came with CUDA 12.x, and 9.x with 13.x
    if sections is None:
        return Image(ptx, False, capability, cuda_version)
    counts = re.findall(_REGISTER_COUNT + b"....(....)", sections[b".nv.info"], re.DOTALL)
    return Image(ptx, True, capability, cuda_version, max(int.from_bytes(n, "little") for n in counts))


def _sections(address: int) -> Iterator[tuple[bytes, bytes]]:
    table, entry_size, count, names_index = struct.unpack("<40xQ10xHHH", ctypes.string_at(address, 64))
    entries = [
        struct.unpack("<I20xQQ", ctypes.string_at(address + table + i * entry_size, 40)) for i in range(count)
    ]
    names = address + entries[names_index][1]
    for name_offset, offset, size in entries:
        name = ctypes.string_at(names + name_offset)
        if name in (b".nv_debug_ptx_txt", b".nv.info"):
            yield name, ctypes.string_at(address + offset, size)
