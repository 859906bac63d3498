"""The memory spaces, and the checks and counts on each access."""
