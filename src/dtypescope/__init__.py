"""See what one training step really does to dtypes and gradients, and why it goes wrong.

Names load on first use, so that importing the package doesn't import torch.
"""

from __future__ import annotations

import importlib
from typing import Any

from dtypescope.version import __version__

_HOMES = {
    "CustomModel": "dtypescope.recipe",
    "DtypescopeError": "dtypescope.errors",
    "Finding": "dtypescope.data",
    "Lab": "dtypescope.lab",
    "Recipe": "dtypescope.recipe",
    "Trace": "dtypescope.result",
    "TraceCallback": "dtypescope.callback",
    "compare": "dtypescope.comparison",
    "estimate": "dtypescope.runner",
    "fix": "dtypescope.runner",
    "load": "dtypescope.result",
    "read_config": "dtypescope.recipe.configs",
    "read_log": "dtypescope.diagnose.logs",
    "run": "dtypescope.runner",
    "sweep": "dtypescope.runner",
    "trace": "dtypescope.tracing",
}
__all__ = ["__version__", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'dtypescope' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted(__all__)
