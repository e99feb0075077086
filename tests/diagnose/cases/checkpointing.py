"""Faults of activation checkpointing."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from . import kit
from .kit import BF16, FP32, Net, chain, fault, train


@fault("reentrant-checkpoint-no-input-grad", culprit=r"stem|body|norm")
def sequential_segments_on_raw_images(fixed):
    """The first segment of checkpoint_sequential starts at the images, so only the last one learns."""
    model, x = kit.cnn()[0], kit.images()
    return train(model, lambda: kit.classify(checkpoint_sequential(model, 2, x, use_reentrant=not fixed)))


@fault("reentrant-checkpoint-no-input-grad", culprit=r"message")
def node_features_inside_a_dict(fixed):
    """The features do need grad, but they travel in a dict, where the checkpoint doesn't look."""

    def forward(self, x):
        graph = {"nodes": self.encode(x), "edges": kit.ring(16)}
        return graph["nodes"] + checkpoint(self.message, graph, use_reentrant=not fixed)

    message = Net(lambda self, graph: graph["edges"] @ self.net(graph["nodes"]), net=kit.mlp())
    model = Net(forward, encode=nn.Linear(8, 8), message=message)
    return train(model, kit.regression(model))


@fault("reentrant-checkpoint-no-input-grad", culprit=r"layers\.\d")
def lora_inside_checkpoint_wrappers(fixed):
    """With frozen embeddings and every adapter inside a wrapper, the loss has no graph at all."""
    model = kit.lora(kit.transformer("llama"), "v_proj")
    layers = model.get_base_model().model.layers
    for index, layer in enumerate(layers):
        layers[index] = checkpoint_wrapper(layer, CheckpointImpl.REENTRANT)
    if fixed:
        model.enable_input_require_grads()
    return train(model, kit.lm_loss(model))


@fault("reentrant-checkpoint-side-output", culprit=r"h\.0")
def hook_collects_features_for_distillation(fixed):
    """A forward hook picks up a hidden state inside a checkpointed block for a feature loss."""
    model, seen, teacher = kit.transformer("gpt2"), [], torch.randn(4, 10, 16)
    model.gradient_checkpointing_enable({"use_reentrant": not fixed})
    model.transformer.h[0].mlp.register_forward_hook(lambda module, args, output: seen.append(output))
    loss = kit.lm_loss(model)
    return train(model, lambda: loss() + F.mse_loss(seen[-1], teacher))


@fault("reentrant-checkpoint-side-output", culprit=r"bottleneck")
def kl_term_kept_on_the_module(fixed):
    """A variational bottleneck leaves its KL term in an attribute."""

    def sample(self, x):
        mean = self.mean(x)
        self.kl = mean.square().mean()
        return mean + torch.randn_like(mean)

    def forward(self, x):
        return self.decoder(checkpoint(self.bottleneck, self.encoder(x), use_reentrant=not fixed))

    model = Net(forward, encoder=kit.mlp(), bottleneck=Net(sample, mean=nn.Linear(8, 4)), decoder=kit.mlp(4))
    loss = kit.regression(model)
    return train(model, lambda: loss() + 0.5 * model.bottleneck.kl)


@fault("reentrant-checkpoint-side-output", culprit=r"encoder")
def skip_connections_returned_in_a_list(fixed):
    """A UNet encoder returns its skips in a list, and only top-level tensors get a graph."""

    def encode(self, x):
        skip = self.first(x).relu()
        return self.second(skip), [skip]

    def forward(self, x):
        low, skips = checkpoint(self.encoder, self.stem(x), use_reentrant=not fixed)
        return self.decoder(torch.cat([low, *skips], 1))

    encoder = Net(encode, first=kit.conv(), second=kit.conv())
    model = Net(forward, stem=kit.conv(3), encoder=encoder, decoder=kit.conv(16, 3))
    return train(model, kit.regression(model, 2, 3, 8, 8))


def around(block):
    """A model that runs this block in a non-reentrant checkpoint."""
    return Net(
        lambda self, x: checkpoint(self.block, self.embed(x), use_reentrant=False), embed=nn.Linear(8, 8), block=block
    )


@fault("checkpoint-recompute-mismatch", culprit=r"block")
def token_dropping_with_its_own_generator(fixed):
    """Tokens are dropped with a private generator, whose state the checkpoint doesn't restore."""
    generator = None if fixed else torch.Generator().manual_seed(1)

    def forward(self, x):
        kept = (torch.rand(len(x), generator=generator) < 0.5).nonzero()[:, 0]
        return x.index_add(0, kept, self.net(x[kept]))

    model = around(Net(forward, net=kit.mlp()))
    return train(model, kit.regression(model, 64, 8))


@fault("checkpoint-recompute-mismatch", culprit=r"block")
def compute_dtype_reset_before_backward(fixed):
    """A home-made precision switch is back at fp32 by the time that the block is recomputed."""

    def forward(self, x):
        return F.linear(x.to(self.precision), self.weight.to(self.precision)).tanh()

    model = around(Net(forward, weight=nn.Parameter(torch.randn(8, 8) / 3), precision=FP32))
    loss = kit.regression(model)

    def loss_in_bf16():
        model.block.precision = BF16
        value = loss()
        model.block.precision = BF16 if fixed else FP32
        return value

    return train(model, loss_in_bf16)


@fault("checkpoint-recompute-mismatch", culprit=r"block")
def streaming_context_grows_on_recompute(fixed):
    """A streaming layer stores its left context during forward, so the recompute sees a longer sequence."""

    def forward(self, x):
        frames = torch.cat([self.context, x])
        if not fixed:
            self.context = x[-4:].detach()
        return self.layers(frames)[-len(x) :]

    model = around(Net(forward, layers=chain(mix=nn.Linear(8, 8), act=nn.GELU()), context=torch.zeros(0, 8)))
    return train(model, kit.regression(model))
