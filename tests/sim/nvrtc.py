"""CUDA source to PTX, and a launch in one call."""

from functools import cache

import torch  # noqa: F401  (a CUDA build loads the NVRTC that it ships with)
from cuda.bindings import nvrtc

from fuser import sim


def _checked(result):
    assert result[0] == nvrtc.nvrtcResult.NVRTC_SUCCESS, result[0]
    return result[1] if len(result) > 1 else None


@cache
def compile_ptx(source, arch="90", *options):
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    flags = [flag.encode() for flag in (f"-arch=compute_{arch}", "-lineinfo", *options)]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
    log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
    _checked(nvrtc.nvrtcGetProgramLog(program, log))
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
    ptx = bytearray(_checked(nvrtc.nvrtcGetPTXSize(program)))
    _checked(nvrtc.nvrtcGetPTX(program, ptx))
    _checked(nvrtc.nvrtcDestroyProgram(program))
    return ptx.rstrip(b"\0").decode()


def run(parameters, body, grid, block, args, *, prelude="", arch="90", options=(), **keywords):
    """Launch a kernel in which `t` is the thread's index in its block and `i` its index in the grid."""
    source = f"""{prelude}
extern "C" __global__ void kernel({parameters}) {{
    const int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
    {body}
}}"""
    ptx = compile_ptx(source, arch, *options)
    return sim.launch(ptx, "kernel", (grid,), (block,), args, source=source, **keywords)
