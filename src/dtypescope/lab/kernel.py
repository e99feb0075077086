"""What the Lab needs from the notebook's kernel. Outside one, these do the plain thing."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable
from typing import Any

from IPython.core.getipython import get_ipython
from IPython.display import display


def current_cell() -> int | None:
    """A number that changes with each cell that is run, or None outside a notebook."""
    kernel = _kernel()
    return None if kernel is None else int(kernel.shell.execution_count)


def display_widget(widget: Any) -> None:
    """Shows a widget without its own display methods, which differ between ipywidgets 7 and 8."""
    view = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
    display({"text/plain": repr(widget), "application/vnd.jupyter.widget-view+json": view}, raw=True)


def as_a_cell(action: Callable[[], object]) -> None:
    """Runs a widget's callback on the thread that runs cells, and waits for it.

    JupyterLab can be set to send widgets' messages to a "subshell" thread of ipykernel 7. There the stop button
    can't reach a step, and the step's process-wide emulation would leak into any cell that is running beside it.
    """
    loop = getattr(_kernel(), "io_loop", None)
    if loop is None or type(threading.current_thread()).__name__ != "SubshellThread":
        action()
        return
    done = threading.Event()

    def interruptible() -> None:
        try:
            between_cells = signal.signal(signal.SIGINT, signal.default_int_handler)
            try:
                action()
            finally:
                signal.signal(signal.SIGINT, between_cells)
        finally:
            done.set()

    loop.add_callback(interruptible)
    done.wait()


def _kernel() -> Any:
    return getattr(get_ipython(), "kernel", None)
