"""Quieter ways into some mechanisms, and two runs whose weights change hands."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

from . import kit
from .kit import BF16, FP16, Net, chain, fault, healthy, train


@fault("buffer-downcast", culprit="signal")
def noise_schedule_cast_with_the_model(fixed):
    """The first steps of the schedule round to 1, and so get no noise."""

    def forward(self, x):
        return self.body(x + (1 - self.signal[:16, None]).sqrt() * torch.randn_like(x))

    model = Net(forward, body=kit.mlp())
    model.register_buffer("signal", torch.linspace(0.9999, 0.98, 1000).cumprod(0).to(kit.FP32 if fixed else BF16))
    return train(model, kit.regression(model))


@fault("checkpoint-recompute-mismatch", culprit="stages")
def loop_variable_captured_by_a_lambda(fixed):
    """By the time backward calls each lambda, they all mean the last stage."""

    def forward(self, x):
        for stage in self.stages:
            x = checkpoint(stage if fixed else lambda y: stage(y), x.requires_grad_(), use_reentrant=True)  # noqa: B023
        return x

    model = Net(forward, stages=nn.ModuleList([kit.mlp(), kit.mlp()]))
    return train(model, kit.regression(model))


@fault("adapter-loaded-frozen", culprit="lora_")
def new_adapter_made_in_inference_mode(fixed):
    """A head outside the peft model trains, so nothing raises."""
    model = chain(body=kit.lora(kit.mlp(), "hidden", inference_mode=not fixed), head=nn.Linear(8, 8))
    return train(model, kit.regression(model))


@fault("fp16-activation-overflow", culprit="attend")
def scores_overflow_beside_an_infinite_mask(fixed):
    """One kernel adds the mask and multiplies, so its input already holds -inf."""
    mask = torch.full((1, 4, 4), -torch.inf).triu(1)
    attend = Net(lambda _, x: torch.baddbmm(mask, x * 300, x.mT * 300).softmax(-1) @ x)
    model = chain(project=nn.Linear(8, 8), attend=attend)
    return train(model, kit.regression(model, 1, 4, 8), amp=BF16 if fixed else FP16)


def stepping_past_the_scaler(model, loss, optimizer, scale, finish):
    scaler = kit.grad_scaler(scale)

    def step(_):
        optimizer.zero_grad()
        with kit.autocast(FP16):
            value = loss()
        scaler.scale(value).backward()
        finish(scaler)
        return value.item()

    return model, kit.repeat(step, 2)


@fault("gradients-never-unscaled")
def sgd_steps_past_the_scaler(fixed):
    """Every update is a thousand times too large. Dividing by hand is as good as the scaler."""
    model, loss = kit.cnn()
    optimizer = kit.sgd(model, 1e-3)

    def finish(scaler):
        for weight in model.parameters() if fixed else ():
            weight.grad /= scaler.get_scale()
        optimizer.step()

    return stepping_past_the_scaler(model, loss, optimizer, 1024.0, finish)


@fault("gradients-never-unscaled")
def overflow_reaches_a_fused_adam(fixed):
    """The scaler would have skipped this step. For a fused optimizer it never calls unscale_."""
    model, loss = kit.vae()
    optimizer = kit.adam(model, fused=True)

    def finish(scaler):
        return (scaler.step(optimizer), scaler.update()) if fixed else optimizer.step()

    return stepping_past_the_scaler(model, loss, optimizer, 2.0**24, finish)


@fault("backward-never-called")
def backward_without_parentheses(fixed):
    """The method is named, not called."""
    model, loss = kit.rnn()
    optimizer = kit.adam(model)

    def step(_):
        optimizer.zero_grad()
        value = loss()
        value.backward() if fixed else value.backward
        optimizer.step()
        return value.item()

    return model, kit.repeat(step)


@fault("backward-never-called")
def manual_optimization_without_backward(fixed):
    """Lightning no longer calls backward once optimization is manual."""
    model, loss = kit.diffusion()

    def training_step(module):
        module.optimizers().zero_grad()
        value = loss()
        if fixed:
            module.manual_backward(value)
        module.optimizers().step()
        return value

    return kit.train_with_lightning(model, training_step, lambda: kit.sgd(model, 0.01), automatic=False)


@fault("unused-parameter", culprit="hidden")
def a_copy_trains_instead(fixed):
    """The traced model is the one from before a deepcopy."""
    model = kit.mlp()
    trained = model if fixed else copy.deepcopy(model)
    return model, train(trained, kit.regression(trained))[1]


@healthy
def gradient_assigned_from_a_trained_copy():
    """Reptile: no backward pass reaches the model itself."""
    model = kit.mlp()
    optimizer = kit.adam(model)

    def step(_):
        learner = copy.deepcopy(model)
        [loss] = train(learner, kit.regression(learner), steps=1)[1]()
        for slow, fast in zip(model.parameters(), learner.parameters(), strict=True):
            slow.grad = (slow - fast).detach()
        optimizer.step()
        return loss

    return model, kit.repeat(step, 2)


@healthy
def pruned_between_steps():
    """Pruning renames a weight to weight_orig in mid-run."""
    model = kit.mlp()
    run = train(model, kit.regression(model), steps=1)[1]
    return model, lambda: [run(), prune.random_unstructured(model.hidden, "weight", 0.5) and run()]


@healthy
def one_row_of_a_large_embedding():
    """Textual inversion: a sample of the table may hold none of the elements that move."""
    model = nn.Embedding(100_001, 4)
    return train(model, lambda: F.mse_loss(model(torch.tensor([3])), torch.ones(1, 4)))
