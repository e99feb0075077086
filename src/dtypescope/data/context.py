"""Where and how a step ran, and what it cost."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from dtypescope.recipe import Card


@dataclass(frozen=True, slots=True)
class Environment:
    device: str = "cpu"  # torch's device type
    device_name: str | None = None  # the real accelerator, if there was one
    card: Card | None = None  # the limits that apply: a named card's, or else the real GPU's
    emulated: bool = False  # CUDA's autocast rules were applied to CPU tensors
    miniature: bool = False  # a shrunk model with random weights
    versions: dict[str, str] = field(default_factory=dict)  # python, dtypescope, torch and the libraries in use
    model_class: str = ""
    frameworks: tuple[str, ...] = ()  # of "transformers", "peft", "trainer", "trl", "accelerate", "lightning"


@dataclass(frozen=True, slots=True)
class Memory:
    """Bytes of tensor storage, by dtype. The allocator's and the kernels' own memory is left out."""

    weights: dict[str, int] = field(default_factory=dict)
    gradients: dict[str, int] = field(default_factory=dict)
    optimizer: dict[str, int] = field(default_factory=dict)
    activations: dict[str, int] = field(default_factory=dict)  # alive when backward begins
    peak_bytes: int = 0  # the most alive at once, temporaries included
    method: Literal["measured", "estimated", "partial"] = "measured"  # "partial" is a lower bound
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Magnitudes:
    """How many sampled non-zero gradient values lie in each [2**e, 2**(e+1)), with the loss scale divided out.

    The sample is an equal number of values from every third matrix product or convolution of the last backward pass.
    """

    counts: dict[int, int] = field(default_factory=dict)
    zeros: int = 0


@dataclass(frozen=True, slots=True)
class Engine:
    """The distributed engine of one rank."""

    name: str  # "ddp", "fsdp2", "zero0" to "zero3", or the name of an unsupported one
    rank: int = 0
    world_size: int = 1
    options: dict[str, str] = field(default_factory=dict)
    units: dict[str, tuple[str, ...]] = field(default_factory=dict)  # each FSDP unit's parameters
    unsupported: str | None = None  # why gradients can't be observed, if so
