"""The rules, a file per family. Importing a file registers its rules."""

from dtypescope.diagnose.rules import (
    adapters,
    checkpointing,
    engines,
    fallback,
    graph,
    hardware,
    loop,
    loss,
    mismatch,
    ranges,
    rounding,
    scaling,
)

__all__ = [
    "adapters",
    "checkpointing",
    "engines",
    "fallback",
    "graph",
    "hardware",
    "loop",
    "loss",
    "mismatch",
    "ranges",
    "rounding",
    "scaling",
]
