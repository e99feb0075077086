"""Healthy training methods that detach, freeze, skip or step in unusual ways."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

from . import kit
from .kit import Net, chain, healthy, train


@torch.no_grad()
def follow(target, source):
    for old, new in zip(target.parameters(), source.parameters(), strict=True):
        old.lerp_(new, 0.01)


@healthy
def gan_with_spectral_norm():
    """The generator's backward leaves gradients in the critic, which are rightly thrown away."""
    model, discriminator_loss, generator_loss = kit.gan()
    nn.utils.spectral_norm(model.discriminator.hidden)
    critic, artist = kit.adam(model.discriminator), kit.adam(model.generator)

    def step(_):
        fake = model.generator(torch.randn(16, 8))
        return kit.update(critic, discriminator_loss(fake)) + kit.update(artist, generator_loss(fake))

    return model, kit.repeat(step)


@healthy
def wgan_with_gradient_penalty():
    """The critic takes two steps on no_grad fakes, with a double backward, then is frozen for the generator's."""
    model = kit.gan()[0]
    critic, artist = kit.adam(model.discriminator), kit.adam(model.generator)

    def step(index):
        noise, real, critics_turn = torch.randn(16, 8), torch.randn(16, 8) + 1, index % 3 < 2
        model.discriminator.requires_grad_(critics_turn)
        if not critics_turn:
            return kit.update(artist, -model.discriminator(model.generator(noise)).mean())
        with torch.no_grad():
            fake = model.generator(noise)
        mixed = real.lerp(fake, torch.rand(16, 1)).requires_grad_()
        (slope,) = torch.autograd.grad(model.discriminator(mixed).sum(), mixed, create_graph=True)
        distance = model.discriminator(fake).mean() - model.discriminator(real).mean()
        return kit.update(critic, distance + 10 * (slope.norm(dim=1) - 1).square().mean())

    return model, kit.repeat(step, 5)


@healthy
def averaged_copy_inside_the_model():
    """An EMA copy has trainable-looking weights that never run."""
    unet, loss = kit.diffusion()
    model, optimizer = nn.ModuleDict({"unet": unet, "ema": torch.optim.swa_utils.AveragedModel(unet)}), kit.adam(unet)

    def step(_):
        value = kit.update(optimizer, loss())
        model.ema.update_parameters(unet)
        return value

    return model, kit.repeat(step)


@healthy
def byol():
    """The target network is a frozen moving average, and its output is detached."""
    online, x = kit.mlp(), torch.randn(16, 8)
    model = nn.ModuleDict(
        {"online": online, "predictor": kit.mlp(), "target": copy.deepcopy(online).requires_grad_(False)}
    )

    def loss():
        follow(model.target, online)
        return -F.cosine_similarity(model.predictor(online(x)), model.target(x + torch.randn_like(x)).detach()).mean()

    return train(model, loss)


@healthy
def straight_through_weight_quantisation():
    """Weights are rounded in forward, and the gradient goes round the rounding."""

    def forward(self, x):
        weight = self.layer.weight
        return F.linear(x, weight + ((weight * 8).round() / 8 - weight).detach(), self.layer.bias)

    model = chain(stem=kit.mlp(), rounded=Net(forward, layer=nn.Linear(8, 8)))
    return train(model, kit.regression(model))


@healthy
def vq_vae():
    """An argmin and three detaches stand between encoder, codebook and decoder."""

    def forward(self, x):
        z = self.encoder(x)
        code = self.codebook(torch.cdist(z, self.codebook.weight).argmin(1))
        decoded = self.decoder(z + (code - z).detach())
        return F.mse_loss(decoded, x) + F.mse_loss(code, z.detach()) + 0.25 * F.mse_loss(z, code.detach())

    model, x = Net(forward, encoder=kit.mlp(), codebook=nn.Embedding(32, 8), decoder=kit.mlp()), torch.randn(16, 8)
    return train(model, lambda: model(x))


