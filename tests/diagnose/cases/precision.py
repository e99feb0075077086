"""Faults of range and rounding."""

import torch
import torch.nn.functional as F
from torch import nn

from . import kit
from .kit import BF16, FP16, FP32, Net, chain, fault, train


def train_in_half(model, loss):
    return train(model.half(), loss, kit.sgd(model))


@fault("fp16-activation-overflow", culprit=r"gram")
def style_gram_matrix(fixed):
    """A Gram matrix sums over all the pixels before it is divided by their number."""

    def gram(_, features):
        flat = features.flatten(2)
        return (flat / flat.shape[2]) @ flat.mT if fixed else flat @ flat.mT / flat.shape[2]

    model, picture = chain(features=kit.conv(3), gram=Net(gram)), torch.rand(1, 3, 32, 32) * 50
    return train(model, lambda: model(picture).float().abs().mean(), amp=FP16, scaler=kit.grad_scaler(16.0))


@fault("fp16-activation-overflow", culprit=r"rate")
def poisson_rate_exponential(fixed):
    """A count model's log-rate is about 12, and its exponential is taken in fp16."""
    model = chain(net=kit.mlp(8, 1), rate=Net(lambda _, x: (x.float() if fixed else x).exp()))
    nn.init.constant_(model.net.out.bias, 12.0)
    x, counts = torch.randn(16, 8), torch.full((16, 1), 150_000.0)
    return train(model, lambda: (model(x) / counts - 1).square().mean(), amp=FP16, scaler=kit.grad_scaler())


@fault("fp16-activation-overflow", culprit=r"norm")
def rms_norm_squares_an_outlier(fixed):
    """One outlier channel squares to infinity, so the norm returns zeros and the loss stays finite."""

    def rms_norm(_, x):
        wide = x.float() if fixed else x
        return (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-4).rsqrt()).to(x.dtype)

    model = chain(embed=nn.Linear(8, 8), norm=Net(rms_norm), head=nn.Linear(8, 8))
    model.embed.bias.data[0] = 300
    return train(model, kit.regression(model), amp=FP16, scaler=kit.grad_scaler(16384.0))


@fault("fp16-adam-underflow", culprit=r"stem|body|norm|head")
def half_cnn_with_adam(fixed):
    """A CNN is converted with half() and trained with Adam's default eps."""
    model, loss = kit.cnn(FP16)
    return train(model, loss, kit.sgd(model) if fixed else kit.adam(model))


@fault("fp16-adam-underflow", culprit=r"lora_")
def half_adapters_with_foreach_adamw(fixed):
    """The model is halved after the adapters are added, and A's first update is 0 ÷ 0."""
    model = kit.lora(kit.transformer("qwen2"), "v_proj").half()
    if fixed:
        kit.upcast_trainable(model)
    return train(model, kit.lm_loss(model), torch.optim.AdamW(kit.trainable(model), foreach=True))


@fault("fp16-adam-underflow", culprit=r"items")
def half_item_table_with_nadam(fixed):
    """Only a recommender's item table is in fp16, and the rows outside the batch turn NaN."""
    items = nn.Embedding(kit.VOCAB, 8, dtype=FP32 if fixed else FP16)
    model = Net(lambda self, ids: self.scorer(self.items(ids).float().mean(1)), items=items, scorer=kit.mlp())
    ids = kit.tokens(3)
    return train(model, lambda: kit.classify(model(ids)), torch.optim.NAdam(model.parameters()))


@fault("epsilon-underflows-fp16", culprit=r"unit")
def normalize_a_padding_vector(fixed):
    """The default eps of F.normalize is zero in fp16, and the padding embedding has no length."""
    unit = Net(lambda _, x: F.normalize(x, dim=-1, eps=1e-2 if fixed else 1e-12))
    model, ids = chain(embed=nn.Embedding(kit.VOCAB, 8, padding_idx=0), unit=unit, head=nn.Linear(8, 4)), kit.tokens()
    ids[0, -2:] = 0
    return train_in_half(model, lambda: kit.classify(model(ids).mean(1)))


