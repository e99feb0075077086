"""ZeRO++ in bf16: a weight comes back from a quantised gather as fp16, whatever it was before.

This is a one-process stand-in, as DeepSpeed's quantiser kernel needs CUDA.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from dtypescope.incidents.models import random_tokens, small_lm
from dtypescope.recipe import CustomModel, Recipe


def gather_like_zeropp(model: nn.Module, *, cast_back: bool = False) -> None:
    """Send each frozen linear weight through int8 just before it is used. `cast_back` is DeepSpeed's later fix."""
    at_rest = {module: module.weight.dtype for module in model.modules() if isinstance(module, nn.Linear)}

    def gather(linear: Any, inputs: object) -> None:
        if not linear.weight.requires_grad:
            step = linear.weight.abs().amax(1, keepdim=True).clamp(min=0.01).half() / 127
            sent = (linear.weight.half() / step).round().clamp(-127, 127).to(torch.int8)
            received = sent.half() * step  # the kernel writes fp16, and nothing else
            linear.weight.data = received.to(at_rest[linear]) if cast_back else received

    def release(linear: Any, inputs: object, output: object) -> None:
        if not linear.weight.requires_grad:
            linear.weight.data = linear.weight.to(at_rest[linear])

    for linear in at_rest:
        linear.register_forward_pre_hook(gather)
        linear.register_forward_hook(release, always_call=True)


def recipe() -> Recipe:
    return Recipe(
        CustomModel(llama_with_quantised_gather, random_tokens()), load_dtype="bf16", lora=True, hardware="A100"
    )


def llama_with_quantised_gather(dtype: torch.dtype) -> Any:
    model = small_lm("llama", dtype)
    gather_like_zeropp(model)
    return model
