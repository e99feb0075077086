"""Random small models: tracing keeps every bit, and reports the gradients that plain autograd gives."""

import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from dtypescope.data import files
from tests.record.helpers import run_both_ways

LAYERS = {
    "linear": lambda: nn.Linear(6, 6),
    "norm": lambda: nn.LayerNorm(6),
    "batch norm": lambda: nn.BatchNorm1d(6),
    "gated": lambda: nn.Sequential(nn.Linear(6, 12), nn.GLU(), nn.Dropout(0.3)),
    "in place": lambda: nn.Sequential(nn.Linear(6, 6), nn.ReLU(inplace=True)),
    "cell": lambda: nn.GRUCell(6, 6),
}
WIRINGS = {
    "plain": lambda layer, x: layer(x),
    "residual": lambda layer, x: x + layer(x),
    "twice": lambda layer, x: layer(layer(x)),
    "skipped": lambda layer, x: x,
    "dropped": lambda layer, x: (layer(x), x)[1],
    "detached": lambda layer, x: x + layer(x).detach(),
    "no grad": lambda layer, x: x + torch.no_grad()(layer)(x),
    "times zero": lambda layer, x: x + 0 * layer(x),
    "singular": lambda layer, x: x + (0 * layer(x)).sqrt(),
    "reentrant": lambda layer, x: checkpoint(layer, x, use_reentrant=True),
    "non-reentrant": lambda layer, x: checkpoint(layer, x, use_reentrant=False),
}
BLOCKS = st.lists(
    st.tuples(st.sampled_from(list(LAYERS)), st.sampled_from(list(WIRINGS)), st.booleans()), min_size=1, max_size=5
)
DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])


class Wired(nn.Module):
    def __init__(self, blocks):
        super().__init__()
        self.layers = nn.ModuleList(LAYERS[kind]().requires_grad_(trains) for kind, _, trains in blocks)
        self.wirings = [WIRINGS[wiring] for _, wiring, _ in blocks]

    def forward(self, x):
        for layer, wiring in zip(self.layers, self.wirings, strict=True):
            x = wiring(layer, x)
        return x


def state_of(weight, finished):
    if not weight.requires_grad:
        return "frozen"
    if weight.grad is None:
        return "missing" if finished else "not-reached"
    return "nonfinite" if not weight.grad.isfinite().all() else "ok" if weight.grad.any() else "zero"


@settings(max_examples=120)
@given(BLOCKS, DTYPES, st.none() | DTYPES.filter(lambda dtype: dtype != torch.float32), st.integers(1, 2))
def test_random_models(blocks, dtype, autocast, passes):
    def build():
        model = Wired(blocks).to(dtype)

        def run():
            for _ in range(passes):
                with torch.autocast("cpu", autocast, enabled=autocast is not None):
                    loss = model(torch.randn(4, 6).to(dtype)).float().square().mean()
                loss.backward()
            torch.optim.SGD(model.parameters(), lr=0.1).step()
            return loss

        return model, run

    model, trace = run_both_ways(build)
    for name, weight in model.named_parameters():
        param = trace.params[name]
        assert param.grad == state_of(weight, finished=trace.error is None), name
        if param.grad == "ok":
            assert math.isclose(param.grad_norm, weight.grad.float().norm().item(), rel_tol=1e-4)
    assert not any("bug in dtypescope" in finding.message for finding in trace.findings)
    assert files.dumps(files.loads(trace.to_json())) == trace.to_json()
