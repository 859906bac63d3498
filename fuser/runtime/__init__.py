"""Runs a compiled program. It imports nothing of the compiler."""
