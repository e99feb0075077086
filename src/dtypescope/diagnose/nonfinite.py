"""Follows an infinity or a NaN back to the op that made it, past deliberate `-inf` masks."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

from dtypescope.data import Event, Op, Param
from dtypescope.data.dtypes import FP16, HALF, LIMITS, is_float
from dtypescope.diagnose.evidence import Evidence, takes_values

_MASK = -1  # an infinity that someone asked for
_CONSTANTS = ("input", "lift_fresh")
SINGULAR = {"div", "div_", "log", "log2", "log10", "log1p", "rsqrt", "reciprocal", "pow", "sqrt", "xlogy", "atanh"}
Mechanism = Literal["labels", "epsilon", "constant", "overflow", "other"]


class Outbreak(NamedTuple):
    """The first infinity or NaN that mattered."""

    stage: Literal["forward", "backward", "update"]
    origin: int | None  # the op that made it
    mechanism: Mechanism
    detail: int | None = None  # the op with the guard constant, or the first bad op of backward
    params: tuple[Param, ...] = ()


def origins(ev: Evidence) -> dict[int, int]:
    """For each op whose output isn't finite, the op where that began."""
    found: dict[int, int] = {}
    severity: dict[int, int] = {}
    for index, op in enumerate(ev.ops):
        if op.low is None:
            if not found or not takes_values(op) or not is_float(op.dtype):
                continue
        elif not op.nonfinite:
            continue
        tainted = [x.op for x in op.inputs if x.op is not None and x.op in found]
        worst = max(tainted, key=lambda x: (found[x] != _MASK, severity[x], -found[x]), default=None)
        if op.low is None:
            if worst is not None:
                found[index], severity[index] = found[worst], severity[worst]
            continue
        severity[index] = 3 if math.isnan(op.low) else 2 if op.high == math.inf else 1
        if worst is not None and (found[worst] != _MASK or severity[index] <= severity[worst]):
            found[index] = found[worst]
        else:
            asked_for = any(map(math.isinf, op.scalars)) or (op.name in _CONSTANTS and severity[index] == 1)
            found[index] = _MASK if asked_for and severity[index] < 3 else index
    return {index: origin for index, origin in found.items() if origin != _MASK}


def outbreak(ev: Evidence) -> Outbreak | None:
    """Whatever is non-finite after the first outbreak is its consequence."""
    for index, event in enumerate(ev.facts.events):
        found = None
        if event.kind in ("backward", "grad"):
            found = _in_pass(ev, index, event)
        elif event.kind == "update":
            found = _in_update(ev, index, event)
        if found is not None:
            return found
    if ev.passes:
        return None
    made = ev.analysis(origins)
    # With no loss to judge by, only a NaN counts: logits may hold -inf on purpose.
    crashed_on = [operand.op for operand in ev.error.operands] if ev.error else []
    bad = [op for op in (*ev.ends, *crashed_on) if op is not None and op in made and ev.ops[op].high != ev.ops[op].high]
    bad = bad or [op for op in ev.ends if op in made and ev.ops[op].high == math.inf]
    return _classified(ev, "forward", made[bad[0]]) if bad else None


def _in_pass(ev: Evidence, index: int, event: Event) -> Outbreak | None:
    if event.loss is not None and not math.isfinite(event.loss):
        made = ev.analysis(origins)
        origin = next((made[root.op] for root in event.roots if root.op is not None and root.op in made), None)
        return Outbreak("forward", None, "other") if origin is None else _classified(ev, "forward", origin)
    spoilt = ev.analysis(_spoilt_gradients).get(index)
    if not spoilt:
        return None
    made = ev.analysis(origins)
    bad = [op for op in range(event.first_op, event.end_op) if op in made and ev.ops[op].phase == "backward"]
    results = [op for op in bad if not any(ev.ops[user].phase == "backward" for user in ev.consumers.get(op, []))]
    origin = min((made[op] for op in results or bad), default=None)
    if event.scale is not None and event.scale > 1 and _scale_explains(ev, origin):
        return None
    if origin is None:
        return Outbreak("backward", None, "other", params=tuple(spoilt))
    first = next(op for op in bad if made[op] == origin)
    found = _classified(ev, "backward", origin)
    return found._replace(detail=first if found.detail is None else found.detail, params=tuple(spoilt))


def _spoilt_gradients(ev: Evidence) -> dict[int, list[Param]]:
    spoilt: dict[int, list[Param]] = {}
    for param in ev.params:
        for arrival in param.arrivals:
            if arrival.peak is not None and not math.isfinite(arrival.peak):
                spoilt.setdefault(arrival.event, []).append(param)
    return spoilt


def _scale_explains(ev: Evidence, origin: int | None) -> bool:
    """An overflow that a smaller loss scale cures, which is how a scaler calibrates."""
    if origin is None:
        return True
    op = ev.ops[origin]
    if op.phase == "scale":
        return True
    return op.phase == "backward" and _touches_fp16(op) and not _divides_by_zero(ev, op)


def _touches_fp16(op: Op) -> bool:
    return op.dtype == "fp16" or any(operand.dtype == "fp16" for operand in op.inputs)


def _in_update(ev: Evidence, index: int, event: Event) -> Outbreak | None:
    spoilt = tuple(p for p in ev.params if any(update.event == index and not update.finite for update in p.updates))
    spoilt = tuple(p for p in spoilt if p.low is None or p.high is None or math.isfinite(p.low + p.high))
    if not spoilt:
        return None
    step = range(event.first_op, event.end_op)
    writes = [op for op in step if any(operand.name == spoilt[0].name for operand in ev.ops[op].inputs)]
    seen = [op for op in step if ev.ops[op].nonfinite]
    return Outbreak("update", next(iter(seen[:1] + writes[-1:]), None), "other", params=spoilt)


