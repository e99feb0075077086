"""Progress and problems. JupyterLab shows nothing when a callback raises, so every callback goes through here."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import ipywidgets as w

from dtypescope.errors import DtypescopeError
from dtypescope.lab import kit
from dtypescope.recipe import Recipe
from dtypescope.render.markup import el
from dtypescope.render.parts import card
from dtypescope.render.words import clipped

# Emulation is process-wide, and newer kernels run widgets' callbacks on a thread beside the cells.
_ONE_AT_A_TIME = threading.RLock()


class Status:
    def __init__(self, take_offer: Callable[[Recipe], object]) -> None:
        self.progress_line = w.HTML(layout={"flex": "1 1 120px"})
        self._notice = w.HTML()
        self._offered: Recipe | None = None
        self._offer = kit.button("", self.guard(lambda: self._offered and take_offer(self._offered)), primary=True)
        self.widget = w.VBox([self._notice, kit.row(self._offer, tight=True)])
        self._depth = 0
        self._clear()

    def progress(self, words: str) -> None:
        kit.write(self.progress_line, words and el("span.muted", f"⏳ {words}", role="status"))

    def guard(self, action: Callable[[], object], *, clears: bool = True) -> Callable[..., None]:
        """`action` as a widget's callback."""

        def callback(*_: object) -> None:
            with self.reporting(clears=clears):
                action()

        return callback

    @contextmanager
    def reporting(self, *, clears: bool = True) -> Iterator[None]:
        """Shows whatever the block raises, in place of raising it."""
        with _ONE_AT_A_TIME:
            self._depth += 1
            try:
                if clears and self._depth == 1:
                    self._clear()
                yield
            except (Exception, KeyboardInterrupt, SystemExit) as error:
                self._report(error)
            finally:
                self._depth -= 1
                self.progress("")

    def _clear(self) -> None:
        kit.write(self._notice)
        kit.reveal(self._offer, False)

    def _report(self, error: BaseException) -> None:
        tone, title, remedy = _explain(error)
        kit.write(self._notice, el("div", card(tone, title, el("div.para", remedy)), role="alert"))
        offer = getattr(error, "offer", None)
        kit.reveal(self._offer, isinstance(offer, Recipe))
        if isinstance(offer, Recipe):
            self._offered = offer
            self._offer.description = "Run it as a miniature" if offer.miniature else f"Run {offer.model} instead"


def _explain(error: BaseException) -> tuple[str, str, str]:
    if isinstance(error, KeyboardInterrupt):
        return "info", "Interrupted", "Nothing was lost. Press Run step to start again."
    if isinstance(error, DtypescopeError):
        return "warning", "That couldn't be done", str(error)
    if isinstance(error, MemoryError) or "OutOfMemory" in type(error).__name__:
        return "warning", "Out of memory", "Lower the batch size or the length, or tick Miniature under More."
    return "error", f"Unexpected {type(error).__name__}", f"{clipped(str(error), 600)}\nChange a setting or run again."
