"""Schedules: the primitives, their analyses, and the automatic schedulers."""
