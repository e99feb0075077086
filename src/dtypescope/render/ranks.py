"""A merged trace's ranks side by side, and the parameters on which they differ."""

from __future__ import annotations

from collections import defaultdict

from markupsafe import Markup

from dtypescope.data import Facts
from dtypescope.render.markup import el, join
from dtypescope.render.parts import aside, flagged, heading, table
from dtypescope.render.words import clipped, counted, number, short_name, size, spans

HEADERS = ("rank", "outcome", "loss", "with a gradient", "peak memory")
MOST_DIFFERENCES = 12


def _ranks(facts: Facts) -> list[tuple[int, Facts]]:
    everyone = (facts, *facts.other_ranks)
    return [(rank.engine.rank if rank.engine else n, rank) for n, rank in enumerate(everyone)]


def summary(facts: Facts) -> list[tuple[str, ...]]:
    """A row under `HEADERS` for each rank."""
    rows: list[tuple[str, ...]] = []
    for index, rank in _ranks(facts):
        trainable = [param for param in rank.params.values() if param.trainable]
        fed = sum(param.grad in ("ok", "zero", "nonfinite") for param in trainable)
        outcome = clipped(str(rank.error), 70) if rank.error else "finished"
        loss = number(rank.losses[-1]) if rank.losses else ""
        peak = size(rank.memory.peak_bytes) if rank.memory else ""
        rows.append((str(index), outcome, loss, f"{fed} of {len(trainable)}", peak))
    return rows


def disagreements(facts: Facts) -> list[tuple[str, str]]:
    """Each parameter whose dtype or gradient differs between ranks, with what each rank saw."""
    ranks = _ranks(facts)
    found = []
    for name in dict.fromkeys(name for _, rank in ranks for name in rank.params):
        seen = defaultdict(list)
        for index, rank in ranks:
            param = rank.params.get(name)
            # Whether a gradient happens to be zero depends on the rank's batch.
            state = param and f"{param.dtype}, gradient {'present' if param.grad in ('ok', 'zero') else param.grad}"
            seen[state or "absent"].append(index)
        if len(seen) > 1:
            found.append((short_name(name), "; ".join(f"rank {spans(on)}: {state}" for state, on in seen.items())))
    return found


def ranks_html(facts: Facts) -> Markup:
    if not facts.other_ranks:
        return Markup()
    differing = disagreements(facts)
    verdict = flagged("ok", "The ranks agree on every dtype and on which gradients exist.")
    if differing:
        verdict = flagged("warning", f"The ranks differ on {counted(len(differing), 'parameter')}.")
    rows = [(el("span.mono", name), seen) for name, seen in differing[:MOST_DIFFERENCES]]
    return join(
        [
            heading("Ranks"),
            table(HEADERS, summary(facts)),
            el("div.para", verdict),
            table(("parameter", "what each rank saw"), rows) if rows else None,
            aside(f"The views show rank {_ranks(facts)[0][0]}."),
        ]
    )
