"""The Lab's widgets. Wiring only: training is the runner's job, and drawing is `render`'s."""

from dtypescope.lab.lab import Lab

__all__ = ["Lab"]
