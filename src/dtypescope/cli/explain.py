"""`dtypescope explain`."""

from __future__ import annotations

import argparse

from dtypescope.cli.console import HEALTHY, Console
from dtypescope.diagnose import RULES, Rule, explain
from dtypescope.render.sweep import aligned


def main(args: argparse.Namespace, console: Console) -> int:
    if args.rule is None:
        listing = aligned([(rule.id, rule.title) for rule in RULES.values()])
        console.report("\n".join(listing), {"rules": [_entry(rule) for rule in RULES.values()]})
    else:
        console.report(explain(args.rule), _entry(RULES[args.rule]))
    return HEALTHY


def _entry(rule: Rule) -> dict[str, str]:
    return {"rule": rule.id, "title": rule.title, "explanation": rule.explanation, "fix": rule.remedy}
