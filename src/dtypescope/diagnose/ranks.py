"""Adds what only the other ranks of a merged trace show to the leading rank's findings."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import get_args

from dtypescope.data import Facts, Finding, Severity
from dtypescope.data.ranks import every_rank, is_collateral, rank_of


def with_other_ranks(
    facts: Facts, findings: tuple[Finding, ...], diagnose: Callable[[Facts], tuple[Finding, ...]]
) -> tuple[Finding, ...]:
    """A fault that several ranks share is one finding. A rank that stopped because another did gets none."""
    trained = {name for rank in every_rank(facts) for name, param in rank.params.items() if param.arrivals}

    def is_used_elsewhere(finding: Finding) -> bool:
        """Each rank's batch may take another branch. Where the engine minds, that is `ranks-disagree`."""
        return finding.rule == "unused-parameter" and finding.severity != "error" and trained.issuperset(finding.where)

    merged = list(findings)
    disputed = {name for f in findings if (f.rule, f.severity) == ("ranks-disagree", "error") for name in f.where}
    for rank in facts.other_ranks:
        stopped = rank.error is not None and (facts.error is not None or bool(disputed)) and is_collateral(rank.error)
        for finding in diagnose(replace(rank, error=None) if stopped else rank):
            known = any(finding.rule == other.rule and _same_fault(finding, other) for other in merged)
            folded = any(finding.title in other.consequences for other in merged)
            if not known and not folded and not (finding.where and disputed.issuperset(finding.where)):
                merged.append(replace(finding, title=f"On rank {rank_of(rank)}: {finding.title}", op=None))
    merged = [finding for finding in merged if not is_used_elsewhere(finding)]
    return tuple(sorted(merged, key=lambda finding: (get_args(Severity).index(finding.severity), _is_a_guess(finding))))


def _is_a_guess(finding: Finding) -> bool:
    return finding.rule == "unexplained-error"


def _same_fault(finding: Finding, other: Finding) -> bool:
    return not _is_a_guess(finding) or other.title.endswith(finding.title)