@fault("epsilon-underflows-fp16")
def entropy_of_a_masked_policy(fixed):
    """An entropy bonus takes log(p + 1e-8) of an illegal action, outside the model."""
    policy, states, illegal = kit.mlp(8, 4), torch.randn(16, 8).half(), torch.tensor([False, False, False, True])

    def loss():
        p = policy(states).masked_fill(illegal, -1e4).softmax(-1)
        p = p.float() if fixed else p
        return -p[:, 0].log().mean() + 0.01 * (p * (p + 1e-8).log()).sum(-1).mean()

    return train_in_half(policy, loss)


@fault("epsilon-underflows-fp16", culprit=r"aggregate")
def mean_over_no_neighbours(fixed):
    """A graph layer clamps the degree at 1e-9, and one node is isolated."""
    edges, x = kit.ring().half(), torch.randn(8, 8).half()
    edges[0] = 0
    aggregate = Net(lambda _, h: edges @ h / edges.sum(1, keepdim=True).clamp(min=1 if fixed else 1e-9))
    model = chain(message=nn.Linear(8, 8), aggregate=aggregate, readout=nn.Linear(8, 4))
    return train_in_half(model, lambda: kit.classify(model(x)))


@fault("constant-overflows-fp16", culprit=r"pool")
def attention_pooling_fills_minus_1e9(fixed):
    """The mask fill of a tutorial's attention meets fp16 scores under autocast."""

    def attend(self, x):
        scores = self.score(x)
        padding = torch.arange(x.shape[1])[:, None] > 3
        return (scores.masked_fill(padding, torch.finfo(scores.dtype).min if fixed else -1e9).softmax(1) * x).sum(1)

    model = chain(embed=nn.Embedding(kit.VOCAB, 8), pool=Net(attend, score=nn.Linear(8, 1, bias=False)))
    ids = kit.tokens()
    return train(model, lambda: kit.classify(model(ids)), amp=FP16, scaler=kit.grad_scaler())


@fault("constant-overflows-fp16")
def simclr_diagonal_gets_fp32_minimum(fixed):
    """A contrastive loss hides self-similarity with the lowest number of the wrong dtype."""
    encoder, views = kit.mlp(), torch.randn(8, 8)

    def loss():
        z = F.normalize(encoder(views), dim=1)
        similarity = z @ z.T / 0.5
        similarity.fill_diagonal_(torch.finfo(FP16 if fixed else FP32).min)
        return F.cross_entropy(similarity, torch.arange(8).roll(4))

    return train(encoder, loss, amp=FP16, scaler=kit.grad_scaler())


@fault("constant-overflows-fp16", culprit=r"attention")
def graph_attention_fill_becomes_infinite(fixed):
    """GAT's -9e15 silently becomes -inf, so an isolated node's softmax is NaN."""
    edges, x = kit.ring(), torch.randn(8, 8).half()
    edges[0] = 0

    def attend(_, h):
        scores = h @ h.T
        return torch.where(edges > 0, scores, (-1e4 if fixed else -9e15) * torch.ones_like(scores)).softmax(1) @ h

    model = chain(project=nn.Linear(8, 8), attention=Net(attend), readout=nn.Linear(8, 4))
    return train_in_half(model, lambda: kit.classify(model(x)))


@fault("update-rounds-away", culprit=r"time|down|mid|up")
def bf16_unet_with_sgd(fixed):
    """Momentum SGD takes steps far below the spacing of bf16 weights."""
    model, loss = kit.diffusion(FP32 if fixed else BF16)
    return train(model, loss, kit.sgd(model, 1e-4, momentum=0.9), steps=3)


@fault("update-rounds-away", culprit=r"norm")
def bf16_norm_weights_stay_at_one(fixed):
    """Only the norms are tuned, and 1 ± 5e-4 is 1 in bf16."""
    model = kit.transformer("mistral").bfloat16()
    kit.train_only(model, "norm")
    if fixed:
        kit.upcast_trainable(model)
    return train(model, kit.lm_loss(model), kit.adam(model, 5e-4), amp=BF16)


