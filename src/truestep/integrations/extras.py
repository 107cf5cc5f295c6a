"""Telling the user which extra installs a framework that is missing."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def requiring(extra: str) -> Iterator[None]:
    """Around the imports of a framework, which is installed with the extra of this name."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"truestep.integrations.{extra} needs {error.name}, which is not installed. "
            f'Install it with: pip install "truestep[{extra}]"',
            name=error.name,
        ) from error
