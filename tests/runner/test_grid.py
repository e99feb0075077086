"""Load dtype × AMP × what is trained × checkpointing, against a plain script."""

import pytest
import torch

import dtypescope as ds
from tests.runner import plain

pytestmark = pytest.mark.filterwarnings("ignore")
CELLS = [pytest.param(cell, marks=[pytest.mark.slow] * (cell[-1] == "non-reentrant")) for cell in plain.GRID]


@pytest.mark.parametrize("cell", CELLS, ids="-".join)
def test_equals_a_plain_script(cell, checkpoint):
    trace = ds.run(checkpoint, hardware="cpu", **plain.settings(*cell))
    assert plain.outcome(trace) == plain.step(checkpoint, "cpu", *cell)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu runs the grid on the real thing")
@pytest.mark.parametrize("cell", plain.GRID, ids="-".join)
def test_cudas_rules_change_only_the_unscaling_of_bf16(cell, checkpoint):
    found = plain.outcome(ds.run(checkpoint, **plain.settings(*cell)))
    expected = plain.step(checkpoint, "cpu", *cell)
    if cell[:2] == ("bf16", "fp16") and cell[2] != "lora":
        assert "not implemented for 'BFloat16'" in found.pop("error")[1]
        assert expected.pop("error") is None
    assert found == expected
