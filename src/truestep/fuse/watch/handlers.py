"""The table of the functions that a watched step gets our own versions of."""

import functools
from collections.abc import Callable
from typing import Any

Handler = Callable[..., Any]

HANDLERS: dict[int, Handler] = {}  # by the id of a function; each takes the run first
BY_TYPE: dict[type, Handler] = {}  # by the type of a callable, which each takes second
PLAIN_METHODS: dict[str, Handler] = {}  # those of `object` and `type`, by name


def serves(*functions: Any) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(map(id, functions), handler))
        return handler

    return register


def serves_each(*functions: Any) -> Callable[[Handler], Handler]:
    """The same for a handler that takes the function before the run."""

    def register(handler: Handler) -> Handler:
        HANDLERS.update({id(each): functools.partial(handler, each) for each in functions})
        return handler

    return register
