"""Tools for developing fuser. They are not part of the package."""
