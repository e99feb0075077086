"""The diagram as one drawing, for figures and for notebooks that strip styles."""

from __future__ import annotations

from dtypescope.render.drawing import INK, Box, Drawing, Line, Shape, Text
from dtypescope.render.flow import graph
from dtypescope.render.flow.describe import common_start
from dtypescope.render.flow.model import Band, Flow, Row, Wire
from dtypescope.render.theme import CHECKPOINT, GREY, TONES, colour
from dtypescope.render.words import clipped, tail

_ROW, _EXTRA_LINE, _MARGIN = 24, 20, 8
_NAME, _WEIGHTS, _CASTS, _GRADIENT = 52, 372, 492, 660  # columns, from the end of the forward lanes
_MUTED = "#6e7580"


def flow_drawing(flow: Flow) -> Drawing:
    left = _MARGIN + graph.width(flow)
    drawing = Drawing("Dtype flow", 2 * left + _GRADIENT + 42)
    columns = {"forward ↓": _MARGIN, "module": left + _NAME, "weights": left + _WEIGHTS, "casts": left + _CASTS}
    drawing.add(*(Text(x, 14, title, _MUTED, bold=True) for title, x in columns.items()))
    drawing.add(Text(drawing.width - _MARGIN, 14, "gradient ↑", _MUTED, anchor="end", bold=True))
    drawing.add(Line(((_MARGIN, 26), (drawing.width - _MARGIN, 26)), GREY, 0.5))
    shades: list[Shape] = []
    opened: list[tuple[int, float]] = []
    y = 28.0

    def close_to(depth: int) -> None:
        while len(opened) > depth:
            region, top = opened.pop()
            inset = 2 + min(len(opened), 2) * 2
            shades.insert(0, Box(inset, top, drawing.width - 2 * inset, y - top, _hue(flow.bands[region]), 0.08, True))

    for row in flow.rows:
        close_to(len(common_start([tuple(region for region, _ in opened), row.regions])))
        for region in row.regions[len(opened) :]:
            opened.append((region, y))
            band = flow.bands[region]
            _lanes(drawing, flow, None, graph.arriving(row), y, _ROW)
            end = drawing.code(left + 2, y + graph.MIDDLE, band.title, bold=True)
            drawing.add(Text(end + 8, y + graph.MIDDLE, clipped(band.who, int((left + 690 - end) / 5.8)), _MUTED))
            y += _ROW
        height = _ROW + _EXTRA_LINE * (max(len(row.weights), len(row.casts), 1) - 1)
        if any(mark.tone == "error" for mark in row.marks):
            shades.append(Box(2, y, drawing.width - 4, height, TONES["error"], 0.14))
        _lanes(drawing, flow, row, row.wires, y, height)
        _row(drawing, row, left, y + graph.MIDDLE)
        y += height
    close_to(0)
    drawing.shapes[:0] = shades
    legend = f"Lines are tensors, coloured by dtype. ◆ marks a cast. {flow.caption}"
    drawing.add(Text(_MARGIN, y + 16, legend if flow.rows else "No forward pass was recorded.", _MUTED))
    drawing.height = y + 32
    return drawing


def _hue(band: Band) -> str:
    return colour(band.dtype) if band.dtype else CHECKPOINT if band.style == "checkpoint" else GREY


def _lanes(drawing: Drawing, flow: Flow, row: Row | None, wires: list[Wire], y: float, height: float) -> None:
    for edge, backward in ((_MARGIN, False), (drawing.width - _MARGIN, True)):
        drawing.add(*graph.shapes(flow, row, wires, edge, y, y + height, backward=backward))


def _row(drawing: Drawing, row: Row, left: float, y: float) -> None:
    if row.dtype:
        drawing.chip(left + 2, y, row.dtype)
    if row.gradient:
        drawing.chip(left + _GRADIENT + 4, y, row.gradient)
    wide = not row.weights
    limit = left + (_GRADIENT if wide and not row.casts else _CASTS if wide else _WEIGHTS)
    name = f"{tail(row.label, 30)} {row.times}".rstrip()
    ink = GREY if row.kind == "never" else INK
    x = drawing.code(left + _NAME + min(row.depth, 6) * 10, y, name, ink, bold=row.kind in ("header", "repeat"))
    for tone, text in [*([("warning", "differs")] if row.differs else []), *row.marks]:
        if (room := int((limit - x) / 6.7) - 1) > 3:
            x = drawing.code(x + 7, y, clipped(text, room), TONES[tone], bold=tone != "plain")
    if (room := int((limit - x) / 6) - 2) > 5:
        drawing.add(Text(x + 7, y, clipped(row.detail, room), _MUTED, 10))
    for line, weight in enumerate(row.weights):
        tone, word = graph.WEIGHT_WORDS[weight.state]
        at = y + line * _EXTRA_LINE
        said = _MUTED if weight.state == "frozen" else INK if tone == "plain" else TONES[tone]
        drawing.add(Text(drawing.chip(left + _WEIGHTS, at, weight.dtype) + 5, at, word, said, bold=said != _MUTED))
    for line, cast in enumerate(row.casts):
        at = y + line * _EXTRA_LINE
        x = drawing.code(drawing.chip(left + _CASTS, at, cast.old) + 3, at, "→")
        drawing.add(Text(drawing.chip(x + 3, at, cast.new) + 5, at, cast.cause, _MUTED))
