"""Dumps, traces and pictures."""
