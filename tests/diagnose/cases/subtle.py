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
