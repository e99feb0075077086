"""`dtypescope show`."""

from __future__ import annotations

import argparse

from dtypescope.cli.console import Console
from dtypescope.cli.reporting import report_trace
from dtypescope.result import load


def main(args: argparse.Namespace, console: Console) -> int:
    trace = load(args.trace)
    return report_trace(trace, args, console, trace.to_markdown().rstrip() if args.markdown else None)
