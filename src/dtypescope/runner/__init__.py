"""Turn a recipe into a model, a batch and a traced step; sweep settings, and search for fixes."""

from dtypescope.runner.estimate import estimate
from dtypescope.runner.fixing import Attempt
from dtypescope.runner.reference import reference
from dtypescope.runner.refusals import ModelTooBig, ModelUnreachable
from dtypescope.runner.session import Session, fix, module_choices, ran_here, run, script, sweep
from dtypescope.runner.sweeping import Sweep

__all__ = [
    "Attempt",
    "ModelTooBig",
    "ModelUnreachable",
    "Session",
    "Sweep",
    "estimate",
    "fix",
    "module_choices",
    "ran_here",
    "reference",
    "run",
    "script",
    "sweep",
]
