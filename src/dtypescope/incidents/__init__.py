"""Well-known failures as recipes. The Lab's menu of presets lists them."""

from __future__ import annotations

from collections.abc import Callable

from dtypescope.recipe import Recipe

PRESETS: dict[str, Callable[[], Recipe]] = {
    "Attempting to unscale FP16 gradients": lambda: Recipe(
        load_dtype="fp16", amp="fp16", lora=True, modules_to_save=("embed_tokens", "lm_head"), hardware="T4"
    ),
    "One normal loss, then 0": lambda: Recipe(load_dtype="fp16", steps=3, hardware="T4"),
}
