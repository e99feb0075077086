"""Watches a running step and writes down facts. It judges nothing, and changes nothing."""

from dtypescope.record.recorder import MAX_SKIPS, Recorder

__all__ = ["MAX_SKIPS", "Recorder"]
