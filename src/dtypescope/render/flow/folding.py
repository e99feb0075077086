"""Draws each distinct behaviour once, so that thirty layers take the room of one and an odd one stands out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from dtypescope.render.flow.model import Band, Row


class Folder:
    def __init__(self, bands: dict[int, Band]) -> None:
        self._bands = bands
        self._signatures: dict[object, int] = {}

    def sign(self, row: Row, body: Sequence[Row] = ()) -> Row:
        """Numbers the row by all that it shows but its own name, and by the rows under it."""
        shown = (row.kind, row.detail, row.dtype, row.weights, row.casts, row.marks)
        bands = tuple(self._bands[region] for region in row.regions)
        under = tuple((inner.label, inner.count, inner.signature) for inner in body)
        row.signature = self._signatures.setdefault((shown, bands, under), len(self._signatures) + 1)
        return row

    def fold(self, parts: list[list[Row]]) -> list[Row]:
        """Joins sibling blocks, folding each into the one before if they are alike.

        Code between layers doesn't stop them folding, provided that it is the same each time.
        """
        _flag_odd_ones([part[0] for part in parts if part[0].numbers])
        rows: list[Row] = []
        block: list[Row] = []
        between: list[Row] | None = None  # the code kept after `block`
        gap: list[Row] = []
        for part in parts:
            if part[0].kind == "ops" and len(part) == 1:
                gap += part
            elif block and _alike(block, part) and (between is None or _alike(between, gap)):
                if between is None:
                    between = gap
                    rows += gap
                else:
                    _hide(gap, between)
                _hide(part, block)
                block[0].count += part[0].count
                block[0].numbers += part[0].numbers
                gap = []
            else:
                rows += [*gap, *part]
                block, between, gap = part, None, []
        return rows + gap


def _alike(first: list[Row], second: list[Row]) -> bool:
    return [(row.name, row.signature) for row in first] == [(row.name, row.signature) for row in second]


def _hide(rows: list[Row], behind: list[Row]) -> None:
    for row, shown in zip(rows, behind, strict=True):
        row.shown_as = shown


def _flag_odd_ones(siblings: list[Row]) -> None:
    counts = Counter((row.name, row.detail, row.signature) for row in siblings)
    commonest = {key[:2]: count for key, count in reversed(counts.most_common())}
    for row in siblings:
        count = counts[row.name, row.detail, row.signature]
        row.differs = row.kind == "header" and count == 1 and commonest[row.name, row.detail] > 1


def without_repeats(rows: list[Row]) -> list[Row]:
    """Shrinks to one row each module that behaved like one higher up, leaving only what is new."""
    first_seen: dict[int, str] = {}
    path: list[Row] = []
    kept: list[Row] = []
    position = 0
    while position < len(rows):
        row = rows[position]
        position += 1
        if row.kind == "header":
            path[row.depth :] = [row]
            if row.signature in first_seen and row.span > 2:
                body = rows[position : position + row.span - 1]
                position += len(body)
                row.kind, row.detail = "repeat", f"as in {first_seen[row.signature]}"
                row.dtype = next((inner.dtype for inner in reversed(body) if inner.dtype), None)
                row.marks = tuple(dict.fromkeys(m for r in (row, *body) for m in r.marks if m.tone != "plain"))
                _hide(body, [row] * len(body))
                if kept and _merge(kept[-1], row):
                    continue
            numbered = [header for header in path if header.numbers]
            first_seen.setdefault(row.signature, (numbered[0] if numbered else row).label)
        kept.append(row)
    return kept


def _merge(previous: Row, row: Row) -> bool:
    """Joins neighbouring repeats, such as the layers of a model that alternates two kinds."""
    if not row.numbers or any(getattr(previous, a) != getattr(row, a) for a in ("kind", "name", "depth", "marks")):
        return False
    previous.numbers += row.numbers
    previous.count += row.count
    previous.dtype, row.shown_as = row.dtype, previous
    if previous.detail != row.detail:
        previous.detail = "as in the layers above"
    return True
