"""A rule is one function from `Evidence` to `Claim`s, registered with its entry in the reference."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from dtypescope.data import Severity
from dtypescope.diagnose.evidence import Evidence

# Symptoms that a claim can account for. A parameter's name stands for its absent gradient.
CRASH, NONFINITE, ZEROS = "<crash>", "<nonfinite>", "<zeros>"


@dataclass(frozen=True)
class Claim:
    """A finding before ranking. It is folded away if earlier claims already explain all that it does."""

    severity: Severity
    title: str
    message: str
    fix: str
    where: Iterable[str | None] = ()
    source: int | None = None
    code: str | None = None
    op: int | None = None
    changes: Sequence[dict[str, object]] = ()
    explains: Iterable[str] = ()


Check = Callable[[Evidence], Iterable[Claim]]


@dataclass(frozen=True)
class Rule:
    id: str
    family: str
    rank: int  # lower is nearer the root, and so claims a symptom first
    title: str
    explanation: str
    remedy: str
    check: Check = field(repr=False)


RULES: dict[str, Rule] = {}


def rule(rule_id: str, family: str, *, rank: int, title: str, remedy: str) -> Callable[[Check], Check]:
    """Register a rule. The function's docstring is its explanation in the reference."""

    def register(check: Check) -> Check:
        if rule_id in RULES:
            raise ValueError(f"There is already a rule {rule_id}.")
        explanation = " ".join((check.__doc__ or "").split())
        RULES[rule_id] = Rule(rule_id, family, rank, title, explanation, remedy, check)
        return check

    return register
