"""Prints docs/rules.md."""

from dtypescope.diagnose.reference import markdown

print(markdown(), end="")
