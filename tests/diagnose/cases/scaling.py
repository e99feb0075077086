"""Faults of loss scaling."""

import torch
import torch.nn.functional as F
from peft import LoraConfig, inject_adapter_in_model
from torch import nn

from . import kit
from .kit import FP16, FP32, Net, fault, train


@fault("fp16-params-with-grad-scaler", culprit=r"mid\.lora_")
def unet_adapter_inherits_half(fixed):
    """An adapter injected into a half UNet takes the dtype of the layer that it wraps."""
    model, loss = kit.diffusion(FP16)
    inject_adapter_in_model(LoraConfig(r=4, target_modules=["mid"]), model)
    if fixed:
        kit.upcast_trainable(model)
    return train(model, loss, amp=FP16, scaler=kit.grad_scaler())


@fault("fp16-params-with-grad-scaler", culprit=r"prompt")
def soft_prompt_cloned_from_half_embeddings(fixed):
    """A soft prompt starts as rows of an fp16 table, and the explicit unscale before clipping raises."""

    def forward(self, ids):
        embedded = torch.cat([self.prompt.half().expand(len(ids), -1, -1), self.lm.get_input_embeddings()(ids)], 1)
        return self.lm(inputs_embeds=embedded, labels=F.pad(ids, (3, 0), value=-100)).loss

    lm, ids, scaler = kit.transformer("gpt2").half().requires_grad_(False), kit.tokens(), kit.grad_scaler()
    rows = lm.get_input_embeddings().weight[5:8].clone()
    model = Net(forward, lm=lm, prompt=nn.Parameter(rows.float() if fixed else rows))
    optimizer = kit.adam(model)

    def clip():
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.prompt, 1.0)

    return train(model, lambda: model(ids), optimizer, amp=FP16, scaler=scaler, before_step=clip)


@fault("fp16-params-with-grad-scaler", culprit=r"decoder.*fc[12]")
def half_whisper_partly_unfrozen(fixed):
    """Whisper is loaded in fp16 to save memory, and its decoder's feed-forward layers are unfrozen."""
    model, loss = kit.whisper(FP16, FP16)
    kit.train_only(model, "decoder.layers.0.fc")
    if fixed:
        kit.upcast_trainable(model)
    return train(model, loss, kit.sgd(model), amp=FP16, scaler=kit.grad_scaler())


@fault("clip-before-unscale")
def rnn_clips_scaled_values(fixed):
    """Clipping by value clamps gradients that are still 8192 times too large."""
    model, loss = kit.rnn()
    optimizer, scaler = kit.sgd(model), kit.grad_scaler(8192.0)

    def clip():
        if fixed:
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_value_(model.parameters(), 0.5)

    return train(model, loss, optimizer, amp=FP16, scaler=scaler, before_step=clip)


@fault("clip-before-unscale")
def gan_unscales_only_one_player(fixed):
    """Both players are clipped, but only the discriminator's optimizer is unscaled first."""
    model, discriminator_loss, generator_loss = kit.gan()
    optimizers, scaler = {name: kit.adam(player) for name, player in model.items()}, kit.grad_scaler()

    def step(_):
        for name, objective in (("discriminator", discriminator_loss), ("generator", generator_loss)):
            optimizers[name].zero_grad()
            with kit.autocast(FP16):
                loss = objective(model.generator(torch.randn(16, 8)))
            scaler.scale(loss).backward()
            if fixed or name == "discriminator":
                scaler.unscale_(optimizers[name])
            nn.utils.clip_grad_norm_(model[name].parameters(), 1.0)
            scaler.step(optimizers[name])
        scaler.update()
        return loss.item()

    return model, kit.repeat(step, 2)


@fault("clip-before-unscale")
def vae_clips_by_hand(fixed):
    """A home-made norm clip shrinks the scaled gradients."""
    model, loss = kit.vae()
    optimizer, scaler = kit.sgd(model), kit.grad_scaler()

    def clip():
        if fixed:
            scaler.unscale_(optimizer)
        norm = sum(p.grad.square().sum() for p in model.parameters()).sqrt()
        for p in model.parameters():
            p.grad.mul_((1 / norm).clamp(max=1))

    return train(model, loss, optimizer, amp=FP16, scaler=scaler, before_step=clip)


@fault("fp16-gradient-underflow", culprit=r"residual")
def restoration_error_averaged_over_pixels(fixed):
    """A small error averaged over many pixels gives each a gradient below fp16's smallest number."""
    model = Net(lambda self, x: x + self.residual(x), residual=kit.zeroed(nn.Conv2d(3, 3, 1)))
    picture = torch.rand(2, 3, 64, 64)
    scaler = kit.grad_scaler(65536.0) if fixed else None
    return train(
        model, lambda: F.mse_loss(model(picture), picture + 2e-4), kit.adam(model, 1e-5), amp=FP16, scaler=scaler
    )


@fault("fp16-gradient-underflow", culprit=r"block")
def layer_scale_starves_its_branch(fixed):
    """A ConvNeXt layer scale of 1e-6 pushes the gradient of its branch out of fp16's range."""
    block = Net(
        lambda self, x: x + self.gamma * self.branch(x), gamma=nn.Parameter(torch.full((8,), 1e-6)), branch=kit.mlp()
    )
    model = kit.chain(stem=nn.Linear(8, 8), block=block, head=nn.Linear(8, 8))
    scaler = kit.grad_scaler(65536.0) if fixed else None
    return train(model, kit.regression(model, 64, 8), steps=1, amp=FP16, scaler=scaler)


@fault("fp16-gradient-underflow")
def disabled_scaler_and_loss_per_corpus(fixed):
    """The loss is divided by the corpus size, and a config flag has switched the scaler off."""
    model = kit.transformer("gpt2")
    loss, scaler = kit.lm_loss(model), kit.grad_scaler(2.0**26, enabled=fixed)
    return train(model, lambda: loss().to(FP32) / 2e6, kit.adam(model, eps=1e-15), amp=FP16, scaler=scaler)
