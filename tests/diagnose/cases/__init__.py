"""Training runs with a known fault, or with none, written without sight of the rules that judge them."""

from . import (
    adapters,
    checkpointing,
    graph,
    look_alikes,
    loop,
    mismatch,
    numerics,
    practice,
    precision,
    scaling,
    wiring,
)
from .kit import CASES

__all__ = [
    "CASES",
    "adapters",
    "checkpointing",
    "graph",
    "look_alikes",
    "loop",
    "mismatch",
    "numerics",
    "practice",
    "precision",
    "scaling",
    "wiring",
]
