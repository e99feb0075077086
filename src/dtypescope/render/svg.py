"""Paints shapes as SVG: inline, where it follows the page's theme, or as an image that nothing strips."""

from __future__ import annotations

import base64
from collections.abc import Iterable, Iterator
from itertools import groupby

from markupsafe import Markup

from dtypescope.render.drawing import Box, Dot, Drawing, Line, Point, Shape, Text
from dtypescope.render.markup import el
from dtypescope.render.theme import MONO, SANS
from dtypescope.render.words import printable

PAPER_INK = "#24292f"


def inline(drawing: Drawing) -> Markup:
    return _svg("svg.picture", drawing, role="img", aria_label=drawing.title)


def image(drawing: Drawing) -> Markup:
    """An `<img>` on white, since an image can't see the theme."""
    paper = Drawing(drawing.title, drawing.width, drawing.height)
    paper.add(Box(0, 0, drawing.width, drawing.height, "#fff"), *drawing.shapes)
    document = _svg("svg", paper, xmlns="http://www.w3.org/2000/svg", color=PAPER_INK)
    data = base64.b64encode(document.encode()).decode()
    return el("img.still", src=f"data:image/svg+xml;base64,{data}", alt=drawing.title)


def _svg(spec: str, drawing: Drawing, **attributes: object) -> Markup:
    width, height = _n(drawing.width), _n(drawing.height)
    style = f"text{{dominant-baseline:central}}.ds-mono{{font-family:{MONO}}}" if "xmlns" in attributes else None
    return el(
        spec,
        style and el("style", style),
        elements(drawing.shapes),
        width=width,
        height=height,
        viewBox=f"0 0 {width} {height}",
        font_family=SANS,
        font_size=11,
        fill="currentColor",
        **attributes,
    )


def elements(shapes: Iterable[Shape]) -> Iterator[Markup]:
    """Neighbouring shapes that look alike share one `<path>`, which keeps reports small."""
    for look, alike in groupby(shapes, key=_look):
        if look is None:
            yield from (_text(shape) for shape in alike if isinstance(shape, Text))
        else:
            yield el("path", d="".join(_outline(shape) for shape in alike if not isinstance(shape, Text)), **look)


def _look(shape: Shape) -> dict[str, object] | None:
    if isinstance(shape, Box):
        opacity = None if shape.opacity == 1 else f"{shape.opacity:.2g}"
        return {"fill": shape.fill, "fill_opacity": opacity, "stroke": shape.fill if shape.outline else None}
    if isinstance(shape, Line):
        dashes = "4 3" if shape.dashed else None
        return {"fill": "none", "stroke": shape.colour, "stroke_width": shape.width, "stroke_dasharray": dashes}
    if isinstance(shape, Dot):
        return {"stroke": shape.colour, "stroke_width": 2.2} if shape.form == "cross" else {"fill": shape.colour}
    return None


def _outline(shape: Box | Line | Dot) -> str:
    if isinstance(shape, Box):
        return f"M{_at((shape.x, shape.y))}h{_n(shape.width)}v{_n(shape.height)}h{_n(-shape.width)}z"
    if isinstance(shape, Line):
        return f"M{_at(shape.points[0])}{'Q' if shape.curved else ' '}{' '.join(map(_at, shape.points[1:]))}"
    x, y, r, d = shape.x, shape.y, _n(shape.radius), _n(2 * shape.radius)
    if shape.form == "cross":
        return f"M{_at((x - shape.radius, y - shape.radius))}l{d} {d}m0-{d}l-{d} {d}"
    start = _at((x - shape.radius, y))
    if shape.form == "diamond":
        return f"M{start}l{r}-{r} {r} {r}-{r} {r}z"
    return f"M{start}a{r} {r} 0 1 1 0 .1"


def _text(shape: Text) -> Markup:
    return el(
        "text.mono" if shape.mono else "text",
        printable(shape.text),
        x=_n(shape.x),
        y=_n(shape.y),
        fill=None if shape.colour == "currentColor" else shape.colour,
        font_size=None if shape.size == 11 else shape.size,
        font_weight="600" if shape.bold else None,
        text_anchor=None if shape.anchor == "start" else shape.anchor,
    )


def _n(value: float) -> str:
    return f"{value:.1f}".removesuffix(".0")


def _at(point: Point) -> str:
    return f"{_n(point[0])} {_n(point[1])}"
