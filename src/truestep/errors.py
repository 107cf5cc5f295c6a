"""The errors and the warning that truestep raises."""

import inspect
import warnings


class TruestepError(RuntimeError):
    """A call was refused, and has changed nothing."""


class TruestepWarning(UserWarning):
    """A call went through, but more slowly or less usefully than its caller would expect."""


class PartlyUpdatedError(TruestepError):
    """A step inside backward has failed after it had stepped some parameters."""


class DamagedCheckpointError(TruestepError):
    """A file of a checkpoint is missing, or is not as it was written."""


class NoCheckpointError(TruestepError, FileNotFoundError):
    """There is no checkpoint at a path."""


def warn(message: str) -> None:
    """Issue a `TruestepWarning` at the nearest caller outside truestep and torch."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("truestep", "torch"):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, TruestepWarning, stacklevel=level)
