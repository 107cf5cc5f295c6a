"""Python's `max` or `min` of a number and a tensor, as in Adafactor's `max(eps, rms)`.

The result is a float for some parameters and a tensor for others, and torch rounds those two
differently. As a branch, it would have the whole step recorded twice. So both are carried along,
through arithmetic and elementwise calls, until the results are tensors of one kind. If the step
does anything else with the value, it is recorded anew, and that `max` is then a branch.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from truestep.fuse.calls.arithmetic import elementwise, in_place
from truestep.fuse.calls.table import HANDLERS
from truestep.fuse.errors import Restart, Site, current_site
from truestep.fuse.recorder import NO_KEYWORDS, Keywords
from truestep.fuse.structure import PLAIN
from truestep.fuse.symbols import Memory, Symbol
from truestep.fuse.watch.run import Run

_OPERANDS = PLAIN | {torch.Tensor, torch.nn.Parameter}
_ARITHMETIC = ("add", "sub", "mul", "truediv", "pow")


class _Choice:
    """One call of `max` or `min`."""

    def __init__(self, run: Run, site: Site, condition: Symbol) -> None:
        self.run, self.site, self.condition = run, site, condition

    def give_up(self) -> NoReturn:
        self.run.surroundings.branching.add(self.site)
        self.run.recorder.stop("it looks at the result of max or min", Restart)


class Either:
    __slots__ = ("_choice", "_ways")

    def __init__(self, choice: _Choice, yes: Any, no: Any) -> None:
        self._choice, self._ways = choice, (yes, no)

    def _give_up(self, *_: Any) -> NoReturn:
        self._choice.give_up()

    __getattr__ = _give_up
    __class__ = property(_give_up)  # which `isinstance` asks for


_SPECIAL = "bool float int index complex hash repr str format array abs pos round floor ceil trunc"
for _name in (*_SPECIAL.split(), "neg", "eq", "ne", "lt", "le", "gt", "ge", "getitem", "reduce_ex"):
    setattr(Either, f"__{_name}__", Either._give_up)
for _name in (*_ARITHMETIC, "floordiv", "mod", "divmod"):
    setattr(Either, f"__{_name}__", Either._give_up)
    setattr(Either, f"__r{_name}__", Either._give_up)


def extreme(run: Run, function: Any, left: Any, right: Any) -> Any:
    """`function(left, right)`, which is `max` or `min`."""
    number, tensor = (left, right) if type(left) in (float, int) else (right, left)
    symbol = run.recorder.known.get(id(tensor))
    if type(number) not in (float, int) or symbol is None or symbol.info.python_type is not float:
        return function(left, right)
    if (site := current_site()) in run.surroundings.branching:
        return function(left, right)
    wins = right > left if function is max else right < left
    return Either(_Choice(run, site, run.recorder.known[id(wins)]), right, left)


def operate(name: str, *operands: Any) -> Any:
    """One of Python's operators, by its name in `operator`."""
    choice, left = _choice_in(operands), operands[0]
    if name in (*_ARITHMETIC, "neg"):
        return _each_way(choice, getattr(operator, name), operands)
    if name[1:] not in _ARITHMETIC or type(left) is Either:
        choice.give_up()
    if type(left) in PLAIN:
        return operate(name[1:], *operands)
    return _in_place(choice, left, f"__{name}__", operands[1:], NO_KEYWORDS)


def call(function: Any, args: Sequence[Any], kwargs: Keywords) -> Any:
    """One of torch's functions or methods."""
    choice, name = _choice_in((*args, *kwargs.values())), function.__name__
    if HANDLERS.get(name) is in_place:
        return _in_place(choice, getattr(function, "__self__", None), name, args, kwargs)
    if HANDLERS.get(name) is not elementwise or "out" in kwargs:
        choice.give_up()
    return _each_way(choice, function, args, kwargs)


def refuse(*operands: Any) -> NoReturn:
    _choice_in(operands).give_up()


def _choice_in(operands: Sequence[Any]) -> _Choice:
    return next(operand._choice for operand in operands if type(operand) is Either)


def _in_place(
    choice: _Choice, tensor: Any, name: str, args: Sequence[Any], kwargs: Keywords
) -> torch.Tensor:
    recorder = choice.run.recorder
    if id(tensor) not in recorder.known:
        choice.give_up()
    result = _each_way(choice, lambda *a, **k: getattr(tensor.clone(), name)(*a, **k), args, kwargs)
    recorder.write(tensor, recorder.known[id(result)])
    return tensor


def _each_way(
    choice: _Choice,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Keywords = NO_KEYWORDS,
) -> Any:
    """Call `function`, which must change nothing, on both values, and choose between results."""
    recorder, totals, results = choice.run.recorder, choice.run.ledger.sites, []
    operands = (*args, *kwargs.values())
    fit = all(x._choice is choice if type(x) is Either else type(x) in _OPERANDS for x in operands)
    if not fit or recorder.stacks or (totals and current_site() in totals):
        choice.give_up()
    for way in range(2):
        given = [x._ways[way] if type(x) is Either else x for x in operands]
        try:
            results.append(function(*given[: len(args)], **dict(zip(kwargs, given[len(args) :]))))
        except Exception:  # which only some parameters may meet
            choice.give_up()
    owner, (yes, no) = choice.condition.owner, map(recorder.symbol_of, results)
    if not (yes and no and yes.info is no.info and yes.owner is no.owner is owner):
        if any(symbol and not symbol.info.is_single for symbol in (yes, no)):
            choice.give_up()
        return Either(choice, *results)
    condition = owner.graph.as_scalar(choice.condition.memory.node)
    node = owner.graph.select(condition, yes.memory.node, no.memory.node)
    return recorder.tensor(Symbol(owner, Memory(node), yes.info))
