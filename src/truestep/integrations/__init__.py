"""Callbacks and plug-ins for training frameworks.

`transformers`, `lightning` and `timm` each import their own framework, so `import truestep` does
not import them. `options` has what the EMA callbacks share.
"""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def _requiring(extra: str) -> Iterator[None]:
    """Around the imports of a framework, which is installed with the extra of this name."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"truestep.integrations.{extra} needs {error.name}, which is not installed. "
            f'Install it with: pip install "truestep[{extra}]"',
            name=error.name,
        ) from error
