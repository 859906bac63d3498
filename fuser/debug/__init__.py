"""Traces and dumps, which any stage may write."""
