"""A trace as HTML, SVG, text and figures. Imports nothing heavy; matplotlib loads with the first figure."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from dtypescope.data import Facts, Finding
from dtypescope.errors import RecipeError
from dtypescope.render.plain import markdown, text
from dtypescope.render.report import notebook_html, page_html
from dtypescope.render.views import VIEWS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["figure", "markdown", "notebook_html", "page_html", "text"]


def figure(facts: Facts, findings: Sequence[Finding], view: str = "flow") -> Figure:
    """One view as a matplotlib figure: "flow", "gradients", "ranges" or "memory"."""
    if view not in VIEWS:
        raise RecipeError(f"Unknown view {view!r}. The choices are: {', '.join(VIEWS)}.")
    from dtypescope.render.figures import paint

    return paint(VIEWS[view].drawing(facts, findings))
