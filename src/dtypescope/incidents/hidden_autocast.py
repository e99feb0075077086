"""The autocast nobody wrote: accelerate's autocast undoes an attention function's upcast, and fp16 overflows."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState, PartialState

from dtypescope.incidents.models import random_tokens, small_lm
from dtypescope.recipe import CustomModel, Recipe

_OUTLIER = 600.0  # squared and divided by the root of the head size, it passes 65504


def recipe() -> Recipe:
    return Recipe(CustomModel(starcoder_under_accelerate, random_tokens(), _accelerated_loss), lora=True, hardware="T4")


def starcoder_under_accelerate(dtype: torch.dtype) -> Any:
    transformers.AttentionInterface.register("upcast_baddbmm", _upcast_attention)
    model = small_lm("gpt_bigcode", dtype, attn_implementation="upcast_baddbmm")
    # Trained models grow a few huge channels. Random weights have none, so one is planted in a query and the key.
    projection, channels = model.transformer.h[1].attn.c_attn, [0, model.config.hidden_size]
    projection.weight.data[channels], projection.bias.data[channels] = 0.0, _OUTLIER
    return model


def _upcast_attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: object, **_: object
) -> tuple[torch.Tensor, None]:
    batch, heads, length, size = query.shape
    queries, keys = query.flatten(1, 2).float(), key[:, 0].mT.float()  # all heads share one key
    scores = torch.baddbmm(queries.new_zeros(1), queries, keys, alpha=size**-0.5)
    future = torch.ones(length, length, dtype=torch.bool, device=query.device).triu(1).repeat(heads, 1)
    mixed = scores.masked_fill(future, -torch.inf).softmax(-1).to(value.dtype) @ value[:, 0]
    return mixed.view(batch, heads, length, size).transpose(1, 2).contiguous(), None


def _accelerated_loss(model: Any, batch: dict[str, torch.Tensor]) -> Any:
    with _fresh_accelerate_state(), Accelerator(mixed_precision="fp16").autocast():
        return model(**batch).loss


@contextmanager
def _fresh_accelerate_state() -> Iterator[None]:
    """accelerate keeps one precision per process, and the user's own must survive this preset."""
    with ExitStack() as stack:
        for state in (AcceleratorState, GradientState, PartialState):
            stack.enter_context(patch.dict(state._shared_state, clear=True))
        yield
