"""A fusion JIT for PyTorch graphs."""
