"""Rules about the optimizer and the order of the training loop."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterator
from itertools import pairwise

from dtypescope.data import Event, Param
from dtypescope.diagnose import wording as say
from dtypescope.diagnose.breaks import broken_by
from dtypescope.diagnose.evidence import Evidence
from dtypescope.diagnose.registry import Claim, rule

FAMILY = "Optimizer and loop"
_ONLY_LOOKS = (
    "norm",
    "abs",
    "pow",
    "isnan",
    "isinf",
    "isfinite",
    "ne",
    "eq",
    "mean",
    "sum",
    "max",
    "min",
    "std",
    "_to_copy",
)


def _orphans(ev: Evidence) -> list[Param]:
    """Parameters with gradients that nothing updates."""
    steps = ev.events("update", "skip")
    if not steps or (ev.facts.engine and ev.facts.engine.unsupported):
        return []
    # Hand-made mixed precision copies each gradient to a master weight, which the optimizer holds.
    copied_out = _strangers(ev) and any(_gradients_were_used(ev, event) for _, event in ev.passes[:1])
    return [
        param
        for param in ev.params
        if param.registered and not param.optimizers and param.name not in ev.written_by_hand and not copied_out
        if any(ev.facts.events[arrival.event].kind == "backward" for arrival in param.arrivals)
    ]


def _strangers(ev: Evidence) -> int:
    return sum(len(optimizer.strangers) for optimizer in ev.facts.optimizers)


@rule(
    "optimizer-holds-stale-params",
    FAMILY,
    rank=46,
    title="The optimizer holds parameters that the model has replaced",
    remedy="Make the optimizer last, after every change to the model.",
)
def optimizer_holds_stale_params(ev: Evidence) -> Iterator[Claim]:
    """An optimizer keeps the tensors that it was given. Replacing a layer, resizing embeddings, copying the model
    or loading with `assign=True` makes new ones, which get the gradients while the optimizer steps the old."""
    orphans = ev.analysis(_orphans)
    if orphans and _strangers(ev):
        yield Claim(
            "error",
            f"The optimizer holds {say.count(_strangers(ev), 'tensor')} that the model no longer uses",
            f"The weights of {say.holders(orphans)} get gradients but aren't in the optimizer. They were replaced "
            "after it was made.",
            "Make the optimizer after the last change to the model: loading, resizing, wrapping or replacing layers.",
            where=say.names(orphans),
            source=ev.events("update", "skip")[0][1].source,
            explains=say.names(orphans),
        )


@rule(
    "param-not-in-optimizer",
    FAMILY,
    rank=47,
    title="A weight gets gradients, but no optimizer holds it",
    remedy="Add it to the optimizer, or freeze it.",
)
def param_not_in_optimizer(ev: Evidence) -> Iterator[Claim]:
    """A layer left out of a hand-made list of parameter groups, or added or unfrozen after the optimizer was made,
    gets gradients and never changes. The loss still falls, as the other layers adapt."""
    orphans = ev.analysis(_orphans)
    if orphans:
        yield Claim(
            "warning",
            f"{say.count(len(orphans), 'trainable tensor', 'gets/get')} gradients that no optimizer applies",
            f"No optimizer holds the weights of {say.holders(orphans)}, so they never change.",
            "Add them with `optimizer.add_param_group`, or make the optimizer later. If they should stay fixed, "
            "freeze them and save the work.",
            where=say.names(orphans),
            source=ev.events("update", "skip")[0][1].source,
            explains=say.names(orphans),
        )


@rule(
    "backward-never-called",
    FAMILY,
    rank=49,
    title="The optimizer steps, but backward never runs",
    remedy="Call `loss.backward()` before `optimizer.step()`.",
)
def backward_never_called(ev: Evidence) -> Iterator[Claim]:
    """An optimizer skips every weight that has no gradient, without a word. Writing `loss.backward` with no
    parentheses does this too."""
    steps = [event for _, event in ev.events("update") if event.finished]
    waiting = [param for param in ev.params if ev.meant_to_train(param) and param.name in ev.uses_of]
    moved = any(param.updates for param in ev.params) or ev.written_by_hand or ev.facts.truncated or ev.facts.engine
    if steps and waiting and not ev.passes and not moved and not any(op.phase == "update" for op in ev.ops):
        yield Claim(
            "error",
            f"{say.count(len(steps), 'optimizer step')} changed nothing, because backward never ran",
            f"The step{say.at(ev, steps[0].source)} found no gradient on any weight.",
            "Call `loss.backward()` before `optimizer.step()`.",
            source=steps[0].source,
        )


def _steps_by_optimizer(ev: Evidence) -> dict[int | None, list[int]]:
    steps: dict[int | None, list[int]] = {}
    for index, event in ev.events("update", "skip"):
        steps.setdefault(event.optimizer, []).append(index)
    return steps


def _steps_of(ev: Evidence, param: Param) -> list[int]:
    steps = ev.analysis(_steps_by_optimizer)
    return sorted(step for optimizer in param.optimizers for step in steps.get(optimizer, []))


@rule(
    "gradients-never-cleared",
    FAMILY,
    rank=51,
    title="Gradients pile up across updates",
    remedy="Call `optimizer.zero_grad()` after each step.",
)
def gradients_never_cleared(ev: Evidence) -> Iterator[Claim]:
    """`backward` adds to the gradient that is already there. Without `zero_grad`, each update applies all the
    earlier gradients again. It takes two traced updates to see."""

    def piles_up(param: Param) -> bool:
        for earlier, later in pairwise(_steps_of(ev, param)):
            between = [arrival for arrival in param.arrivals if earlier < arrival.event < later]
            if between and all(arrival.carried for arrival in between):
                return True
        return False

    params = [param for param in ev.params if piles_up(param)]
    if params:
        step = ev.facts.events[_steps_of(ev, params[0])[0]]
        yield Claim(
            "error",
            f"The gradients of {say.count(len(params), 'tensor')} are never cleared",
            f"After the step{say.at(ev, step.source)}, the next backward pass added to the old gradients of "
            f"{say.holders(params)}, and the next step applied both.",
            "Call `optimizer.zero_grad()` after each step, on every optimizer.",
            where=say.names(params),
            source=step.source,
            code="optimizer.step()\noptimizer.zero_grad()",
        )


def _gradients_were_used(ev: Evidence, backward: Event) -> bool:
    """As in adversarial training or SAM, which read a gradient and then clear it. Logging its norm is no use."""
    made = range(backward.first_op, backward.end_op)
    pairs = ((ev.ops[op], ev.ops[user]) for op in made for user in ev.consumers.get(op, []))
    return any(
        user.phase == "forward" and user.shape == gradient.shape and not user.name.endswith((*_ONLY_LOOKS, "zero_"))
        for gradient, user in pairs
    )


def _fates(ev: Evidence) -> dict[int, dict[str, bool]]:
    """For each backward pass, whether each gradient that it gave was lost before its optimizer's next step."""
    fates: dict[int, dict[str, bool]] = {}
    # L-BFGS runs passes inside its step, and reads each one's gradient itself.
    updates = [event for _, event in ev.events("update")]
    passes = {
        index
        for index, event in ev.events("backward")
        if not any(update.first_op <= event.first_op < update.end_op for update in updates)
    }
    for param in ev.params:
        steps, applied = _steps_of(ev, param), {update.event for update in param.updates if update.active}
        arrivals = [arrival for arrival in param.arrivals if arrival.event in passes]
        for position, arrival in enumerate(arrivals):
            at = bisect_left(steps, arrival.event)
            if at == len(steps) or not arrival.peak:
                continue
            replaced = any(
                not later.carried for later in arrivals[position + 1 :] if arrival.event < later.event < steps[at]
            )
            step = ev.facts.events[steps[at]]
            emptied = step.kind == "update" and step.finished and steps[at] not in applied
            if emptied and (ev.facts.truncated or param.sampled):  # a sample can miss an embedding's few live rows
                emptied = any(event.kind == "zero_grad" for event in ev.facts.events[arrival.event : steps[at]])
            fates.setdefault(arrival.event, {})[param.name] = (replaced or emptied) and math.isfinite(arrival.peak)
    return fates


