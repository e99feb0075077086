"""Faults in how weights are attached to a model."""

import torch
import torch.nn.functional as F
from torch import nn

from . import kit
from .kit import Net, chain, fault, train


@fault("unused-parameter", culprit=r"auxiliary")
def auxiliary_logits_dropped(fixed):
    """An Inception-style auxiliary head runs, and the loop ignores what it returns."""

    def forward(self, x):
        features = self.trunk(x)
        return self.main(features), self.auxiliary(features)

    model = Net(forward, trunk=kit.cnn()[0], main=nn.Linear(4, 4), auxiliary=nn.Linear(4, 4))
    x = kit.images()
    return train(model, lambda: sum(map(kit.classify, model(x)[: 2 if fixed else 1])))


@fault("unused-parameter", culprit=r"second")
def same_layer_called_twice_by_typo(fixed):
    """A graph network calls its first layer twice and its second never."""

    def forward(self, x):
        h = (kit.ring(16) @ self.first(x)).relu()
        return kit.ring(16) @ (self.second if fixed else self.first)(h)

    model = Net(forward, first=nn.Linear(8, 8), second=nn.Linear(8, 8))
    return train(model, kit.regression(model))


@fault("unused-parameter", culprit=r"mask_token")
def vit_mask_token_left_from_pretraining(fixed):
    """A ViT keeps the mask token of its pretraining, and fine-tuning masks nothing."""
    plain = kit.transformer("vit", "")
    model, x = type(plain)(plain.config, use_mask_token=not fixed), kit.images()
    return train(model, lambda: kit.classify(model(x).pooler_output))


@fault("module-forward-bypassed", culprit=r"out_proj")
def lora_on_multihead_out_proj(fixed):
    """nn.MultiheadAttention reads out_proj.weight, so an adapter on that layer never runs."""
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    model = kit.lora(chain(encoder=layer), "linear1", "linear2" if fixed else "out_proj")
    return train(model, kit.regression(model, 2, 6, 8))


@fault("module-forward-bypassed", culprit=r"lm_head")
def fused_loss_reads_the_adapted_head(fixed):
    """A fused loss multiplies by lm_head.weight, which skips the head's adapter."""
    model, ids = kit.lora(kit.transformer("llama"), "v_proj", "lm_head"), kit.tokens()
    lm = model.get_base_model()

    def loss():
        hidden = lm.model(ids).last_hidden_state[:, :-1]
        return F.cross_entropy((lm.lm_head(hidden) if fixed else hidden @ lm.lm_head.weight.T).mT, ids[:, 1:])

    return train(model, loss)


@fault("module-forward-bypassed", culprit=r"mixer")
def functional_conv_skips_home_made_adapter(fixed):
    """A parent's fast path calls F.conv1d with the weight of a convolution that has a side branch."""

    class AdaptedConv(nn.Conv1d):
        def __init__(self):
            super().__init__(8, 8, 3, padding=1)
            self.requires_grad_(False)
            self.side = nn.Conv1d(8, 8, 1)

        def forward(self, x):
            return super().forward(x) + self.side(x)

    def forward(self, x):
        return self.out(self.mixer(x) if fixed else F.conv1d(x, self.mixer.weight, self.mixer.bias, padding=1))

    model = Net(forward, mixer=AdaptedConv(), out=nn.Conv1d(8, 8, 1))
    return train(model, kit.regression(model, 2, 8, 12))


@fault("unregistered-parameters", culprit=r"heads")
def task_heads_in_a_plain_dict(fixed):
    """Task heads are kept in a dict."""

    def forward(self, x):
        return sum(kit.classify(head(self.trunk(x))) for head in self.heads.values())

    heads, x = {"colour": nn.Linear(8, 3), "shape": nn.Linear(8, 5)}, torch.randn(16, 8)
    model = Net(forward, trunk=kit.mlp(), heads=nn.ModuleDict(heads) if fixed else heads)
    return train(model, lambda: model(x))


@fault("unregistered-parameters", culprit=r"position")
def parameter_reshaped_on_assignment(fixed):
    """nn.Parameter(...).unsqueeze(0) is a plain tensor, so the position table isn't registered."""
    table = nn.Parameter(torch.randn(1, 6, 8)) if fixed else nn.Parameter(torch.randn(6, 8)).unsqueeze(0)
    model = chain(position=Net(lambda self, x: x + self.table, table=table), encoder=kit.mlp())
    return train(model, kit.regression(model, 2, 6, 8))


@fault("unregistered-parameters")
def layer_built_inside_forward(fixed):
    """A projection is constructed afresh in every forward pass."""

    def forward(self, x):
        return (self.project if fixed else nn.Linear(16, 8))(self.lstm(x)[0])

    model = Net(forward, lstm=nn.LSTM(8, 16), project=nn.Linear(16, 8) if fixed else None)
    return train(model, kit.regression(model))
