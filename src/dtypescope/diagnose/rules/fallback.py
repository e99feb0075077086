"""What is said when no rule knows why."""

from __future__ import annotations

from collections.abc import Iterator

from dtypescope.data import Failure
from dtypescope.diagnose import wording as say
from dtypescope.diagnose.evidence import Evidence
from dtypescope.diagnose.nonfinite import Outbreak, outbreak
from dtypescope.diagnose.registry import CRASH, NONFINITE, Claim, rule


@rule(
    "unexplained-error",
    "Fallback",
    rank=100,
    title="The step failed, and no rule knows why",
    remedy="Start from the op, operands and line that the finding gives.",
)
def unexplained_error(ev: Evidence) -> Iterator[Claim]:
    """The step raised, or its loss or weights stopped being finite, and no rule recognises the mechanism. The
    finding gives the op, its module, its operands and its line, and makes no guess."""
    if found := ev.analysis(outbreak):
        yield _nonfinite(ev, found)
    if ev.error is not None:
        yield _crash(ev, ev.error)


def _crash(ev: Evidence, error: Failure) -> Claim:
    if error.type == "KeyboardInterrupt":
        return Claim(
            "info",
            "The run was interrupted",
            "The trace covers what ran until then.",
            "",
            source=error.source,
            explains=[CRASH],
        )
    module = ev.facts.module_of(error.call)
    if error.op is not None:
        place = f"by {say.op_at(ev, error.op)}"
    else:
        place = (say.inside(module) if module is not None else "").join(["", say.at(ev, error.source)]).strip()
    story = f"It was raised {place}" + (f", during {error.phase}" if error.phase else "")
    story += f" (`{error.node}`)." if error.node else "."
    if error.operands:
        story += f" Operands: {', '.join(map(say.tensor, error.operands[:6]))}."
    if ev.facts.detached:
        story += " Tracing had already detached."
    return Claim(
        "error",
        f"{error.type}: {error.message.strip().partition(chr(10))[0][:200]}",
        f"{story} No rule knows why.",
        "Trace more steps with `updates=`, or the failing one with `TraceCallback(step=...)`."
        if ev.facts.detached
        else "Start from that line; the dtype flow shows everything that ran before it.",
        where=[module],
        source=error.source,
        op=error.op,
        explains=[CRASH],
    )


def _nonfinite(ev: Evidence, found: Outbreak) -> Claim:
    what = "The update makes weights non-finite" if found.stage == "update" else "The loss or output isn't finite"
    story = "The op that made it wasn't recorded."
    if found.origin is not None:
        op = ev.ops[found.origin]
        story = f"It begins at {say.op_at(ev, found.origin)}"
        story += f", from {', '.join(map(say.tensor, op.inputs[:4]))}." if op.inputs else "."
        if op.name == "input":
            story = f"A {op.dtype}{list(op.shape)} tensor already holds {say.number(op.peak)} when it comes in."
        elif any(x.op is not None and ev.ops[x.op].low == float("-inf") for x in op.inputs):
            story += " One input holds -inf; a row that is masked throughout gives NaN."
    return Claim(
        "error",
        what,
        story + say.nan_in_log(ev),
        "Check the values that reach that op; the Ranges view shows them.",
        where=[*say.names(found.params), *([] if found.origin is None else ev.modules_near(found.origin))],
        source=None if found.origin is None else ev.ops[found.origin].source,
        op=found.origin,
        explains=[NONFINITE],
    )
