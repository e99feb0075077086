"""The grid of settings on real CUDA, against a plain script."""

import pytest

import dtypescope as ds
from tests.runner import plain
from tests.runner.conftest import checkpoint  # noqa: F401 (a fixture)

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize("cell", plain.GRID, ids="-".join)
def test_equals_a_plain_script(cell, checkpoint):  # noqa: F811
    trace = ds.run(checkpoint, **plain.settings(*cell))
    assert (trace.environment.device, trace.environment.emulated) == ("cuda", False)
    assert plain.outcome(trace) == plain.step(checkpoint, "cuda", *cell)
