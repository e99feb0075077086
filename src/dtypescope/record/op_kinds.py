"""What the recorder needs to know about an operator, worked out once from its schema and name."""

from __future__ import annotations

from typing import Any, NamedTuple

from dtypescope.record import private

MATMULS = frozenset({"mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward"})
_CASTS = frozenset({"_to_copy", "to", "type_as", "copy_"})
_BOOKKEEPING = frozenset({"_unsafe_view", "is_same_size", "record_stream", "is_pinned", "_has_same_storage_numel"})
# Their outputs are uninitialised, not ready yet, or have no memory behind them.
_UNREADABLE = ("empty", "new_empty", "_efficientzero", "resize_", "set_", "c10d", "_c10d", "fsdp", "_foreach", "_fused")
# They only move values, so their inputs' ranges hold for them too.
_MOVES = frozenset({"clone", "cat", "stack", "neg", "slice_backward", "select_backward", "repeat", "constant_pad_nd"})


class OpKind(NamedTuple):
    name: str
    skip: bool  # a pure view, or bookkeeping
    special: bool  # needs a look before it is recorded
    mutates: bool
    measure: bool
    is_cast: bool


def kind_of(op: Any) -> OpKind:
    schema = private.schema(op)
    if schema is None:
        return OpKind(op.name(), False, False, False, True, False)
    namespace, _, name = schema.name.partition("::")
    if namespace != "aten":
        name = f"{namespace}.{name}"
    is_view = op.is_view and not private.is_composite(op)
    special = name in ("detach", "_local_scalar_dense")
    keep = special or name == "lift_fresh" or (name == "view" and schema.overload_name == "dtype")
    skip = (is_view and not keep) or name in _BOOKKEEPING or name.startswith(("profiler.", "prim.", "sym_"))
    measure = not name.startswith(_UNREADABLE) and name not in _MOVES and name != "detach"
    return OpKind(name, skip, special, schema.is_mutable, measure, name in _CASTS)
