"""Rules: pure functions from facts to findings."""

from dtypescope.data import Facts, Finding


def diagnose(facts: Facts) -> tuple[Finding, ...]:
    return ()
