"""The shapes of one row's lanes. Forward is on the left; gradients mirror it on the right."""

from __future__ import annotations

from collections.abc import Iterable

from dtypescope.render.drawing import Dot, Line, Shape
from dtypescope.render.flow.model import Flow, Row, Wire
from dtypescope.render.theme import GREY, TONES, colour

LANE = 14
STROKE = 2.6
MIDDLE = 12  # of a row's first line, where its node sits
LEGEND = "Lines are tensors, coloured by dtype: activations run down the left, and gradients back up the right."
WEIGHT_WORDS = {
    "frozen": ("plain", "frozen"),
    "ok": ("plain", "trains"),
    "not-reached": ("plain", "trains"),
    "zero": ("warning", "zero grad"),
    "missing": ("error", "no grad"),
    "nonfinite": ("error", "inf/NaN"),
}


def width(flow: Flow) -> int:
    return flow.lanes * LANE + 10


def arriving(row: Row) -> list[Wire]:
    """The wires that cross a caption set above this row."""
    tapped = {wire.lane for wire in row.wires if wire.kind == "tap" and wire.gradient}
    above = (wire for wire in row.wires if wire.kind in ("through", "end"))
    return [Wire("through", wire.lane, wire.dtype, wire.gradient or wire.lane in tapped) for wire in above]


def shapes(
    flow: Flow, row: Row | None, wires: Iterable[Wire], edge: float, top: float, bottom: float, *, backward: bool
) -> list[Shape]:
    """A row's wires and node. Lane 0 is next to `edge`: the left one going forward, the right one going back."""

    def x_of(lane: int) -> float:
        offset = 13 + min(lane, flow.lanes - 1) * LANE
        return edge - offset if backward else edge + offset

    y = top + MIDDLE
    node = x_of(row.lane or 0) if row else 0
    lines = []
    for wire in wires:
        if backward and not wire.gradient:
            continue
        x, hue = x_of(wire.lane), colour(wire.dtype)
        start, end = {"through": (top, bottom), "out": (y, bottom)}.get(wire.kind, (top, y))
        if wire.kind == "through" or x == node:
            lines.append(Line(((x, start), (x, end)), hue, STROKE))
        elif wire.kind == "out":
            lines.append(Line(((node, y), (x, y), (x, y + MIDDLE)), hue, STROKE, curved=True))
            lines.append(Line(((x, y + MIDDLE), (x, bottom)), hue, STROKE))
        else:
            turn = x + (LANE if node > x else -LANE)
            lines.append(Line(((x, top), (x, y), (turn, y)), hue, STROKE, curved=True))
            lines += [Line(((turn, y), (node, y)), hue, STROKE)] if turn != node else []
    return [*lines, *(_node(row, node, y, backward) if row else ())]


def _node(row: Row, x: float, y: float, backward: bool) -> list[Dot]:
    if row.lane is None or (backward and not row.gradient):
        return []
    failed = [mark.text for mark in row.marks if mark.text.startswith("failed")]
    if failed and (failed[0] != "failed") == backward:
        return [Dot(x, y, 4, TONES["error"], "cross")]
    hue = colour(row.dtype) if row.dtype else GREY
    if row.casts and not backward:
        return [Dot(x, y, 7, hue, "diamond")]
    return [Dot(x, y, 3.5 if row.kind == "ops" else 4.5, hue)]
