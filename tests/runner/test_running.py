import math

import pytest
import torch
import transformers
from torch import nn

import dtypescope as ds
from dtypescope import runner
from tests.runner.helpers import SAVED, UNSCALE, bits, faults


def trainable(trace):
    return [name for name, param in trace.params.items() if param.trainable]


def count(trace, kind):
    return sum(event.kind == kind for event in trace.events)


def test_the_default_is_a_healthy_miniature_that_says_how_it_was_obtained():
    trace = ds.run(ds.Recipe())
    assert (trace.recipe, trace.error, faults(trace)) == (ds.Recipe(), None, [])
    assert trace.losses == [pytest.approx(math.log(256), rel=0.05)]
    assert (trace.environment.miniature, trace.environment.emulated) == (True, not torch.cuda.is_available())
    assert any("trained weights" in note for note in trace.notes)


def test_a_failed_step_is_a_result():
    trace = ds.run(UNSCALE)
    assert (trace.error.type, trace.error.message) == ("ValueError", "Attempting to unscale FP16 gradients.")
    assert [name.split(".")[-4] for name in trace.findings[0].where] == list(SAVED)
    assert faults(ds.run(UNSCALE, upcast_trainable=True)) == []


@pytest.mark.slow
@pytest.mark.hub
def test_the_unscale_error_and_its_fix_on_smollm2():
    recipe = UNSCALE.replace(model="HuggingFaceTB/SmolLM2-135M", seq_len=16)
    with runner.Session() as session:
        assert faults(session.run(recipe.replace(modules_to_save=()))) == []
        broken = session.run(recipe)
        passing = session.run(recipe.replace(upcast_trainable=True))
        tied = session.run(recipe.replace(upcast_trainable=True, keep_tied=True))
    assert "unscale FP16" in broken.error.message
    assert len(broken.findings[0].where) == 2
    assert (passing.error, count(passing, "update")) == (None, 1)
    assert faults(tied) == []
    assert tied.losses[0] < 5  # real text through the real tokenizer


@pytest.mark.parametrize(
    ("model", "settings", "kind"),
    [
        ("tiny:gpt2", {}, "LMHeadModel"),
        ("tiny:t5", {}, "ForConditionalGeneration"),
        ("tiny:bert", {}, "ForSequenceClassification"),
        ("tiny:llama", {"task": "classification", "batch_size": 2}, "ForSequenceClassification"),
        (
            "tiny:bart",
            {"task": "classification", "modules_to_save": ["classification_head"]},
            "ForSequenceClassification",
        ),
    ],
)
@pytest.mark.parametrize("lora", [False, True])
def test_each_task_is_told_from_the_config(model, settings, kind, lora):
    trace = ds.run(model, lora=lora, amp="fp16", **settings)
    assert any(name.endswith(kind) for name in trace.modules.values())
    assert (trace.error, faults(trace)) == (None, [])


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize(
    "model", ["google/flan-t5-small", "distilbert/distilgpt2", "distilbert/distilbert-base-uncased"]
)
def test_real_checkpoints_of_each_task(model):
    trace = ds.run(model, lora=True, seq_len=16)
    assert (trace.error, faults(trace), trace.environment.miniature) == (None, [], False)
    assert not any("random tokens" in note for note in trace.notes)


@pytest.mark.parametrize("optimizer", ["adamw", "adamw-fused", "adamw-8bit", "adafactor", "sgd"])
def test_each_optimizer_lowers_the_loss(optimizer):
    trace = ds.run(optimizer=optimizer, steps=2, lr=1e-2, seq_len=8)
    assert trace.losses[1] < trace.losses[0]
    assert (count(trace, "update"), faults(trace)) == (2, [])


@pytest.mark.parametrize(("quantization", "dtype"), [("4bit", "uint8"), ("8bit", "int8")])
def test_quantised_lora(quantization, dtype):
    trace = ds.run(quantization=quantization, lora=True, load_dtype="fp16", amp="fp16", checkpointing="reentrant")
    assert trace.params["base_model.model.model.layers.0.mlp.up_proj.weight"].dtype == dtype
    assert (trace.error, faults(trace)) == (None, [])


def test_lora_settings():
    trace = ds.run(lora=True, lora_rank=2, lora_targets=["up_proj"], load_dtype="bf16", upcast_adapters=False)
    adapters = [trace.params[name] for name in trainable(trace)]
    assert {(min(p.shape), p.dtype, p.name.split(".")[-4]) for p in adapters} == {(2, "bf16", "up_proj")}


@pytest.mark.parametrize("model", ["tiny:mixtral", "tiny:mamba", "tiny:phimoe"])
def test_lora_finds_targets_where_peft_has_none(model):
    assert faults(ds.run(model, lora=True, seq_len=4)) == []


def test_the_heads_that_peft_lists_for_other_architectures_are_accepted():
    trace = ds.run("tiny:bert", lora=True, modules_to_save=["classifier", "score"])
    assert any("classifier" in name for name in trainable(trace))


