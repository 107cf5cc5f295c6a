"""The table of what each torch call does to stand-ins.

A handler takes the recorder, the function's name and its arguments, of which one at least is known
to the recorder.
"""

from collections.abc import Callable
from typing import Any

from truestep.fuse.forms import Shape
from truestep.fuse.recorder import Arguments, Keywords, Recorder
from truestep.fuse.symbols import DIMENSIONED, ZERO_DIM, Box, Symbol

Handler = Callable[[Recorder, str, Arguments, Keywords], Any]

HANDLERS: dict[str, Handler] = {}
QUESTIONS: set[str] = set()  # those that read no element, and so may be put to any tensor


def handles(*names: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(names, handler))
        return handler

    return register


def subject(recorder: Recorder, args: Arguments) -> Symbol:
    """The symbol of the first argument, which must be a parameter's."""
    symbol = recorder.known.get(id(args[0])) if args else None
    if symbol is None:
        recorder.stop("it mixes a parameter's tensors with one from elsewhere")
    recorder.row = symbol.row
    return symbol


def reshaped(symbol: Symbol, box: Box, shape: Shape) -> Symbol:
    rank = DIMENSIONED if shape else ZERO_DIM
    return Symbol(symbol.row, box, symbol.dtype, symbol.device, shape, rank, symbol.spread)


def named(args: Arguments, kwargs: Keywords, *names: str) -> Keywords:
    """The arguments after the first, by name, in a new dict."""
    return dict(zip(names, args[1:])) | kwargs
