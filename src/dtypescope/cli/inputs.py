"""What `dtypescope check` was given: configs, logs, and settings to change."""

from __future__ import annotations

import argparse
import sys
from dataclasses import replace
from pathlib import Path

from dtypescope.diagnose.logs import LogReading, read_log
from dtypescope.diagnose.logs.candidates import MAX_LOG_BYTES
from dtypescope.errors import ConfigError, RecipeError
from dtypescope.recipe import SETTINGS, Origin, Recipe
from dtypescope.recipe.configs.parse import TRACEBACK
from dtypescope.recipe.configs.sources import Sources
from dtypescope.recipe.configs.text import decode, read_file

_LOG_SUFFIXES = (".log", ".out", ".err")
_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
_FLAGS = {"true": True, "on": True, "false": False, "off": False}


def read_inputs(names: list[str]) -> tuple[Recipe | None, dict[str, LogReading]]:
    """The configs' recipe and each log's candidates. One file may be both, as the text of a bug report is."""
    sources, logs, has_config = Sources(), {}, False
    for name in names:
        path = Path(name)
        if path.suffix.lower() in _CONFIG_SUFFIXES or path.is_dir():
            sources.add(path)
            has_config = True
            continue
        text = decode(sys.stdin.buffer.read(MAX_LOG_BYTES), "stdin") if name == "-" else read_file(path, MAX_LOG_BYTES)
        label = "stdin" if name == "-" else path.name
        reading = read_log(text + "\n")
        if reading or path.suffix.lower() in _LOG_SUFFIXES or TRACEBACK.search(text):
            logs[label] = reading
        try:
            sources.add_text(text, label, path.parent)
            has_config = True
        except ConfigError as error:
            if path.suffix == ".py":
                raise ConfigError(
                    f"No settings can be read from {label}. To trace it: dtypescope run {name}"
                ) from error
            if label not in logs:
                raise
            if "```" in text or "~~~" in text:  # a report whose config is broken, rather than a plain log
                logs[label] = replace(reading, notes=(f"No config was read. {error}", *reading.notes))
    return sources.recipe() if has_config else None, logs


def with_options(recipe: Recipe, args: argparse.Namespace) -> Recipe:
    """The recipe with what the command line changes, and a record that it did."""
    changes = dict(map(_setting, args.set))
    changes |= {
        name: value for name in ("model", "hardware", "miniature") if (value := getattr(args, name)) is not None
    }
    recipe = recipe.replace(**changes)
    assert recipe.provenance is not None
    origins = {origin.setting: origin for origin in recipe.provenance.origins}
    origins |= {setting: Origin(setting, "the command line", "dtypescope") for setting in changes}
    return recipe.replace(provenance=replace(recipe.provenance, origins=tuple(origins.values())))


def _setting(text: str) -> tuple[str, object]:
    name, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise RecipeError(f"--set takes SETTING=VALUE, such as amp=bf16, not {text!r}.")
    default = getattr(Recipe(), name) if name in SETTINGS else ""
    if isinstance(default, bool):
        return name, _FLAGS.get(value.lower(), value)
    if isinstance(default, tuple):
        return name, (value,) if name == "text" else tuple(value.replace(",", " ").split())
    try:
        return name, type(default)(value)
    except ValueError:
        return name, value  # Recipe says what is wrong with it
