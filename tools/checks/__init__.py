"""The parts of tools/gpu_check.py: the cases, the processes that run them, and the tables."""
