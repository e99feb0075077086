"""Faults that cut the graph, or leave the loss with nothing to say."""

import torch
import torch.nn.functional as F
from torch import nn

from . import kit
from .kit import Net, chain, fault, train


@fault("graph-detached", culprit=r"generator")
def generator_trained_on_detached_fakes(fixed):
    """The fakes that were detached for the discriminator are reused for the generator."""
    model, discriminator_loss, generator_loss = kit.gan()
    critic, artist = kit.adam(model.discriminator), kit.adam(model.generator)

    def step(_):
        fake = model.generator(torch.randn(16, 8))
        fake = fake if fixed else fake.detach()
        return kit.update(critic, discriminator_loss(fake)) + kit.update(artist, generator_loss(fake))

    return model, kit.repeat(step)


@fault("graph-detached", culprit=r"stem|body|norm|head")
def losses_gathered_in_a_new_tensor(fixed):
    """Losses are collected with torch.tensor, and requires_grad=True silences the error."""
    model, loss = kit.cnn()

    def total():
        parts = [loss(), loss()]
        return (torch.stack(parts) if fixed else torch.tensor(parts, requires_grad=True)).mean()

    return train(model, total)


@fault("graph-detached", culprit=r"encoder|flip")
def round_trip_through_numpy(fixed):
    """A sequence is reversed in NumPy, by way of .data."""
    flip = Net(lambda _, x: x.flip(0) if fixed else torch.from_numpy(x.data.numpy()[::-1].copy()))
    model = chain(encoder=kit.mlp(), flip=flip, decoder=kit.mlp())
    return train(model, kit.regression(model))


@fault("forward-under-no-grad", culprit=r"text")
def encode_method_is_for_inference(fixed):
    """A contrastive model trains through an encode() helper that is decorated with no_grad."""
    model = nn.ModuleDict({"image": kit.cnn()[0], "text": nn.EmbeddingBag(kit.VOCAB, 4)})
    x, ids = kit.images(), kit.tokens()

    @torch.no_grad()
    def encode(captions):
        return model.text(captions)

    return train(model, lambda: kit.classify(model.image(x) @ (model.text if fixed else encode)(ids).T))


@fault("forward-under-no-grad", culprit=r"embed|gru|head")
def grad_mode_left_off_after_validation(fixed):
    """Validation switches gradients off globally and never switches them on again."""
    model, loss = kit.rnn()
    optimizer = kit.adam(model)

    def step(_):
        value = kit.update(optimizer, loss())
        torch.set_grad_enabled(False)
        loss()
        if fixed:
            torch.set_grad_enabled(True)
        return value

    return model, torch.enable_grad()(kit.repeat(step))  # the decorator puts the mode back afterwards


@fault("forward-under-no-grad", culprit=r"actor")
def policy_loss_uses_rollout_log_probs(fixed):
    """The policy loss reuses log-probabilities from the rollout, so only the critic learns."""
    model, states = nn.ModuleDict({"actor": kit.mlp(8, 4), "critic": kit.mlp(8, 1)}), torch.randn(16, 8)

    def loss():
        with torch.no_grad():
            policy = torch.distributions.Categorical(logits=model.actor(states))
            actions = policy.sample()
        if fixed:
            policy = torch.distributions.Categorical(logits=model.actor(states))
        advantage = actions.float() - model.critic(states)[:, 0]
        return (advantage.square() - policy.log_prob(actions) * advantage.detach()).mean()

    return train(model, loss)


def without_grad(fixed):
    return torch.no_grad() if fixed else torch.inference_mode()


@fault("inference-tensor-in-training", culprit=r"probe|backbone")
def linear_probe_on_inference_features(fixed):
    """A frozen ViT runs in inference mode, and the probe must save its features for backward."""

    def forward(self, x):
        with without_grad(fixed):
            features = self.backbone(x).pooler_output
        return self.probe(features)

    model = Net(forward, backbone=kit.transformer("vit", "").requires_grad_(False), probe=nn.Linear(16, 4))
    x = kit.images()
    return train(model, lambda: kit.classify(model(x)))


@fault("inference-tensor-in-training")
def actions_sampled_in_inference_mode(fixed):
    """Actions from an earlier rollout are the index of a gather in the loss."""
    model, states = kit.mlp(8, 4), torch.randn(16, 8)
    with without_grad(fixed):
        actions = model(states).argmax(1, keepdim=True)
    return train(model, lambda: (model(states).gather(1, actions) - 1).square().mean())


@fault("inference-tensor-in-training", culprit=r"perceptual")
def loss_network_loaded_in_inference_mode(fixed):
    """A frozen perceptual network was built by a loader that runs in inference mode."""
    with without_grad(fixed):
        perceptual = kit.conv(3, 3).requires_grad_(False)
    model = chain(generator=kit.conv(3, 3), perceptual=perceptual)
    return train(model, kit.regression(model, 2, 3, 8, 8))


@fault("all-labels-ignored")
def segmentation_mask_is_all_void(fixed):
    """Masks stored as 0 and 255 have their background remapped to 255, the ignore index."""
    model, x = chain(features=kit.conv(3), act=nn.ReLU(), classes=kit.conv(8, 2)), kit.images()
    mask = torch.randint(2, (4, 8, 8)) * 255
    labels, criterion = (
        mask // 255 if fixed else mask.masked_fill(mask == 0, 255),
        nn.CrossEntropyLoss(ignore_index=255),
    )
    return train(model, lambda: criterion(model(x), labels))


@fault("all-labels-ignored")
def t5_collator_masks_the_wrong_side(fixed):
    """A collator hides everything but the padding, of which there is none, and the Trainer logs 0."""
    ids = kit.tokens()
    labels = ids.masked_fill(ids == 0 if fixed else ids != 0, -100)
    return kit.train_with_trainer(kit.transformer("t5", "ForSeq2SeqLM"), {"input_ids": ids, "labels": labels})


@fault("all-labels-ignored")
def response_marker_never_found(fixed):
    """No token follows the marker that is looked for, and a guarded mean turns the NaN into 0."""
    model, ids = kit.rnn()[0], kit.tokens()
    ids[:, 4] = 1
    labels = ids.masked_fill((ids == (1 if fixed else 2)).cumsum(1) == 0, -100).flatten()

    def loss():
        total = F.nll_loss(model(ids).log_softmax(-1).flatten(0, 1), labels, reduction="sum")
        return total / (labels != -100).sum().clamp(min=1)

    return train(model, loss)


@fault("zero-loss-weight")
def accumulation_factor_by_floor_division(fixed):
    """The loss is weighted by 1 // 4."""
    model, loss = kit.vae()
    return train(model, lambda: loss() * (1 / 4 if fixed else 1 // 4))


@fault("zero-loss-weight")
def snr_weights_cast_to_integers(fixed):
    """Per-timestep weights below 1 are moved with .to(timesteps), which truncates them."""
    model, noise, t = kit.UNet(), kit.images(), torch.randint(1, 1000, (4,))
    weights = (t / 1000).to(noise if fixed else t)
    return train(model, lambda: (weights * (model(noise, t) - noise).square().mean((1, 2, 3))).mean())


@fault("zero-loss-weight")
def class_weights_never_filled_in(fixed):
    """A multi-label criterion keeps the zeros that its class weights were allocated with."""
    model, x, labels = kit.mlp(8, 4), torch.randn(16, 8), torch.randint(2, (16, 4)).float()
    criterion = nn.BCEWithLogitsLoss(weight=1 / labels.mean(0) if fixed else torch.zeros(4))
    return train(model, lambda: criterion(model(x), labels), kit.sgd(model))
