"""The errors and the warning that truestep raises."""

import inspect
import warnings


class TruestepError(RuntimeError):
    """truestep refused a call. The message names the cause and, where it can, what to do.

    The call has changed nothing, unless the message says otherwise.

    Example:
        >>> try:
        ...     ts.load("no-such-run")
        ... except ts.TruestepError as error:
        ...     print(str(error).partition(":")[0])
        There is no checkpoint at no-such-run
    """


class TruestepWarning(UserWarning):
    """A call went through, but more slowly or less usefully than you would expect.

    Example:
        To make these warnings errors, as you might in a test:

        >>> import warnings
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("error", ts.TruestepWarning)
    """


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
