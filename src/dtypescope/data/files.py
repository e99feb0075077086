"""The trace file: versioned JSON, written atomically and read with clear errors."""

from __future__ import annotations

import dataclasses
import json
import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dtypescope.data.codec import reader, to_plain
from dtypescope.data.facts import Facts
from dtypescope.data.integrity import check_references
from dtypescope.errors import TraceFileError

FORMAT = "dtypescope-trace"
VERSION = 1
# MIGRATIONS[n] turns a version n document into a version n + 1 one.
MIGRATIONS: dict[int, Callable[[dict[str, Any]], dict[str, Any]]] = {}


def dumps(facts: Facts) -> str:
    """The trace as strict JSON."""
    body = {field.name: to_plain(getattr(facts, field.name)) for field in dataclasses.fields(Facts)}
    return json.dumps({"format": FORMAT, "version": VERSION, **body}, allow_nan=False, separators=(",", ":"))


def loads(text: str | bytes, name: str = "This") -> Facts:
    """Read a trace of this or any earlier format version."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise TraceFileError(f"{name} isn't a complete JSON file; it may be cut short ({error}).") from None
    if not isinstance(document, dict) or document.pop("format", None) != FORMAT:
        raise TraceFileError(f"{name} is JSON, but not a dtypescope trace. Trace.save() writes one.")
    version = document.pop("version", None)
    if type(version) is not int or version < 1:
        raise TraceFileError(f"{name} is a damaged trace: its format version is {version!r:.40}.")
    if version > VERSION:
        raise TraceFileError(
            f"{name} has trace format version {version}, newer than the {VERSION} read here. Upgrade dtypescope."
        )
    try:
        for older in range(version, VERSION):
            document = MIGRATIONS[older](document)
        facts: Facts = reader(Facts)(document)
        check_references(facts)
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise TraceFileError(f"{name} is a damaged trace: {error}.") from None
    return facts


def read(path: str | os.PathLike[str]) -> Facts:
    """Open a trace file."""
    try:
        return loads(Path(path).expanduser().read_bytes(), os.fspath(path))
    except OSError as error:
        raise TraceFileError(f"Can't read {os.fspath(path)}: {error.strerror}.") from error


def write_atomically(path: str | os.PathLike[str], text: str) -> Path:
    """Write beside the target and rename, so that a crash or a full disk leaves the old file whole."""
    target = Path(path).expanduser()
    draft = target.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
    return target