@fault("update-rounds-away", culprit=r"hidden|out")
def lightning_true_bf16(fixed):
    """Lightning's "bf16-true" casts the weights, and a preference-tuning rate no longer moves them."""
    model, x = kit.mlp(), torch.randn(16, 8)
    return kit.train_with_lightning(
        model,
        lambda _: kit.classify(model(x.to(model.out.weight.dtype))),
        lambda: kit.adam(model, 1e-6),
        precision="bf16-mixed" if fixed else "bf16-true",
    )


@fault("buffer-downcast", culprit=r"rotary")
def llama_cast_rounds_its_frequencies(fixed):
    """Casting a built Llama rounds inv_freq too, which shifts the angles of late positions."""
    base = kit.transformer("llama", hidden_size=32, num_hidden_layers=1)
    frequencies = base.model.rotary_emb.inv_freq
    base.to(BF16)
    if fixed:
        base.model.rotary_emb.inv_freq = frequencies
    model, ids = kit.lora(base, "q_proj"), kit.tokens(600)[:1]
    return train(model, kit.lm_loss(model, {"input_ids": ids, "labels": ids}), steps=1)


class Waves(nn.Module):
    """Adds a sinusoidal encoding of a buffer of positions or angles."""

    def __init__(self, grid, frequencies):
        super().__init__()
        self.frequencies = frequencies
        self.register_buffer("grid", grid)

    def forward(self, x):
        return x + (self.grid.float() * self.frequencies).sin().to(x.dtype)


def with_rounded_grid(fixed, grid, frequencies, dtype):
    model = chain(embed=nn.Linear(8, 8), clock=Waves(grid, frequencies), head=nn.Linear(8, 8)).to(dtype)
    if fixed:
        model.clock.grid = grid
    return train(model, kit.regression(model, len(grid), 8, dtype=dtype), kit.sgd(model, 0.5))


@fault("buffer-downcast", culprit=r"clock")
def audio_frame_numbers_in_half(fixed):
    """Frame numbers kept as a float buffer collide beyond 2048 after half()."""
    return with_rounded_grid(fixed, torch.arange(3000.0)[:, None], torch.logspace(0, -3, 8), FP16)


@fault("buffer-downcast", culprit=r"clock")
def angle_table_in_bf16(fixed):
    """A precomputed table of angles, up to hundreds of radians, is rounded before the sine is taken."""
    return with_rounded_grid(fixed, torch.outer(torch.arange(700.0), torch.logspace(0, -3, 8)), 1.0, BF16)


@fault("nan-in-backward", culprit=r"distance")
def distance_of_a_point_to_itself(fixed):
    """Pairwise distances take the square root of the zeros on the diagonal."""
    distance = Net(lambda _, z: ((z[:, None] - z).square().sum(-1) + (1e-8 if fixed else 0)).sqrt())
    model, x = chain(embed=kit.mlp(), distance=distance), torch.randn(8, 8)
    return train(model, lambda: F.relu(2 - model(x)).mean())


@fault("nan-in-backward", culprit=r"gamma")
def where_hides_a_negative_power(fixed):
    """The sRGB curve's unselected branch is NaN for negative pixels, and backward goes through it."""

    def srgb(_, x):
        return torch.where(x > 0.003, 1.055 * (x.clamp(min=0.003) if fixed else x) ** (1 / 2.4) - 0.055, 12.92 * x)

    model = chain(render=kit.conv(3, 3), gamma=Net(srgb))
    return train(model, kit.regression(model, 2, 3, 8, 8), steps=1)


@fault("nan-in-backward")
def angle_of_a_saturated_cosine(fixed):
    """A pose loss meets a prediction of exactly 1, and acos has no slope there."""
    model, x = chain(pose=nn.Linear(8, 3), bound=nn.Tanh()), torch.randn(16, 8)
    x[0] *= 1000
    inside = nn.Hardtanh(1e-6 - 1, 1 - 1e-6) if fixed else nn.Identity()
    return train(model, lambda: inside(model(x)).acos().mean(), kit.sgd(model))
