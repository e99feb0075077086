"""Follows a tensor back to where it got its dtype."""

from __future__ import annotations

from typing import Literal, NamedTuple

from dtypescope.data import Operand
from dtypescope.diagnose import wording as say
from dtypescope.diagnose.evidence import Evidence


class DtypeOrigin(NamedTuple):
    kind: Literal["batch", "weight", "cast", "made"]
    dtype: str
    module: str | None
    op: int | None
    name: str | None = None


def dtype_origin(ev: Evidence, operand: Operand) -> DtypeOrigin:
    dtype = operand.dtype
    while operand.name is None and operand.op is not None:
        op = ev.ops[operand.op]
        same = [x for x in op.inputs if x.dtype == dtype]
        if not same:
            outside = op.call is None and operand.op not in ev.from_weights
            kind: Literal["batch", "cast", "made"] = "batch" if outside else "cast" if op.inputs else "made"
            if op.cast == "autocast":
                kind = "cast"
            return DtypeOrigin(kind, dtype, ev.module_at(operand.op), operand.op)
        # A layer's own weights decide its output's dtype; a scalar doesn't.
        operand = max(same, key=lambda x: (x.name is not None, bool(x.shape)))
    if operand.name is None:
        return DtypeOrigin("made", dtype, None, None)
    return DtypeOrigin("weight", dtype, operand.name.rpartition(".")[0] or operand.name, None, operand.name)


def describe(ev: Evidence, origin: DtypeOrigin) -> str:
    """As in "fp16 from a cast in `norm` at model.py:9"."""
    if origin.name is not None:
        return f"{origin.dtype} from `{say.short(origin.name)}`"
    if origin.op is None:
        return f"{origin.dtype} from a tensor made before the trace"
    op = ev.ops[origin.op]
    if origin.kind == "batch":
        return f"{origin.dtype} from the batch" + (f" (made{say.at(ev, op.source)})" if op.source is not None else "")
    if op.cast == "autocast" and (region := ev.autocast_at(op)):
        return f"{origin.dtype} from autocast {say.inside(origin.module)} ({say.entered(ev, region)})"
    if op.name == "input":
        return f"{origin.dtype} from a plain tensor kept {say.inside(origin.module)}, which `model.to()` doesn't cast"
    return f"{origin.dtype} from {say.op_at(ev, origin.op)}"
