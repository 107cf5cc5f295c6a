"""The table of what each torch call does to stand-ins.

A handler takes the recorder, the function's name and its arguments, of which one at least is a
stand-in or a `Number`. The name of a property's setter ends in "=".
"""

from collections.abc import Callable
from typing import Any

from truestep.fuse.recorder import Arguments, Keywords, Recorder
from truestep.fuse.symbols import Symbol

Handler = Callable[[Recorder, str, Arguments, Keywords], Any]

HANDLERS: dict[str, Handler] = {}

MIXED = "it mixes a parameter's tensors with one from elsewhere"
MATRICES = "it multiplies or factorises matrices"


def handles(*names: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(names, handler))
        return handler

    return register


def subject(recorder: Recorder, args: Arguments) -> Symbol:
    """The symbol of the first argument, which must be a parameter's."""
    symbol = recorder.known.get(id(args[0])) if args else None
    if symbol is None:
        recorder.stop(MIXED)
    recorder.owner = symbol.owner
    return symbol


def named(args: Arguments, kwargs: Keywords, *names: str) -> Keywords:
    """The arguments after the first, by name, in a new dict."""
    return dict(zip(names, args[1:]), **kwargs) if len(args) > 1 else dict(kwargs)
