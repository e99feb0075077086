"""The IPython shell that is running, if any. It never imports IPython."""

from __future__ import annotations

import sys
from typing import Any


def running_shell() -> Any:
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()


def in_notebook() -> bool:
    return hasattr(running_shell(), "kernel")
