"""Builds the stand-in library, and the environment that puts a process under it."""

from __future__ import annotations

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
LIBRARY_VARIABLE = "STANDIN_LIBRARY"  # set in every process under the stand-in

# driver_types.h wants these of a header that comes only with nvcc.
_HOST_DEFINES = """
#define __device_builtin__
#define __host__
#define __device__
#define __align__(n) __attribute__((aligned(n)))
#define __builtin_align__(n) __align__(n)
"""


def _headers() -> Path | None:
    """CUDA's headers, from the wheel of the runtime that this torch uses."""
    wheels = Path(torch.__file__).parent.parent / "nvidia"
    major = (torch.version.cuda or "").partition(".")[0]
    folder = wheels / ("cuda_runtime" if major == "12" else f"cu{major}") / "include"
    return folder if (folder / "cuda.h").exists() else None


def why_unavailable() -> str | None:
    if sys.platform != "linux" or not torch.version.cuda:
        return "the stand-in driver needs a CUDA build of torch on Linux"
    if not _headers():
        return "the stand-in driver needs the headers in the nvidia-cuda-runtime wheel"
    if not shutil.which("g++"):
        return "the stand-in driver needs g++"
    return None


def build() -> Path:
    """One library stands for both libcuda and libcudart. It is kept until its sources or CUDA change."""
    sources = sorted(HERE.glob("*.cpp"))
    text = b"".join(path.read_bytes() for path in [*sources, HERE / "machine.h"])
    folder = ROOT / "build" / "standin" / f"cuda{torch.version.cuda}-{hashlib.sha256(text).hexdigest()[:12]}"
    library = folder / "libcuda.so.1"
    if not library.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:  # two test workers may be here at once
            Path(scratch, "crt").mkdir()
            Path(scratch, "crt", "host_defines.h").write_text(_HOST_DEFINES)
            built = Path(scratch, library.name)
            command = ["g++", "-std=c++17", "-O1", "-shared", "-fPIC", f"-Wl,-soname,{library.name}"]
            command += [f"-I{scratch}", f"-I{_headers()}", *map(str, sources), "-ldl", "-o", str(built)]
            subprocess.run(command, check=True)
            built.replace(library)
    return library


def environment() -> dict[str, str]:
    library = build()
    variables = dict(os.environ)
    for name, first in (
        ("LD_LIBRARY_PATH", str(library.parent)),
        ("LD_PRELOAD", library.name),  # by name, since this list can't hold a path with a space
        ("PYTHONPATH", f"{HERE / 'site'}:{ROOT}"),
    ):
        variables[name] = ":".join(filter(None, [first, variables.get(name)]))
    variables[LIBRARY_VARIABLE] = str(library)
    variables["CUDA_VISIBLE_DEVICES"] = "0,1"
    variables.pop("FUSER_TARGET", None)  # the tensors' own device is the point
    return variables
