"""The passes over kernel IR that only a GPU needs."""
