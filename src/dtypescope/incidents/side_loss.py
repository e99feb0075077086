"""The cast that was blamed: a loss made inside a reentrant checkpoint has no graph."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from dtypescope.incidents.models import random_tokens, small_lm
from dtypescope.recipe import CustomModel, Recipe


def recipe() -> Recipe:
    model = CustomModel(qwen2_with_side_loss, random_tokens(), _side_loss)
    return Recipe(
        model, load_dtype="bf16", lora=True, lora_targets=("up_proj",), checkpointing="reentrant", hardware="A100"
    )


def qwen2_with_side_loss(dtype: torch.dtype) -> Any:
    model = small_lm("qwen2", dtype)
    model.enable_input_require_grads()  # as training frameworks do for LoRA under checkpointing
    for layer in model.model.layers:
        layer.mlp.register_forward_hook(_keep_penalty)
    return model


def _keep_penalty(mlp: nn.Module, inputs: object, output: torch.Tensor) -> None:
    mlp.penalty = output.float().abs().mean()


def _side_loss(model: Any, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    model(batch["input_ids"])
    return torch.stack([layer.mlp.penalty for layer in model.model.layers]).sum()
