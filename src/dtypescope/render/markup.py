"""A tiny element builder. Every `str` is escaped, so names and messages can only ever be text."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeAlias

from markupsafe import Markup, escape

Child: TypeAlias = "str | Iterable[Child] | None"
CLASS_PREFIX = "ds-"  # keeps the host page's rules for names such as "row" away
_VOID = frozenset({"br", "img", "meta", "wbr"})


def join(children: Iterable[Child], separator: str = "") -> Markup:
    """The children side by side. None is left out, and nested iterables are flattened."""
    parts = [escape(child) if isinstance(child, str) else join(child) for child in children if child is not None]
    return Markup(str.join(escape(separator) if separator else "", parts))


def el(spec: str, *children: Child, **attributes: object) -> Markup:
    """`el("td.number", text, colspan=2)`. Underscores in attribute names become hyphens.

    `spec` is a tag and its classes. An attribute of None or False is left out, and one of True has no value.
    """
    tag, *classes = spec.split(".")
    if classes:
        attributes["class"] = " ".join(CLASS_PREFIX + name for name in classes if name) or None
    written = "".join(
        f" {name.replace('_', '-')}" + ("" if value is True else f'="{escape(str(value))}"')
        for name, value in attributes.items()
        if value is not None and value is not False
    )
    return Markup(f"<{tag}{written}>" if tag in _VOID else f"<{tag}{written}>{join(children)}</{tag}>")
