"""Sources to binaries, by the cheapest way: memory, then disk, then a compiler."""

from __future__ import annotations

import hashlib
import os
import tempfile
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from fuser.cache.disk import disk_cache
from fuser.debug import trace
from fuser.errors import CompileError, OptionError
from fuser.forks import new_lock
from fuser.ir.launch import Binary, Source
from fuser.profile import record_binary
from fuser.targets.target import Compiler

MEMORY_CACHE_KERNELS = 512
_memory: OrderedDict[str, Binary] = OrderedDict()
_memory_lock = new_lock()


def clear_memory_cache() -> None:
    with _memory_lock:
        _memory.clear()


def obtain_binaries(
    sources: Sequence[Source], make_compiler: Callable[[], Compiler]
) -> list[Binary | Exception]:
    """Compile in parallel. A kernel that fails gives its CompileError, and doesn't stop the others."""
    trace.follow_environment()
    with new_lock():  # compilers have locks of their own, which a forked child must not inherit
        return _obtain_all(sources, make_compiler()) if sources else []


def _obtain_all(sources: Sequence[Source], compiler: Compiler) -> list[Binary | Exception]:
    distinct = list(dict.fromkeys(sources))
    obtain = partial(_obtain, compiler=compiler)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if min(len(distinct), cores) == 1:
        results = list(map(obtain, distinct))
    else:
        # A pool of the call's own, since a kept one has no threads after a fork.
        with ThreadPoolExecutor(min(cores, 16), thread_name_prefix="fuser-compile") as pool:
            results = list(pool.map(obtain, distinct))
    by_source = dict(zip(distinct, results))
    for source, result in by_source.items():
        compiler.dump(source, result)
    return [by_source[source] for source in sources]


def _obtain(source: Source, compiler: Compiler) -> Binary | Exception:
    options = compiler.options
    if options.source_dir:
        source = _edited(source, options.source_dir, compiler.suffix)
    key = hashlib.sha256(repr((source.name, source.text, *compiler.settings)).encode()).hexdigest()
    with trace.scope("memory cache", kernel=source.name), _memory_lock:
        if key in _memory:
            _memory.move_to_end(key)
            return _memory[key]

    disk = disk_cache(options.cache_dir, options.cache_mib)
    with trace.scope("disk cache", kernel=source.name):
        binary = disk.load(key, source)
    from_disk = binary is not None
    if binary is None:
        try:
            with trace.scope(compiler.name, kernel=source.name):
                binary = compiler.compile(source)
        except CompileError as error:
            return error
        with trace.scope("disk cache store", kernel=source.name):
            disk.store(key, binary)
    record_binary(from_disk)

    with _memory_lock:
        _memory[key] = binary
        if len(_memory) > MEMORY_CACHE_KERNELS:
            _memory.popitem(last=False)
    return binary


def _edited(source: Source, folder: Path, suffix: str) -> Source:
    """The kernel as it stands in `folder`, where it is first written if absent."""
    path = folder / f"{source.name}{suffix}"
    try:
        if not path.exists():
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
                file.write(source.text.encode())
            os.replace(file.name, path)  # so that another rank never reads half a file
        return Source(source.name, path.read_text(encoding="utf-8", errors="replace"))
    except OSError as error:
        raise OptionError(
            f"source_dir (FUSER_SOURCE_DIR) must be a folder that can be written: {error}"
        ) from error
