"""Custom autograd Functions are seen however they are called."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointFunction

import dtypescope as ds
from tests.record.helpers import footprint, run_both_ways


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


class Inherited(Double):
    pass


class WithSetup(Double):
    @staticmethod
    def forward(x, factor=2):
        return x * factor

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return grad * 2, None


class Nested(Double):
    inner = Double.apply

    @staticmethod
    def forward(ctx, x):
        return Nested.inner(x)


class Broken(Double):
    @staticmethod
    def forward(ctx, x):
        raise ValueError("no kernel")


def facts(trace):
    ops = [(op.name, op.phase, op.inputs, op.grad_enabled, op.region, op.forward) for op in trace.ops]
    regions = [(one.kind, one.detail, one.inputs, one.first_op, one.end_op, one.repeats) for one in trace.regions]
    return ops, regions, trace.error and trace.error.message


@pytest.mark.parametrize("function", [Double, Inherited, WithSetup, Nested, Broken, CheckpointFunction])
def test_an_alias_of_apply_is_recorded_like_apply(function):
    alias, attributes = function.apply, dict(vars(function))
    leading = (torch.sin, False) if function is CheckpointFunction else ()

    def traced(find_apply):
        def build():
            model, x = nn.Linear(2, 2), torch.randn(2)
            return model, lambda: find_apply()(*leading, find_apply()(*leading, model(x))).sum().backward()

        return run_both_ways(build)[1]

    before = footprint(nn.Identity())[0]
    direct, aliased = traced(lambda: function.apply), traced(lambda: alias)
    assert ("reentrant" if leading else function.__name__) in [region.detail for region in direct.regions]
    assert facts(aliased) == facts(direct)
    assert (dict(vars(function)), footprint(nn.Identity())[0]) == (attributes, before)


def test_an_alias_made_inside_a_trace_works_after_it():
    with ds.trace(nn.Linear(2, 2)):
        alias = Double.apply
    model = nn.Linear(2, 2)
    with ds.trace(model) as trace:
        alias(model(torch.ones(2))).sum().backward()
    assert [region.detail for region in trace.regions if region.kind == "function"] == ["Double"]
    assert alias(torch.ones(1)).item() == 2
