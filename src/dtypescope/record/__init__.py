"""Watches a running step and writes down facts. It judges nothing, and changes nothing."""

from dtypescope.record.recorder import Recorder

__all__ = ["Recorder"]
