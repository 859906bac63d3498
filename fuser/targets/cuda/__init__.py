"""NVIDIA GPUs: CUDA C++, compiled by NVRTC, and run by the driver or in the simulator."""