def _cut_off_from(ev: Evidence, backward: Event) -> list[str]:
    """Weights that this pass should have trained. A GAN's generator pass is wasted if the generator is detached."""
    feeding = ev.ancestors(root.op for root in backward.roots)
    return [
        param.name for param, _ in broken_by(ev, "detach", "no-grad") if feeding.intersection(ev.uses_of[param.name])
    ]


@rule(
    "gradients-cleared-before-step",
    FAMILY,
    rank=52,
    title="Gradients are thrown away before the update",
    remedy="Call `zero_grad()` once per update, just after `step()`.",
)
def gradients_cleared_before_step(ev: Evidence) -> Iterator[Claim]:
    """A `zero_grad` inside an accumulation loop keeps only the last micro-batch, and one between `backward` and
    `step` keeps nothing. A pass that another optimizer applies, as in a GAN, or whose gradient is read first, as in
    adversarial training, is not reported."""
    if ev.facts.engine is not None and ev.facts.engine.name != "ddp":
        return  # sharding engines take each gradient away themselves
    lost = [
        (index, fates)
        for index, fates in sorted(_fates(ev).items())
        if all(fates.values()) and not _gradients_were_used(ev, ev.facts.events[index])
    ]
    if not lost:
        return
    index, fates = lost[0]
    clearing = next((event for later, event in ev.events("zero_grad") if later > index), None)
    source = ev.facts.events[index].source if clearing is None else clearing.source
    yield Claim(
        "error",
        f"{len(lost)} of {len(ev.events('backward'))} backward passes never reach the optimizer",
        f"Their gradients are cleared{say.at(ev, None if clearing is None else source)} before the next step.",
        "Move `zero_grad()` to just after `optimizer.step()`, so that it runs once per update.",
        where=fates,
        source=source,
        explains=_cut_off_from(ev, ev.facts.events[index]) if len(ev.facts.optimizers) > 1 else (),
    )