def _classified(ev: Evidence, stage: Literal["forward", "backward"], origin: int) -> Outbreak:
    op = ev.ops[origin]
    if stage == "forward" and _counts_nothing(ev, origin):
        return Outbreak(stage, origin, "labels")
    if (guard := _lost_guard(ev, origin)) is not None:
        return Outbreak(stage, origin, "epsilon", guard)
    if op.phase == "backward" or op.name in _CONSTANTS:
        return Outbreak(stage, origin, "other")
    if op.dtype in HALF and (constant := _huge_constant(ev, origin)) is not None:
        return Outbreak(stage, origin, "constant", constant)
    return Outbreak(stage, origin, "overflow" if overflows(ev, op) else "other")


def overflows(ev: Evidence, op: Op) -> bool:
    """Finite inputs gave a value too large for fp16, which is not the same as dividing by zero."""
    if op.dtype != "fp16" or op.name in _CONSTANTS or _divides_by_zero(ev, op):
        return False
    tainted = [ev.ops[x.op] for x in op.inputs if x.op is not None and ev.ops[x.op].nonfinite]
    if tainted:  # a product that is added to a -inf mask in the same kernel
        return op.name in ("addmm", "baddbmm") and all(
            mask.high is not None and mask.high < math.inf for mask in tainted
        )
    undefined = op.name.rstrip("_") in ("sqrt", "log", "acos", "asin", "pow", "std", "var", "mean", "rsqrt")
    return not (undefined and op.low != op.low)


def _divides_by_zero(ev: Evidence, op: Op) -> bool:
    if op.name not in SINGULAR or not op.inputs or (op.name == "pow" and min(op.scalars, default=1) > 0):
        return False
    if op.name.startswith("div") and len(op.inputs) == 1:
        return 0 in op.scalars
    maker = op.inputs[-1].op
    low, high = (None, None) if maker is None else (ev.ops[maker].low, ev.ops[maker].high)
    if low is None or high is None:
        return not is_float(op.inputs[-1].dtype)
    return low == 0 or high == 0 or (low < 0 < high and not op.name.startswith("div"))


def _counts_nothing(ev: Evidence, origin: int) -> bool:
    """A mean over no labels: ignored by the loss, selected by an empty mask, or divided by a mask's zero sum."""
    op = ev.ops[origin]
    if op.name.startswith("nll_loss") and op.nonzero == 0:
        return True
    if op.shape == () and any(0 in operand.shape for operand in op.inputs):
        return True
    if not op.name.startswith("div") or not op.inputs or not _divides_by_zero(ev, op):
        return False
    if any(ev.ops[near].nonzero == 0 for near in ev.ancestors([origin], hops=5) if "nll" in ev.ops[near].name):
        return True
    divisor = op.inputs[-1].op
    counted = any(ev.ops[near].name == "sum" for near in ev.ancestors([divisor], hops=1))
    return counted and divisor not in ev.from_weights and op.inputs[0].op in ev.from_weights and len(op.shape) <= 1


def _lost_guard(ev: Evidence, origin: int) -> int | None:
    """A nearby half-precision op whose small constant was meant to keep a value off 0 or 1."""
    op = ev.ops[origin]
    if op.name not in SINGULAR and not op.name.startswith(("native_", "_foreach")):
        return None
    for near in sorted(ev.ancestors([origin, op.forward], hops=4), reverse=True):
        guard = ev.ops[near]
        if guard.phase == "backward" or guard.dtype not in HALF or guard.low is None or guard.high is None:
            continue
        if (constant := guard_constant(ev, guard)) is None:
            continue
        if (guard.high == 1) if constant > 0.5 else (guard.low <= 2 * constant or guard.low != guard.low):
            return near
    return None


def guard_constant(ev: Evidence, op: Op) -> float | None:
    """The op's constant that its dtype can't tell from 0 or 1, or whose reciprocal overflows."""
    if not op.name.startswith(("add", "clamp", "clip", "maximum", "rsub", "sub", "_to_copy", "full")) or not op.dtype:
        return None
    limits = LIMITS[op.dtype]
    fed = [ev.ops[x.op] for x in op.inputs if x.op is not None and x.op not in ev.from_weights]
    constants = [*op.scalars, *(maker.low for maker in fed if maker.low is not None and maker.low == maker.high)]
    tiny = (c for c in constants if 0 < c < 1 / limits.largest or 0 < 1 - c < limits.eps / 4)
    return next(tiny, None)


def _huge_constant(ev: Evidence, origin: int) -> int | None:
    """The op that brought in a mask fill or another constant at or past the dtype's limit."""
    op = ev.ops[origin]
    limit = LIMITS[op.dtype or "fp16"].largest
    if any(limit < abs(scalar) < math.inf for scalar in op.scalars if not op.name.startswith("div")):
        return origin
    if op.name.rstrip("_") not in ("_to_copy", "add", "sub", "where", "masked_fill", "mul", "copy"):
        return None
    for near in sorted(ev.ancestors([origin], hops=2)):
        maker = ev.ops[near]
        filled = any(-math.inf < scalar <= -FP16.largest for scalar in maker.scalars)
        fixed = near not in ev.from_weights and maker.low is not None and -math.inf < maker.low <= -FP16.largest
        if (filled or (fixed and (maker.high or 0) < FP16.largest)) and op.high != math.inf:
            return near
    return None
