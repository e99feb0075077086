"""Writes one rank's trace, even when its launcher ends it because another rank crashed."""

from __future__ import annotations

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from types import FrameType

from dtypescope.data import Facts, files
from dtypescope.data.ranks import rank_file, rank_of
from dtypescope.errors import TraceFileError
from dtypescope.record.engines.observer import this_rank


class Terminated(BaseException):
    """SIGTERM, as an exception, so that the trace can end properly. Its name is `data.ranks.TERMINATED`."""


class RankFile:
    """Inside it, SIGTERM waits until the trace is written, and then ends the process as it would have.

    With no folder it does nothing. A handler that the program has set is left alone.
    """

    def __init__(self, folder: str | PathLike[str] | None) -> None:
        self._folder = None if folder is None else Path(folder).expanduser().absolute()  # scripts change directory
        self._handling = self._interruptible = self._signalled = False

    def __enter__(self) -> RankFile:
        if self._folder is None:
            return self
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            rank_file(self._folder, this_rank()[0]).unlink(missing_ok=True)  # an old one would pass for this run's
        except OSError as error:
            raise TraceFileError(f"Can't write traces in {self._folder}: {error.strerror}.") from error
        is_main = threading.current_thread() is threading.main_thread()
        self._handling = is_main and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        if self._handling:
            signal.signal(signal.SIGTERM, self._on_signal)
        return self

    def __exit__(self, *_: object) -> None:
        if self._handling and signal.getsignal(signal.SIGTERM) == self._on_signal:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            if self._signalled:
                with suppress(OSError, ValueError):
                    sys.stdout.flush()
                signal.raise_signal(signal.SIGTERM)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """The training code, which SIGTERM stops at once."""
        __tracebackhide__ = True
        self._interruptible = True
        try:
            if self._signalled:
                self._on_signal(signal.SIGTERM, None)
            yield
        finally:
            self._interruptible = False

    def write(self, facts: Facts) -> None:
        """A failure to write must never replace the user's own exception."""
        if self._folder is not None:
            try:
                files.write_atomically(rank_file(self._folder, rank_of(facts)), files.dumps(facts))
            except OSError as error:
                print(f"dtypescope couldn't write its trace in {self._folder}: {error.strerror}.", file=sys.stderr)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self._signalled = True
        # A launcher's first signal may be followed by others, and a framework's handler may hand on to this one.
        if self._interruptible:
            self._interruptible = False
            raise Terminated("The process was sent SIGTERM, as a launcher does when another rank fails.")
