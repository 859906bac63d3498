"""The parts of tools/benchmark.py: both compilers' figures, what machine code tells, and the aims."""
