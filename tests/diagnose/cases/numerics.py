"""Healthy runs whose scales, infinities or low precision look like a fault."""

import torch
import torch.nn.functional as F
from torch import nn

from . import kit
from .kit import BF16, FP16, Net, chain, healthy, train


@healthy
def scaler_backs_off_while_clipping():
    """The scale starts too high, so infinite gradients are unscaled, clipped to NaN and skipped."""
    model, loss = kit.cnn()
    optimizer, scaler = kit.adam(model), kit.grad_scaler(2.0**20)

    def clip():
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)

    return train(model, loss, optimizer, steps=8, amp=FP16, scaler=scaler, before_step=clip)


@healthy
def clip_threshold_multiplied_by_the_scale():
    """Scaled gradients are clipped, at a threshold that is scaled too."""
    model, loss = kit.vae()
    scaler = kit.grad_scaler()

    def clip():
        nn.utils.clip_grad_norm_(model.parameters(), 0.2 * scaler.get_scale())

    return train(model, loss, amp=FP16, scaler=scaler, before_step=clip)


@healthy
def scaled_norm_only_measured():
    """clip_grad_norm_ with an infinite threshold is a way to log the norm."""
    model, loss = kit.rnn()

    def measure():
        nn.utils.clip_grad_norm_(model.parameters(), float("inf"))

    return train(model, loss, amp=FP16, scaler=kit.grad_scaler(), before_step=measure)


@healthy
def static_loss_scale_and_master_weights():
    """An fp16 model has fp32 master copies in the optimizer, and a loss scale applied by hand."""
    model, loss = kit.diffusion(FP16)
    pairs = [(p, p.detach().float().requires_grad_()) for p in model.parameters()]
    optimizer = torch.optim.Adam([master for _, master in pairs])

    def step(_):
        value = loss()
        (value * 1024).backward()
        for p, master in pairs:
            master.grad = p.grad.float() / 1024
        optimizer.step()
        model.zero_grad()
        for p, master in pairs:
            p.data.copy_(master)
        return value.item()

    return model, kit.repeat(step)


@healthy
def warm_up_from_zero():
    """The first update has a learning rate of 0, and the next ones a tiny one."""
    model, loss = kit.rnn()
    optimizer = kit.adam(model)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 2000)

    def step(_):
        value = kit.update(optimizer, loss())
        schedule.step()
        return value

    return model, kit.repeat(step)


@healthy
def fp32_adapters_on_a_half_model():
    """Norms and adapters pass through fp32 in an fp16 model, as they should."""
    model = kit.lora(kit.reloaded(kit.transformer("gemma", head_dim=8), dtype=FP16), "q_proj", "down_proj")
    return train(model, kit.lm_loss(model), amp=FP16, scaler=kit.grad_scaler())


@healthy
def infinite_masks_in_a_torch_encoder():
    """Causal and padding masks of -inf go through nn.TransformerEncoderLayer in fp16."""
    causal, padding = nn.Transformer.generate_square_subsequent_mask(6), torch.zeros(2, 6)
    padding[0, 4:] = -torch.inf
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = Net(lambda self, x: self.layer(x, causal, padding), layer=layer)
    return train(model, kit.regression(model, 2, 6, 8), amp=FP16, scaler=kit.grad_scaler())


@healthy
def mask_constant_overflows_harmlessly():
    """A mask of -1e9 becomes -inf in fp16, and every row keeps a finite score."""
    mask = torch.full((16, 16), -1e9).triu(1)
    attention = Net(lambda _, h: (h @ h.T + mask.to(h.dtype)).softmax(-1) @ h)
    model = chain(project=nn.Linear(8, 8), attention=attention)
    return train(model, kit.regression(model), amp=FP16, scaler=kit.grad_scaler())


@healthy
def missing_targets_are_nan():
    """Missing measurements are NaN in the batch, and are indexed away before the loss."""
    model, x, y = kit.mlp(), torch.randn(16, 8), torch.randn(16, 8)
    y[::3, 2] = torch.nan
    return train(model, lambda: F.mse_loss(model(x)[y.isfinite()], y[y.isfinite()]))


@healthy
def ctc_zeroes_an_infinite_loss():
    """One transcript is too long for its audio, and zero_infinity drops it."""
    model, audio, text = kit.mlp(8, kit.VOCAB), torch.randn(12, 4, 8), kit.tokens(4)
    return train(
        model, lambda: F.ctc_loss(model(audio).log_softmax(-1), text, [12, 12, 12, 2], [4] * 4, zero_infinity=True)
    )


@healthy
def batch_norm_statistics_in_bf16():
    """A frozen bf16 backbone has rounded running statistics, which hold no positions."""
    backbone, x = kit.cnn(BF16)[0].requires_grad_(False).eval(), kit.images(BF16)
    model = chain(backbone=backbone, head=nn.Linear(4, 4))
    return train(model, lambda: kit.classify(model(x)), amp=BF16)


@healthy
def finished_sinusoid_table_in_bf16():
    """A table of sines, computed in fp32, loses nothing that matters in bf16."""
    positions = Net(lambda self, x: x + self.table)
    positions.register_buffer("table", torch.outer(torch.arange(600.0), torch.logspace(0, -3, 8)).sin())
    model = chain(positions=positions.bfloat16(), net=kit.mlp())
    return train(model, kit.regression(model, 600, 8, dtype=BF16), amp=BF16)
