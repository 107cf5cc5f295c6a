"""The errors and the warning that truestep raises."""


class TruestepError(RuntimeError):
    """A call was refused, and has changed nothing."""


class TruestepWarning(UserWarning):
    """A call went through, but more slowly or less usefully than its caller would expect."""


class DamagedCheckpointError(TruestepError):
    """A file of a checkpoint is missing, or is not as it was written."""


class NoCheckpointError(TruestepError, FileNotFoundError):
    """There is no checkpoint at a path."""
