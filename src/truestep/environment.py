"""The environment variables that every step reads."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any


def variable(name: str) -> Callable[[], str | None]:
    """A function that gives its present value.

    `os.environ.get` raises and catches an exception for a variable that is not set, which takes a
    few percent of a small step.
    """
    environment: Any = os.environ
    is_set = partial(environment._data.__contains__, environment.encodekey(name))
    return lambda: environment.get(name) if is_set() else None
