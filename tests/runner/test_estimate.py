import subprocess
import sys

import pytest
import torch
from torch import nn

import dtypescope as ds
from dtypescope.errors import RecipeError
from tests.runner.helpers import UNSCALE

GIB = 2**30
LORA = {"lora": True, "load_dtype": "fp16", "amp": "fp16"}
EVERYDAY = [
    ("mistral", {}),
    ("mistral", {**LORA, "modules_to_save": ("embed_tokens", "lm_head"), "upcast_trainable": True, "steps": 3}),
    ("llama", {**LORA, "quantization": "4bit", "checkpointing": "reentrant"}),
    ("mixtral", {"load_dtype": "bf16", "hardware": "cpu"}),
    ("mixtral", LORA),
]
MORE = [
    ("mistral", {"amp": "bf16", "checkpointing": "non-reentrant", "batch_size": 4, "seq_len": 256}),
    ("mistral", {"amp": "fp16", "optimizer": "adamw-fused", "steps": 2}),
    ("mistral", {"optimizer": "adamw-8bit"}),
    ("qwen2", {**LORA, "quantization": "8bit"}),
    ("gpt2", {"amp": "fp16", "optimizer": "adafactor"}),
    ("gpt2", {**LORA, "quantization": "4bit"}),
    ("t5", LORA),
    ("t5", {**LORA, "quantization": "8bit"}),
    ("bart", {"optimizer": "sgd"}),
    ("bert", {"amp": "fp16", "batch_size": 8}),
    ("gemma2", {"load_dtype": "bf16", "lora": True}),
    ("qwen3_moe", {"amp": "bf16"}),
    ("mamba", {}),
]


@pytest.mark.parametrize(
    ("kind", "settings"), [*EVERYDAY, *(pytest.param(*case, marks=pytest.mark.slow) for case in MORE)], ids=str
)
@pytest.mark.skipif(torch.cuda.is_available(), reason="the parity suite makes this comparison on a GPU")
def test_is_within_five_percent_of_the_real_step(kind, settings):
    recipe = ds.Recipe(f"tiny:{kind}", **settings)
    trace, estimated = ds.run(recipe), ds.estimate(recipe)
    assert (trace.error, estimated.method) == (None, "estimated")
    assert estimated.peak_bytes == pytest.approx(trace.memory.peak_bytes, rel=0.05)
    for part in ("weights", "gradients", "optimizer", "activations"):
        real = getattr(trace.memory, part)
        slack = 0.05 * sum(real.values())
        found = getattr(estimated, part)
        assert all(abs(found.get(dtype, 0) - real.get(dtype, 0)) <= slack for dtype in found | real), part


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.skipif(torch.cuda.is_available(), reason="the parity suite makes this comparison on a GPU")
def test_is_within_five_percent_on_a_real_checkpoint():
    recipe = ds.Recipe("HuggingFaceTB/SmolLM2-135M", **LORA, seq_len=64)
    assert ds.estimate(recipe).peak_bytes == pytest.approx(ds.run(recipe).memory.peak_bytes, rel=0.05)


def test_a_miniature_that_would_crash_gets_its_full_size_memory(mistral_7b):
    memory = ds.estimate(UNSCALE.replace(model=mistral_7b, hardware="T4", miniature=True))
    copies = 2 * 32000 * 4096
    assert memory.weights["fp16"] == 2 * (7_241_732_096 + copies)
    assert memory.gradients["fp16"] == 2 * copies
    assert memory.peak_bytes > 15 * GIB
    assert "leaves out" in memory.notes[0]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_7b_step_takes_under_a_gigabyte(mistral_7b):
    script = (
        "import sys, pathlib, dtypescope as ds\n"
        "for settings in [{'steps': 2}, {'lora': True, 'quantization': '4bit'}]:\n"
        "    assert ds.estimate(ds.Recipe(sys.argv[1], seq_len=2048, **settings)).method == 'estimated'\n"
        "print(pathlib.Path('/proc/self/status').read_text().split('VmHWM:')[1].split()[0])"
    )
    done = subprocess.run([sys.executable, "-c", script, mistral_7b], capture_output=True, text=True, check=True)
    assert int(done.stdout) * 1024 < 10**9


def test_a_step_that_needs_values_gives_the_known_part():
    def loss(model, batch):
        output = model(batch)
        return output[output > 0].sum()

    model = ds.CustomModel(lambda dtype: nn.Linear(64, 64, bias=False, dtype=dtype), torch.ones(2, 64), loss)
    memory = ds.estimate(ds.Recipe(model))
    size = 64 * 64 * 4
    assert (memory.method, memory.weights, memory.gradients) == ("partial", {"fp32": size}, {"fp32": size})
    assert memory.peak_bytes == pytest.approx(4 * size, abs=8)
    assert "lower bound" in memory.notes[0]


def test_leaves_the_random_state_alone():
    before = torch.get_rng_state()
    ds.estimate(ds.Recipe("tiny:gpt2", lora=True))
    assert torch.equal(torch.get_rng_state(), before)


def test_bad_input_is_refused_as_a_run_would_refuse_it():
    with pytest.raises(RecipeError, match="needs a Recipe"):
        ds.estimate({"model": "tiny:mistral"})
    with pytest.raises(RecipeError, match="lm_head"):
        ds.estimate(ds.Recipe(lora=True, modules_to_save=["lm_haed"]))
