"""The command line. A command's module is imported only when it runs, so `--help` never waits for torch."""

from __future__ import annotations

import importlib
import sys
import traceback
from collections.abc import Sequence

from dtypescope.cli.arguments import parse
from dtypescope.cli.console import INTERRUPTED, UNUSABLE, Console
from dtypescope.errors import DtypescopeError

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit code."""
    argv = sys.argv[1:] if argv is None else argv
    try:
        args = parse(argv)
    except DtypescopeError as error:
        with Console(as_json="--json" in argv) as console:
            console.refuse(str(error))
        return UNUSABLE
    with Console(as_json=getattr(args, "json", False)) as console:
        try:
            return int(importlib.import_module(f"{__name__}.{args.command}").main(args, console))
        except (DtypescopeError, OSError) as error:
            console.refuse(str(error))
            return UNUSABLE
        except KeyboardInterrupt:
            console.refuse("Interrupted.")
            return INTERRUPTED
        except Exception as error:  # Python's own exit code, 1, would tell CI that a fault was found
            traceback.print_exc()
            console.refuse(f"That is a bug in dtypescope, not in your input: {error!r}")
            return UNUSABLE
