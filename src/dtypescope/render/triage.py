"""What was read from a config: where each setting came from, and a fix as a diff in its own keys."""

from __future__ import annotations

from markupsafe import Markup

from dtypescope.recipe import Origin, Recipe
from dtypescope.render.markup import Child, el, join
from dtypescope.render.parts import aside, block, card, flagged, table


def setting_words(value: object) -> str:
    """A setting's value as the Lab's controls spell it."""
    if isinstance(value, bool):
        return "on" if value else "off"
    return ", ".join(value) or "none" if isinstance(value, tuple) else str(value)


def provenance_html(read: Recipe, current: Recipe) -> Markup:
    """The settings of a recipe that was `read` from configs, noting those that have been changed since."""
    if read.provenance is None:
        return Markup()

    def row(origin: Origin) -> list[Child]:
        value, now = getattr(read, origin.setting), getattr(current, origin.setting)
        changed = None if value == now else [" ", flagged("info", f"now {setting_words(now)}")]
        place = ":".join(str(part) for part in (origin.file, origin.line) if part)
        return [el("span.mono", origin.setting), [el("b", setting_words(value)), changed], origin.reason, place]

    found = read.provenance
    unmodelled = el("span.mono", ", ".join(found.unmodelled))
    return join(
        [
            el("div.para", el("b", f"Read as {', '.join(found.frameworks)}.")) if found.frameworks else None,
            (card("warning", "The settings contradict each other", el("div.para", why)) for why in found.conflicts),
            table(("setting", "value", "where it came from", ""), map(row, found.origins)),
            el("div.para", el("b", "Not modelled: "), unmodelled) if found.unmodelled else None,
            map(aside, found.notes),
        ]
    )


def diff_html(diff: str) -> Markup:
    styles = {"+": "span.added", "-": "span.removed"}
    return block(join((el(styles.get(line[:1], "span"), line) for line in diff.splitlines()), "\n"))
