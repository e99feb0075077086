"""Real transformers architectures, small enough to train in a blink, and a batch for them."""

from __future__ import annotations

from typing import Any

import torch
import transformers

_VOCABULARY = 256
_SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3, "num_attention_heads": 4}


def small_lm(model_type: str, dtype: torch.dtype = torch.float32, **settings: Any) -> Any:
    """A three-layer causal LM on the CPU, with the same random weights each time. `settings` go to its config."""
    small = {**_SIZES, "num_key_value_heads": 2, "vocab_size": _VOCABULARY, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(model_type, **{**small, "use_cache": False, **settings})
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).train()


def random_tokens(rows: int = 2, device: torch.device | str = "cpu") -> dict[str, torch.Tensor]:
    """`input_ids` and `labels` for `small_lm`, the same each time."""
    tokens = torch.randint(3, _VOCABULARY, (rows, 32), generator=torch.Generator().manual_seed(0)).to(device)
    return {"input_ids": tokens, "labels": tokens}
