"""The engine rules that need no second process."""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from unittest import mock

import pytest
import torch
from torch import nn

import dtypescope as ds
from dtypescope.data import Environment, Facts
from dtypescope.diagnose import diagnose
from tests.distributed.models import Net, batch

ZEROPP = ds.Recipe(engine="zero3", zero_quantized="weights", load_dtype="bf16", amp="bf16")


def predicted(recipe, version):
    environment = Environment(versions={"deepspeed": version} if version else {})
    return diagnose(Facts(recipe=recipe, environment=environment))


@pytest.mark.parametrize(
    ("quantized", "version", "severity"),
    [
        ("weights", "0.12.6", "error"),
        ("weights", "0.19.5+abc123", "error"),
        ("weights", "0.19.6", "info"),
        ("weights", "0.20.3", "info"),
        ("weights", None, "warning"),
        ("nontrainable", "0.19.5", "error"),
        ("nontrainable", "0.20.3", "warning"),
    ],
)
def test_quantised_weights_in_bf16_are_explained_from_the_config_and_version(quantized, version, severity):
    (finding,) = predicted(ZEROPP.replace(zero_quantized=quantized), version)
    assert (finding.rule, finding.severity) == ("zero-quantised-weights-bf16", severity)
    assert "BFloat16 against Half" in finding.message
    assert "zero_quantized" in finding.fix


@pytest.mark.parametrize(
    "change", [{"zero_quantized": "off"}, {"engine": "zero2"}, {"amp": "fp16"}, {"amp": "off", "load_dtype": "fp32"}]
)
def test_other_deepspeed_configs_are_quiet(change):
    assert predicted(ZEROPP.replace(**change), "0.19.5") == ()


class FusedScale(torch.autograd.Function):
    """Like a compiled kernel, it reads the weight's memory and calls no Python hook."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        with torch._C.DisableTorchFunctionSubclass():
            return x * weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        with torch._C.DisableTorchFunctionSubclass():
            return gradient * weight, (gradient * x).sum_to_size(weight.shape)


class Mark(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class Followed(nn.Parameter):
    """Like ColoParameter, it passes itself through a Function of its own before each op."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            if torch.is_grad_enabled() and not func.__name__.startswith("_") and func.__name__ != "register_hook":
                args = [Mark.apply(arg) if isinstance(arg, cls) else arg for arg in args]
            return func(*args, **(kwargs or {}))


def wrapped(model, kind):
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            module._parameters[name] = kind(weight.data)
    return model


def with_fused_norms(prepare=lambda weight: weight):
    model = Net()
    for block in model.blocks:
        block.norm.forward = lambda x, norm=block.norm: torch.add(FusedScale.apply(x, prepare(norm.weight)), norm.bias)
    return model


def findings(model, inputs=None):
    with ds.trace(model) as trace:
        model(batch(0, 0) if inputs is None else inputs).sum().backward()
    assert not trace.truncated, trace.notes
    return trace.findings


NORMS = ("blocks.0.norm.weight", "blocks.1.norm.weight", "FusedScale")


def test_every_wrapped_parameter_that_a_function_takes_is_named_with_the_function():
    (finding,) = findings(wrapped(with_fused_norms(), Followed))
    assert (finding.rule, finding.where) == ("parameter-bypasses-wrapper", NORMS)
    assert "test_rules.py" in finding.source


def test_a_frozen_weight_in_a_convolutional_model_is_named_too():
    model = wrapped(nn.Sequential(nn.Conv1d(2, 4, 1), nn.PReLU()), Followed)
    model[1].weight.requires_grad = False
    model[1].forward = lambda x: FusedScale.apply(x, model[1].weight)
    assert [finding.where for finding in findings(model, torch.ones(1, 2, 3))] == [("1.weight", "FusedScale")]


class Tagged(nn.Parameter):
    pass


@pytest.mark.parametrize(
    "build",
    [
        with_fused_norms,
        lambda: wrapped(with_fused_norms(), Tagged),
        lambda: wrapped(Net(), Followed),
        lambda: wrapped(with_fused_norms(lambda weight: weight.contiguous()), Followed),
    ],
    ids=["plain parameters", "a subclass with no hook", "no fused kernel", "the hook saw the weight first"],
)
def test_look_alikes_are_quiet(build):
    assert findings(build()) == []


@pytest.mark.slow
def test_colossalais_real_parameter_class():
    """Its `tensor` package is imported alone, as the rest needs the old torch that it pins. Gemini isn't run."""
    spec = importlib.util.find_spec("colossalai")
    assert spec, "pip install --no-deps --no-build-isolation colossalai==0.5.0"
    packages = {name: ModuleType(name) for name in ("colossalai", "colossalai.tensor")}
    for name, package in packages.items():
        package.__path__ = [str(Path(spec.origin).parents[1].joinpath(*name.split(".")))]
    with mock.patch.dict(sys.modules, packages):
        from colossalai.tensor.colo_parameter import ColoParameter
        from colossalai.tensor.param_op_hook import ColoParamOpHookManager

    hook = mock.Mock(rewrite_op=lambda func: func)
    model, unfused = wrapped(with_fused_norms(), ColoParameter), wrapped(Net(), ColoParameter)
    with ColoParamOpHookManager.use_hooks(hook):
        (finding,) = findings(model)
        seen = {id(weight) for call in hook.pre_forward.call_args_list for weight in call.args[0]}
        assert findings(unfused) == []
    missed = [name for name, weight in model.named_parameters() if id(weight) not in seen]
    assert finding.where == (*missed, "FusedScale") == NORMS
    assert "ColoParameter" in finding.title
