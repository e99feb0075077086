"""Emulated traces and estimates against real CUDA: `pytest -m gpu tests/gpu`. Nothing is downloaded.

The emulated side runs in a child process that can't see the GPU, as on a laptop. Without a GPU, a slow test takes
the same path with the emulation on both sides, which checks this file and proves nothing about CUDA.
"""

import dataclasses
import json
import os
import subprocess
import sys

import pytest
import torch

import dtypescope as ds

SAVED = {"lora": True, "load_dtype": "fp16", "amp": "fp16", "modules_to_save": ("embed_tokens", "lm_head")}
RECIPES = {
    "fp32": ds.Recipe(),
    "fp16 autocast": ds.Recipe(amp="fp16"),
    "bf16 autocast": ds.Recipe(amp="bf16"),
    "unscale fp16": ds.Recipe(**SAVED),
    "its fix": ds.Recipe(**SAVED, upcast_trainable=True),
    "unscale bf16": ds.Recipe(load_dtype="bf16", amp="fp16"),
    "adam in fp16": ds.Recipe(load_dtype="fp16"),
    "reentrant": ds.Recipe(amp="fp16", lora=True, checkpointing="reentrant"),
    "non-reentrant": ds.Recipe(amp="fp16", checkpointing="non-reentrant"),
    "layer norms": ds.Recipe("tiny:gpt_neox", amp="fp16"),
    "mixed layer norm": ds.Recipe(
        "tiny:gpt_neox", load_dtype="fp16", lora=True, modules_to_save=("final_layer_norm",), upcast_trainable=True
    ),
    "seq2seq": ds.Recipe("tiny:t5", amp="fp16"),
    "encoder": ds.Recipe("tiny:bert", amp="fp16"),
}
# The memory of dropout depends on the device's kernels, and these models have none.
WITHOUT_DROPOUT = ["fp32", "fp16 autocast", "its fix", "reentrant", "non-reentrant", "layer norms"]
NOT_THE_MODELS = ("bf16-on-unsupported-gpu", "does-not-fit")


def outline(trace):
    """What must not depend on the device. Kernels differ, so dtypes are compared at the modules' edges."""
    calls = [
        (call.module, call.phase, [tensor.dtype for tensor in call.outputs])
        for call in trace.calls
        if call.finished and trace.events and call.first_op < trace.events[0].first_op
    ]
    outlined = {
        "error": trace.error and (trace.error.type, trace.error.message.partition(" (as on CUDA")[0]),
        "calls": calls,
        "params": {name: (param.dtype, param.grad_dtype, param.trainable) for name, param in trace.params.items()},
        "gradients": {name: param.grad in ("ok", "zero") for name, param in trace.params.items()},
        "findings": [f.rule for f in trace.findings if f.severity != "info" and f.rule not in NOT_THE_MODELS],
    }
    return json.loads(json.dumps(outlined))


def emulate_in_child(names, folder):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, __file__, str(folder), *names], env=environment, check=True)
    return folder


def check_trace(name, folder):
    emulated, here = ds.load(folder / f"{name}.json"), ds.run(RECIPES[name])
    assert emulated.environment.emulated
    assert here.environment.device == ("cuda" if torch.cuda.is_available() else "cpu")
    assert outline(emulated) == outline(here)
    if name in WITHOUT_DROPOUT:
        assert emulated.losses[0] == pytest.approx(here.losses[0], rel=0.01)


def check_estimate(name):
    estimated, measured = ds.estimate(RECIPES[name]), ds.run(RECIPES[name]).memory
    assert (estimated.weights, estimated.gradients) == (measured.weights, measured.gradients)
    assert estimated.peak_bytes == pytest.approx(measured.peak_bytes, rel=0.05), dataclasses.asdict(measured)


@pytest.fixture(scope="module")
def emulated_traces(tmp_path_factory):
    return emulate_in_child(RECIPES, tmp_path_factory.mktemp("emulated"))


@pytest.mark.gpu
@pytest.mark.parametrize("name", RECIPES)
def test_the_emulated_trace_matches_cuda(name, emulated_traces):
    check_trace(name, emulated_traces)


@pytest.mark.gpu
@pytest.mark.parametrize("name", WITHOUT_DROPOUT)
def test_the_estimate_matches_cuda(name):
    check_estimate(name)


@pytest.mark.gpu
def test_the_gpu_is_detected_and_a_named_card_lends_its_limits():
    from dtypescope import emulate

    real, named = emulate.resolve("auto"), emulate.resolve("T4")
    assert real.card.memory_bytes == torch.cuda.get_device_properties(real.device).total_memory
    assert real.card.native_bf16 == (torch.cuda.get_device_capability()[0] >= 8)
    assert (named.device, named.emulated, named.card.name) == (real.device, False, "T4")


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the real comparison runs instead")
def test_the_comparison_itself(emulated_traces):
    for name in RECIPES:
        check_trace(name, emulated_traces)
    for name in WITHOUT_DROPOUT:
        check_estimate(name)
    cpu_rules = ds.run(RECIPES["unscale bf16"].replace(hardware="cpu"))
    assert outline(cpu_rules) != outline(ds.load(emulated_traces / "unscale bf16.json"))


if __name__ == "__main__":
    for chosen in sys.argv[2:]:
        ds.run(RECIPES[chosen]).save(f"{sys.argv[1]}/{chosen}.json")
