"""The entries of the table from ATen ops to fusion IR. Importing a module registers its ops."""

from fuser.capture.lowerings import (
    activations,
    creation,
    indexing,
    normalization,
    pointwise,
    reductions,
    views,
)

__all__ = ["activations", "creation", "indexing", "normalization", "pointwise", "reductions", "views"]