@rule(
    "autocast-stale-weight-cache",
    FAMILY,
    rank=48,
    title="One autocast spans several updates, and reuses old weights",
    remedy="Wrap only the forward pass and the loss in autocast.",
)
def autocast_stale_weight_cache(ev: Evidence) -> Iterator[Claim]:
    """Autocast casts each weight once, and keeps the copy until its outermost block ends. If that block spans
    `optimizer.step()`, later passes compute with the weights as they were at the start."""
    stale: dict[str, int] = {}
    for index, op in ev.forward:
        name = op.inputs[0].name if op.cast == "autocast" and op.inputs else None
        if name is None or name not in ev.facts.params:
            continue
        changes = [ev.facts.events[update.event].first_op for update in ev.facts.params[name].updates if update.changed]
        changed = min((at for at in changes + ev.written_by_hand.get(name, []) if at > index), default=len(ev.ops))
        reuses = [user for user in ev.consumers.get(index, []) if user >= changed and ev.ops[user].phase == "forward"]
        if reuses:
            stale.setdefault(name, reuses[0])
    if not stale:
        return
    first = next(iter(stale.values()))
    outermost = [region for region in ev.regions_of(ev.ops[first]) if region.kind == "autocast"][-1:]
    yield Claim(
        "error",
        f"The forward pass uses stale copies of {say.count(len(stale), 'weight')}",
        "An autocast" + "".join(f", {say.entered(ev, region)}," for region in outermost) + " stays open across the "
        f"update, so {say.op_at(ev, first)} reuses the cast made before it. The model computes as if it had never "
        "been updated.",
        "Wrap only the forward pass and the loss in autocast, or pass `cache_enabled=False`.",
        where=stale,
        source=outermost[0].source if outermost else None,
        op=first,
    )