@healthy
def sharpness_aware_minimisation():
    """The first gradient only perturbs the weights, and is cleared before the step."""
    model, loss = kit.cnn()
    optimizer = kit.sgd(model)

    def step(_):
        loss().backward()
        norm = torch.stack([p.grad.norm() for p in model.parameters()]).norm()
        nudges = {p: 0.05 * p.grad / norm for p in model.parameters()}
        for p, nudge in nudges.items():
            p.data.add_(nudge)
        optimizer.zero_grad()
        value = loss()
        value.backward()
        for p, nudge in nudges.items():
            p.data.sub_(nudge)
        optimizer.step()
        optimizer.zero_grad()
        return value.item()

    return model, kit.repeat(step, 2)


@healthy
def adversarial_training():
    """One backward only finds the attack, and the weights' gradients from it are discarded."""
    model, x = kit.cnn()[0], kit.images()
    optimizer = kit.sgd(model)

    def step(_):
        delta = torch.zeros_like(x, requires_grad=True)
        kit.classify(model(x + delta)).backward()
        return kit.update(optimizer, kit.classify(model(x + 0.03 * delta.grad.sign())))

    return model, kit.repeat(step, 2)


@healthy
def maml():
    """The outer loss runs on fast weights that are not the module's own."""
    model, support, query = kit.mlp(), torch.randn(8, 8), torch.randn(8, 8)

    def loss():
        grads = torch.autograd.grad(kit.classify(model(support)), kit.trainable(model), create_graph=True)
        fast = {name: p - 0.1 * grad for (name, p), grad in zip(model.named_parameters(), grads, strict=True)}
        return kit.classify(torch.func.functional_call(model, fast, query))

    return train(model, loss)


@healthy
def truncated_backpropagation_through_time():
    """The state is detached between chunks, so the learnt initial state gets a gradient only from the first."""
    model = Net(lambda self, x, state: self.gru(x, state), gru=nn.GRU(8, 8), start=nn.Parameter(torch.randn(1, 8)))
    optimizer = kit.adam(model)

    def run():
        state, losses = model.start, []
        for chunk in torch.randn(3, 5, 8):
            out, state = model(chunk, state)
            losses.append(kit.update(optimizer, F.mse_loss(out, chunk)))
            state = state.detach()
        return losses

    return model, run


@healthy
def layer_drop():
    """Whole layers are skipped at random, and some in both of the steps."""
    model = kit.transformer("opt", num_hidden_layers=6, layerdrop=0.5)
    return train(model, kit.lm_loss(model))


@healthy
def task_heads_take_turns():
    """Each step uses one of three heads."""
    heads = nn.ModuleList(nn.Linear(8, classes) for classes in (2, 3, 4))
    model = Net(lambda self, x, task: self.heads[task](self.trunk(x)), trunk=kit.mlp(), heads=heads)
    optimizer = kit.adam(model)
    return model, kit.repeat(lambda task: kit.update(optimizer, kit.classify(model(torch.randn(8, 8), task))))


@healthy
def double_dqn():
    """The online network also runs under no_grad, and the target network is only ever detached."""
    model, (now, later) = nn.ModuleDict({"online": kit.mlp(8, 4), "target": kit.mlp(8, 4)}), torch.randn(2, 16, 8)

    def loss():
        follow(model.target, model.online)
        with torch.no_grad():
            best = model.online(later).argmax(1, keepdim=True)
        return F.smooth_l1_loss(model.online(now)[:, :1], 1 + 0.9 * model.target(later).gather(1, best).detach())

    return train(model, loss, kit.adam(model.online))


@healthy
def td3_delays_its_actor():
    """The actor runs under no_grad for targets, and is trained through the critic on every other step."""
    model, states = nn.ModuleDict({"actor": kit.mlp(8, 2), "critic": kit.mlp(10, 1)}), torch.randn(16, 8)
    actor, critic = kit.adam(model.actor), kit.adam(model.critic)

    def worth(actions):
        return model.critic(torch.cat([states, actions], 1))

    def step(index):
        with torch.no_grad():
            target = 1 + 0.9 * worth(model.actor(states))
        value = kit.update(critic, F.mse_loss(worth(torch.randn(16, 2)), target))
        if index % 2:
            kit.update(actor, -worth(model.actor(states)).mean())
        return value

    return model, kit.repeat(step)


