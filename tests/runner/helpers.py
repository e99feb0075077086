import torch
from torch import nn

import dtypescope as ds

SAVED = ("embed_tokens", "lm_head")
UNSCALE = ds.Recipe(load_dtype="fp16", amp="fp16", lora=True, modules_to_save=SAVED)


def faults(trace):
    return [finding.rule for finding in trace.findings if finding.severity != "info"]


def bits(trace):
    """Enough of a trace to tell two runs apart by one bit of a loss, gradient or update."""
    return repr((str(trace.error), trace.losses, trace.params, [(op.name, op.low, op.high) for op in trace.ops]))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(64), nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.blocks, self.head = nn.Linear(8, 64), nn.ModuleList([Block(), Block()]), nn.Linear(64, 1)

    def forward(self, x, y):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return (self.head(x).float() - y).square().mean()


def build_regressor(dtype):
    return Regressor().to(dtype)


BATCH = {"x": torch.linspace(-1, 1, 32).view(4, 8), "y": torch.ones(4, 1)}
REGRESSOR = ds.CustomModel(build_regressor, BATCH)
