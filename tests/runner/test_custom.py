import copy
import dataclasses

import pytest
import torch
import transformers
from torch import nn

import dtypescope as ds
from dtypescope import runner
from tests.runner.helpers import BATCH, REGRESSOR, Regressor, bits, build_regressor, faults


def mean_square(model, batch):
    return model(batch).float().square().mean()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, []),
        ({"amp": "fp16", "checkpointing": "reentrant"}, []),
        ({"load_dtype": "fp16", "amp": "fp16"}, ["fp16-params-with-grad-scaler"]),
        ({"load_dtype": "fp16", "amp": "fp16", "upcast_trainable": True}, []),
        ({"load_dtype": "fp16", "amp": "fp16", "lora": True}, []),
        (
            {"load_dtype": "fp16", "amp": "fp16", "lora": True, "modules_to_save": ["head"]},
            ["fp16-params-with-grad-scaler"],
        ),
        ({"lora": True, "lora_targets": ["up"], "checkpointing": "reentrant"}, ["reentrant-checkpoint-no-input-grad"]),
        ({"lora": True, "quantization": "4bit"}, []),
        ({"lora": True, "quantization": "8bit"}, []),
    ],
    ids=str,
)
def test_gets_the_same_toggles(settings, expected):
    assert faults(ds.run(REGRESSOR, **settings)) == expected


def test_the_repeated_blocks_are_checkpointed_and_keep_their_names():
    plain, trace = ds.run(REGRESSOR), ds.run(REGRESSOR, checkpointing="non-reentrant")
    assert {call.module.split(".")[1] for call in trace.calls if call.phase == "recompute"} == {"0", "1"}
    assert {name: p.grad_norm for name, p in trace.params.items()} == {n: p.grad_norm for n, p in plain.params.items()}


def test_toggles_leave_the_batch_alone_and_equal_a_fresh_run():
    before, recipe = copy.deepcopy(BATCH), ds.Recipe(REGRESSOR, lora=True)
    with runner.Session() as session:
        session.run(recipe.replace(load_dtype="fp16"))
        assert session.module_choices(recipe) == ("stem", "head")
        assert bits(session.run(recipe)) == bits(ds.run(recipe))
    torch.testing.assert_close(BATCH, before, rtol=0, atol=0)


@dataclasses.dataclass
class Pair:
    x: torch.Tensor
    y: torch.Tensor


@pytest.mark.parametrize("batch", [Pair(**BATCH), transformers.BatchEncoding(BATCH)])
def test_a_batch_keeps_its_attributes(batch):
    model = ds.CustomModel(build_regressor, batch, lambda model, batch: model(batch.x, batch.y))
    assert ds.run(model, load_dtype="bf16").error is None


def test_a_tuple_is_spread_over_the_arguments():
    assert ds.run(ds.CustomModel(build_regressor, tuple(BATCH.values()))).losses == ds.run(REGRESSOR).losses


def test_lora_on_convolutions_and_attention():
    def convolutions(dtype):
        return nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Conv2d(4, 2, 3)).to(dtype)

    def attention(dtype):
        return nn.TransformerEncoderLayer(8, 2, 16, dtype=dtype)

    for build, shape in [(convolutions, (2, 1, 6, 6)), (attention, (3, 2, 8))]:
        batch = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        trace = ds.run(ds.CustomModel(build, batch, mean_square), lora=True, amp="fp16")
        assert faults(trace) == []
        assert {"lora_" in name for name, param in trace.params.items() if param.trainable} == {True}


def test_an_exception_in_the_users_loss_is_a_result():
    trace = ds.run(ds.CustomModel(build_regressor, BATCH, lambda model, batch: batch["z"]))
    assert (trace.error.type, faults(trace)) == ("KeyError", ["unexplained-error"])


def test_a_function_that_ignores_the_dtype_is_pointed_out():
    trace = ds.run(ds.CustomModel(lambda dtype: Regressor(), BATCH), load_dtype="fp16")
    assert any("ignored its dtype" in note for note in trace.notes)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda dtype: None, "returned a NoneType"),
        (lambda: Regressor(), "couldn't be built"),
        (lambda dtype: nn.Linear(8, 2), "no one-element loss"),
        (lambda dtype: nn.Linear(8, 2).requires_grad_(False), "no trainable parameter"),
    ],
)
def test_bad_functions(build, words):
    with pytest.raises(ds.DtypescopeError, match=words):
        ds.run(ds.CustomModel(build, BATCH["x"]))


def test_a_model_that_the_user_keeps_isnt_trained():
    mine = Regressor()
    before = copy.deepcopy(mine.state_dict())
    with pytest.raises(ds.DtypescopeError, match=r"copy.deepcopy\(mine\)"):
        ds.run(ds.CustomModel(lambda dtype: mine, BATCH), lora=True)
    assert ds.run(ds.CustomModel(lambda dtype: copy.deepcopy(mine).to(dtype), BATCH)).healthy
    torch.testing.assert_close(mine.state_dict(), before, rtol=0, atol=0)


def test_its_trace_saves_and_opens(tmp_path):
    loaded = ds.load(ds.run(REGRESSOR, amp="bf16").save(tmp_path / "trace.json"))
    assert (loaded.recipe.model, loaded.recipe.amp) == ("custom:build_regressor", "bf16")
    with pytest.raises(ds.DtypescopeError, match="CustomModel"):
        ds.run(loaded.recipe)
