"""One recorded step of a recipe."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch

from dtypescope import emulate
from dtypescope.data import Facts
from dtypescope.errors import DtypescopeError, RecipeError
from dtypescope.recipe import Recipe
from dtypescope.record import Recorder
from dtypescope.runner.adapters import torchao_clashes
from dtypescope.runner.bench import Bench
from dtypescope.runner.refusals import TORCHAO_CLASH, explained, is_stand_in
from dtypescope.runner.step import Progress, make_optimizer, train


def require_one_process(recipe: Recipe) -> None:
    if recipe.engine != "off":
        raise RecipeError(f"engine={recipe.engine!r} can't be launched from a recipe. Set engine='off'.")


@contextmanager
def rules_of(hardware: emulate.Hardware, recipe: Recipe, model: Any) -> Iterator[list[str]]:
    """The hardware's autocast rules, and fast half-precision products on a CPU. Yields notes on them."""
    dtypes = {parameter.dtype for parameter in model.parameters()}
    notes = []
    with ExitStack() as stack:
        stack.enter_context(emulate.behave_as(hardware))
        if hardware.device.type == "cpu" and (recipe.amp != "off" or dtypes & {torch.float16, torch.bfloat16}):
            stack.enter_context(emulate.fast_half())
            notes.append("Half-precision matrix products were computed in fp32 and rounded once, as a GPU does.")
        yield notes


def record_step(bench: Bench, recipe: Recipe, hardware: emulate.Hardware, progress: Progress) -> Facts:
    """An exception from the step is part of the result; bad input and interrupts propagate."""
    setup = bench.set_up(recipe, hardware.device, progress)
    with explained(recipe):
        optimizer = make_optimizer(setup.model, recipe)
    recorder = Recorder(setup.model, updates=None)
    skips = None
    with rules_of(hardware, recipe, setup.model) as notes, _failure_kept(recorder), recorder:
        skips = train(setup.model, setup.batch, optimizer, recipe, hardware.device, progress)
    facts = recorder.facts
    environment = replace(
        facts.environment,
        device=hardware.device.type,
        device_name=hardware.device_name,
        card=hardware.card,
        emulated=hardware.emulated,
        miniature=is_stand_in(recipe),
    )
    if recipe.lora and torchao_clashes():
        notes.append(f"torchao was hidden from peft for this run. In your own code, {TORCHAO_CLASH}")
    said = (*setup.notes, *notes, *([skips] if skips else []), *facts.notes)
    return replace(facts, recipe=recipe, environment=environment, notes=said)


@contextmanager
def _failure_kept(recorder: Recorder) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, DtypescopeError) or recorder.facts.error is None:
            raise
        error.__traceback__ = None  # its frames hold the model, in a cycle with this generator's
