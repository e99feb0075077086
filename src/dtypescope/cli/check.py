"""`dtypescope check`: from configs to the step's real outcome, and to fixes that ran."""

from __future__ import annotations

import argparse
from dataclasses import asdict
from importlib import metadata

from dtypescope.cli.console import HEALTHY, Console
from dtypescope.cli.inputs import read_inputs, with_options
from dtypescope.cli.reporting import exit_code, findings_json, recipe_json, report_trace
from dtypescope.cli.triage_text import fixes_text, predictions_text, provenance_text
from dtypescope.data import Environment, Facts, Finding
from dtypescope.diagnose import diagnose
from dtypescope.diagnose.logs import LogReading
from dtypescope.recipe import Recipe
from dtypescope.recipe.configs import framework_diff


def main(args: argparse.Namespace, console: Console) -> int:
    recipe, logs = read_inputs(args.configs)
    console.report("", {"healthy": None, "ran": False, "error": None, "findings": [], "fixes": []})
    _report_logs(logs, console)
    if recipe is None:
        return HEALTHY
    recipe = with_options(recipe, args)
    assert recipe.provenance is not None
    config = {name: value for name, value in asdict(recipe.provenance).items() if name != "keys"}
    console.report(provenance_text(recipe), {"recipe": recipe_json(recipe), "config": config})
    severities = ["warning"] if recipe.provenance.conflicts else []
    if predicted := _predict(recipe):
        console.report(predictions_text(recipe, predicted), {"healthy": False, "findings": findings_json(predicted)})
        severities += [finding.severity for finding in predicted]
    code = exit_code(severities, args.fail_on)
    if args.no_run or "error" in severities:
        if args.out or args.html:
            console.progress("Nothing ran, so there is no trace to write.")
        return code
    return max(code, _run(recipe, args, console))


def _report_logs(logs: dict[str, LogReading], console: Console) -> None:
    candidates = [
        {"file": name, **vars(candidate), "recipe": candidate.recipe and recipe_json(candidate.recipe)}
        for name, reading in logs.items()
        for candidate in reading.candidates
    ]
    console.report("\n\n".join(f"{name}: {reading}" for name, reading in logs.items()), {"candidates": candidates})


def _predict(recipe: Recipe) -> list[Finding]:
    """The faults that follow from the settings and the installed versions alone."""
    try:
        versions = {"deepspeed": metadata.version("deepspeed")}
    except metadata.PackageNotFoundError:
        versions = {}
    findings = diagnose(Facts(recipe=recipe, environment=Environment(versions=versions)))
    return [finding for finding in findings if finding.severity != "info"]


def _run(recipe: Recipe, args: argparse.Namespace, console: Console) -> int:
    console.progress("Importing PyTorch and transformers")
    from dtypescope.cli.stand_ins import run_nearest
    from dtypescope.runner import Session

    with Session() as session:
        trace, stand_ins = run_nearest(session, recipe, console.progress, may_shrink=args.miniature is None)
        console.report("\n".join(stand_ins), {"ran": True, "stand_ins": stand_ins})
        code = report_trace(trace, args, console)
        if args.out:
            console.progress(f"Wrote {trace.save(args.out)}")
        if trace.healthy or args.no_fix or trace.recipe is None:
            return code
        attempts = session.search(trace.recipe, console.progress, trace)
    proven = [
        (attempt, framework_diff(recipe, recipe.replace(**attempt.changes)))
        for attempt in attempts
        if not attempt.rejected
    ]
    fixes = [
        {"changes": attempt.changes, "diff": diff, "peak_bytes": attempt.memory and attempt.memory.peak_bytes}
        for attempt, diff in proven
    ]
    console.report(fixes_text(trace, proven, [attempt for attempt in attempts if attempt.rejected]), {"fixes": fixes})
    return code
