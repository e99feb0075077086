"""The fused norm: `Function.apply` hides a weight from an engine that follows it by `__torch_function__`.

Both halves are stand-ins, as ColossalAI's Gemini and flash-attn's RMSNorm kernel need CUDA.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn

from dtypescope.incidents.models import random_tokens, small_lm
from dtypescope.recipe import CustomModel, Recipe


class TrackedParameter(nn.Parameter):
    """Like Gemini's, it notices each op that uses it, and expects a gradient once backward reaches that op."""

    expects_gradient = False

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = nn.Parameter.__torch_function__(func, types, args, kwargs or {})
        if type(result) is torch.Tensor and result.grad_fn is not None:
            for weight in (*args, *(kwargs or {}).values()):
                if isinstance(weight, cls):
                    result.grad_fn.register_prehook(weight.expect_gradient)
        return result

    def expect_gradient(self, _: object) -> None:
        self.expects_gradient = True


def track_like_gemini(model: nn.Module) -> None:
    """Make the trainable weights `TrackedParameter`s, which refuse a gradient that they didn't expect."""
    for name, weight in model.named_parameters():
        if weight.requires_grad and not isinstance(weight, TrackedParameter):
            weight.register_post_accumulate_grad_hook(functools.partial(_reduce, name))
            weight.__class__ = TrackedParameter


def _reduce(name: str, weight: Any) -> None:
    if not weight.expects_gradient:
        raise RuntimeError(f"Parameter `{name}` failed at the gradient reduction.")
    weight.expects_gradient = False


class FusedRMSNorm(torch.autograd.Function):
    """One autograd node with a hand-written backward, which is all that autograd sees of a fused kernel."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        scale = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)
        ctx.save_for_backward(x * scale, scale, weight)
        return (x * scale * weight).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        normed, scale, weight = ctx.saved_tensors
        inner = grad * weight
        grad_x = scale * (inner - normed * (inner * normed).mean(-1, keepdim=True))
        return grad_x, (grad * normed).flatten(0, -2).sum(0), None


class FusedNorm(nn.Module):
    def __init__(self, plain: Any) -> None:
        super().__init__()
        self.weight, self.eps = plain.weight, plain.variance_epsilon

    def forward(self, x: torch.Tensor) -> Any:
        return FusedRMSNorm.apply(x, self.weight, self.eps)  # type: ignore[no-untyped-call]


def recipe() -> Recipe:
    return Recipe(CustomModel(llama_with_fused_norms, random_tokens()))


def llama_with_fused_norms(dtype: torch.dtype) -> Any:
    model = small_lm("llama", dtype)
    for name, module in list(model.named_modules()):
        if name.endswith("norm"):
            model.set_submodule(name, FusedNorm(module))
    track_like_gemini(model)
    return model
