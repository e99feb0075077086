"""The GPUs that a recipe can name."""

from __future__ import annotations

import re
from dataclasses import dataclass

GIB = 2**30


@dataclass(frozen=True, slots=True)
class Card:
    """A GPU's limits. `memory_bytes` is what CUDA offers, which is less than the box says."""

    name: str
    memory_bytes: int
    native_bf16: bool


CARDS = {
    name: Card(name, int(gib * GIB), native_bf16)
    for name, gib, native_bf16 in [
        ("T4", 14.6, False),
        ("P100", 15.9, False),
        ("V100", 15.8, False),
        ("V100-32GB", 31.7, False),
        ("L4", 22.0, True),
        ("A10G", 22.0, True),
        ("A100", 39.5, True),
        ("A100-80GB", 79.2, True),
        ("H100", 79.1, True),
        ("RTX 3090", 23.6, True),
        ("RTX 4090", 23.6, True),
    ]
}


def _key(name: str) -> str:
    return re.sub(r"nvidia|tesla|geforce|rtx|gi?b$|[\s_()-]", "", name.lower().strip(" )"))


_BY_KEY = {_key(name): card for name, card in CARDS.items()} | {
    "a10040": CARDS["A100"],
    "v10016": CARDS["V100"],
    "h10080": CARDS["H100"],
}


def find_card(name: str) -> Card | None:
    """The card that `name` spells, ignoring case, spaces and the maker: "tesla t4", "A100 80", "4090"."""
    return _BY_KEY.get(_key(name))
