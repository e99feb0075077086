"""Follows a step under DDP, FSDP2 or DeepSpeed. It reads only what this rank holds, and so adds no collective.

The engines' private names are used here alone, and each is looked for before it is relied on.
"""

from dtypescope.record.engines.observer import EngineObserver
from dtypescope.record.engines.saving import RankFile
from dtypescope.record.engines.zero import without_gathers

__all__ = ["EngineObserver", "RankFile", "without_gathers"]
