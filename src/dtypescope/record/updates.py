"""What an optimizer step really does to each weight. Large weights are sampled, so no second model is held."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch

from dtypescope.data import Update
from dtypescope.record.readings import Reading, peak, real_values, sample, unobserved, value
from dtypescope.record.tape import Tape

SAMPLE_SIZE = 32_768


@dataclass(slots=True)
class Measured:
    event: int
    settings: tuple[float | None, float | None, float | None]  # lr, peak lr, eps
    size: int
    active: Reading | float
    typical: Reading
    changed: Reading | None = None
    steps: Reading | None = None
    weights: Reading | None = None
    dead: Reading | None = None

    def resolve(self) -> Update | None:
        if self.changed is None or self.steps is None or self.weights is None:
            return None
        active = self.active if isinstance(self.active, float) else value(self.active) / self.size
        dead = value(self.dead) / self.size / active if self.dead is not None and active else None
        changed, typical = value(self.changed) / self.size, value(self.typical) / self.size
        finite = math.isfinite(peak(self.weights))
        return Update(self.event, *self.settings, active, changed, peak(self.steps), typical, finite, dead)


@dataclass(slots=True)
class _Snapshot:
    measured: Measured
    weight: torch.Tensor
    before: torch.Tensor
    gradient: torch.Tensor | None  # kept only for fp16, to find second moments that underflowed


class Updates:
    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.measured: dict[str, list[Measured]] = {}
        self._snapshots: list[_Snapshot] = []

    def before_step(self, optimizer: torch.optim.Optimizer, event: int) -> None:
        self._snapshots.clear()
        with unobserved():
            for group in optimizer.param_groups:
                settings = (number(group.get("lr")), number(group.get("initial_lr")), number(group.get("eps")))
                for weight in group["params"]:
                    leaf = self.tape.catalogue.leaf_by_id.get(id(weight))
                    if leaf is None or leaf.tensor is not weight or weight.grad is None:
                        continue
                    if snapshot := self._snapshot(weight, event, settings):
                        self.measured.setdefault(leaf.name, []).append(snapshot.measured)
                        self._snapshots.append(snapshot)

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        readings = self.tape.readings
        with unobserved():
            for snapshot in self._snapshots:
                measured, values = snapshot.measured, real_values(snapshot.weight)
                if values is None:
                    continue
                steps = sample(values, SAMPLE_SIZE) - snapshot.before
                measured.changed = readings.keep(torch.count_nonzero(steps))
                measured.steps, measured.weights = readings.extremes(steps), readings.extremes(values)
                moment = optimizer.state.get(snapshot.weight, {}).get("exp_avg_sq")
                if snapshot.gradient is not None and moment is not None:
                    moment = real_values(moment)
                    if moment is not None and moment.shape == values.shape:
                        dead = (sample(moment, SAMPLE_SIZE) == 0) & snapshot.gradient
                        measured.dead = readings.keep(torch.count_nonzero(dead))
        self._snapshots.clear()

    def _snapshot(self, weight: Any, event: int, settings: Any) -> _Snapshot | None:
        values, gradient = real_values(weight), real_values(weight.grad)
        if values is None or gradient is None:
            return None
        readings = self.tape.readings
        before = sample(values, SAMPLE_SIZE).to(torch.promote_types(values.dtype, torch.float32), copy=True)
        active: Reading | float
        nonzero = None
        if gradient.shape == values.shape:
            gradient = sample(gradient, SAMPLE_SIZE)
            active = readings.keep(torch.count_nonzero(gradient))
            nonzero = gradient != 0 if values.dtype is torch.float16 else None
        else:  # sparse
            active = min(1.0, gradient.numel() / values.numel())
        typical = readings.keep(torch.linalg.vector_norm(before, 1))
        return _Snapshot(Measured(event, settings, before.numel(), active, typical), weight, before, nonzero)


def number(setting: object) -> float | None:
    """An optimizer's setting, if it is one number."""
    if isinstance(setting, torch.Tensor) and real_values(setting) is None:
        return None
    return float(setting) if isinstance(setting, int | float | torch.Tensor) else None