def test_auto_is_the_checkpoints_dtype(checkpoint, tmp_path):
    transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.bfloat16).save_pretrained(tmp_path)
    for miniature in (False, True):
        trace = ds.run(ds.Recipe(tmp_path, load_dtype="auto", miniature=miniature))
        assert {param.dtype for param in trace.params.values()} == {"bf16"}


def test_a_miniature_loads_like_a_checkpoint():
    assert {buffer.dtype for buffer in ds.run(load_dtype="bf16").buffers.values()} == {"fp32"}
    params = ds.run("tiny:t5", load_dtype="fp16", lora=True).params
    assert {name.split(".")[-2] for name, p in params.items() if p.dtype == "fp32" and not p.trainable} == {"wo"}


def test_text_goes_through_the_tokenizer_and_is_never_saved(tied_checkpoint, checkpoint):
    built_in, own = ds.run(tied_checkpoint), ds.run(tied_checkpoint, text=["secret words"], batch_size=3, seq_len=5)
    assert built_in.losses != own.losses
    assert (3, 5) in {operand.shape for operand in own.calls[0].inputs}
    assert "secret" not in own.to_json()
    assert any("text wasn't used" in note for note in ds.run(checkpoint, text="secret").notes)


@pytest.mark.parametrize(
    ("model", "saved"),
    [
        ("tiny:gemma", SAVED),
        ("tiny:gemma", ["lm_head"]),
        ("tiny:gpt2", ["wte"]),
        ("tiny:gpt2", ["wte", "lm_head"]),
        ("tiny:t5", ["shared", "lm_head"]),
    ],
)
def test_keep_tied_leaves_one_trainable_embedding(model, saved):
    recipe = ds.Recipe(model, lora=True, modules_to_save=saved)
    assert faults(ds.run(recipe)) == ["tied-weights-untied"]
    trace = ds.run(recipe, keep_tied=True)
    assert faults(trace) == []
    assert [trace.params[name].grad for name in trainable(trace) if "lora_" not in name] == ["ok"]


def amplified(loss):
    return ds.CustomModel(lambda dtype: nn.Linear(2, 1, dtype=dtype), torch.ones(1, 2), lambda m, x: loss(m(x).sum()))


def test_goes_on_to_the_first_real_update_and_says_so():
    said = []
    trace = ds.run(amplified(lambda y: y * 4), amp="fp16", progress=said.append)
    assert (count(trace, "skip"), count(trace, "update"), faults(trace)) == (3, 1, [])
    assert any("skipped 3 updates" in note and "8192" in note for note in trace.notes)
    assert said[-1] == "Running step 1 of 1 (loss scale lowered to 8192)"


@pytest.mark.parametrize(
    ("loss", "skips", "reason"), [(lambda y: y * math.nan, 2, "loss itself"), (lambda y: y * 1e9, 20, "any loss scale")]
)
def test_gives_up_within_a_bound(loss, skips, reason):
    trace = ds.run(amplified(loss), amp="fp16")
    assert (count(trace, "skip"), count(trace, "update"), trace.healthy) == (skips, 0, False)
    assert any(reason in note for note in trace.notes)


def test_the_seed_alone_decides_and_the_callers_state_is_kept(capfd):
    recipe = ds.Recipe("tiny:gpt2", lora=True, seq_len=8)
    first = ds.run(recipe)
    torch.manual_seed(123)
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu", dtype=torch.bfloat16):
        assert bits(ds.run(recipe)) == bits(first)
        assert torch.is_autocast_enabled("cpu")
    assert ds.run(recipe, seed=1).losses != first.losses
    assert torch.equal(torch.get_rng_state(), state)
    assert capfd.readouterr() == ("", "")


def test_a_miniature_of_a_large_model_carries_its_full_size_memory(mistral_7b):
    trace = ds.run(UNSCALE, model=mistral_7b, miniature=True, hardware="T4")
    assert faults(trace) == ["fp16-params-with-grad-scaler", "does-not-fit"]
    assert trace.memory.peak_bytes < 2**22 < 2**33 < trace.full_size_memory.peak_bytes


@pytest.mark.parametrize("model", ["tiny:mistral", "tiny:t5", "tiny:bert", "tiny:gpt2"])
def test_every_offered_module_can_be_saved(model):
    choices = runner.module_choices(ds.Recipe(model))
    trace = ds.run(model, lora=True, modules_to_save=choices, seq_len=8)
    assert trace.error is None
    assert all(any(f"{choice}.modules_to_save" in name for name in trainable(trace)) for choice in choices)


def test_a_nan_in_forward_that_doesnt_recur_isnt_credited_to_the_loss_scale():
    factors = iter([math.nan])

    def loss(model, batch):
        return model(batch).float().mean() * next(factors, 1e-3)

    trace = ds.run(ds.CustomModel(lambda dtype: nn.Linear(2, 1), torch.ones(1, 2), loss), amp="fp16")
    (note,) = (note for note in trace.notes if "skipped" in note)
    assert "in 1 the loss itself wasn't finite" in note
    assert "lowered" not in note