@healthy
def lbfgs():
    """One step runs and clears several backward passes inside its closure."""
    model = kit.mlp()
    loss, optimizer = (
        kit.regression(model),
        torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe"),
    )

    def closure():
        optimizer.zero_grad()
        value = loss()
        value.backward()
        return value

    return model, kit.repeat(lambda _: optimizer.step(closure).item(), 2)


@healthy
def sgd_by_hand():
    """There is no optimizer at all."""
    model, loss = kit.rnn()

    def step(_):
        value = loss()
        value.backward()
        with torch.no_grad():
            for p in model.parameters():
                p -= 0.1 * p.grad
                p.grad.zero_()
        return value.item()

    return model, kit.repeat(step)


@healthy
def optimizer_steps_inside_backward():
    """Each weight has its own optimizer, which a hook steps and clears during backward."""
    model, loss = kit.vae()
    optimizers = {p: torch.optim.Adam([p]) for p in model.parameters()}

    def apply(p):
        optimizers[p].step()
        optimizers[p].zero_grad()

    for p in model.parameters():
        p.register_post_accumulate_grad_hook(apply)

    def step(_):
        value = loss()
        value.backward()
        return value.item()

    return model, kit.repeat(step)


@healthy
def frozen_then_unfrozen_with_a_new_optimizer():
    """The head trains alone first, then everything does under a second optimizer."""
    model, loss = kit.cnn()

    def run():
        kit.train_only(model, "head")
        probing = train(model, loss)[1]()
        return probing + train(model.requires_grad_(), loss)[1]()

    return model, run


@healthy
def input_optimised_through_a_frozen_model():
    """Style transfer trains a picture, which is no part of the model."""
    model, picture = kit.cnn()[0].requires_grad_(False).eval(), kit.images().requires_grad_()
    return train(model, lambda: kit.classify(model(picture)), torch.optim.Adam([picture]))


@healthy
def criterion_has_weights_of_its_own():
    """A loss module outside the traced model has class centres, which the optimizer holds."""
    model, x, centres = kit.mlp(), torch.randn(16, 8), nn.Linear(8, 4)
    return train(
        model, lambda: kit.classify(centres(model(x))), torch.optim.Adam([*model.parameters(), *centres.parameters()])
    )


@healthy
def gradient_cache():
    """Embeddings are made under no_grad, and their gradients are replayed chunk by chunk."""
    model, x = kit.mlp(), torch.randn(16, 8)
    optimizer = kit.adam(model)

    def step(_):
        optimizer.zero_grad()
        with torch.no_grad():
            z = model(x)
        loss = kit.classify(z.requires_grad_()[:8] @ z[8:].T)
        loss.backward()
        for chunk, grad in zip(x.chunk(2), z.grad.chunk(2), strict=True):
            model(chunk).backward(grad)
        optimizer.step()
        return loss.item()

    return model, kit.repeat(step, 2)


@healthy
def pruned_and_weight_normalised():
    """Hooks and parametrizations rebuild the weights for every forward pass."""
    model, loss = kit.cnn()
    prune.l1_unstructured(model.body, "weight", 0.9)
    nn.utils.parametrizations.weight_norm(model.head)
    return train(model, loss)


@healthy
def only_new_embedding_rows_train():
    """As in textual inversion, the gradient of all but one row is zeroed before the step."""
    model, ids = kit.rnn()[0], kit.tokens()
    kit.train_only(model, "embed")
    ids[:, 0] = kit.VOCAB - 1
    return train(
        model, lambda: kit.classify(model(ids)[:, 2]), before_step=lambda: model.embed.weight.grad[:-1].zero_()
    )
