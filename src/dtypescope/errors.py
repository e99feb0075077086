"""The exceptions that dtypescope raises on purpose. Their messages name the cause and the remedy."""


class DtypescopeError(Exception):
    """Base class. The Lab and the command line show its message without a traceback."""


class RecipeError(DtypescopeError, ValueError):
    """A setting is misspelt, out of range or impossible for this model."""


class ConfigError(DtypescopeError, ValueError):
    """Another tool's config can't be read."""


class LoadError(DtypescopeError, RuntimeError):
    """A model can't be loaded or launched here."""


class TraceFileError(DtypescopeError, ValueError):
    """A file isn't a trace that this version can open."""


class CheckError(DtypescopeError, AssertionError):
    """`Trace.check()` found a fault."""
