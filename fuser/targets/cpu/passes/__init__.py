"""The passes over kernel IR that only a CPU needs."""
