"""A stand-in for NVIDIA's driver, for tests only. See docs/runtime.md.

Under it a CUDA build of torch sees two GPUs whose memory is host memory, and kernels run in the simulator.
"""
