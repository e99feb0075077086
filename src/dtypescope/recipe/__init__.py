"""`Recipe`, its validation, and readers of other tools' configs. Imports nothing heavy."""

from dtypescope.recipe.cards import CARDS, Card, find_card
from dtypescope.recipe.recipe import (
    CHOICES,
    SETTINGS,
    CustomModel,
    Origin,
    Provenance,
    Recipe,
    differences,
    hardware_name,
)

__all__ = [
    "CARDS",
    "CHOICES",
    "SETTINGS",
    "Card",
    "CustomModel",
    "Origin",
    "Provenance",
    "Recipe",
    "differences",
    "find_card",
    "hardware_name",
]
