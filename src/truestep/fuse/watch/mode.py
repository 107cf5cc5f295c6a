"""The torch function mode of a watched step, which adds totals and real values to the recorder.

A tensor that is a total is a real one, which gets its value just before anything reads it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import torch

from truestep.engine import PLAIN_TYPES
from truestep.fuse.calls import RecordingMode
from truestep.fuse.calls.arithmetic import ELEMENTWISE, OPERATORS
from truestep.fuse.calls.copies import overwrite
from truestep.fuse.calls.queries import DESCRIPTIONS
from truestep.fuse.calls.table import HANDLERS
from truestep.fuse.errors import NeedsValues, Place, Site, current_place, current_site
from truestep.fuse.numbers import Number
from truestep.fuse.recorder import EVERY_OWNER, Arguments, Keywords
from truestep.fuse.symbols import Owner, Symbol
from truestep.fuse.traps import assume
from truestep.fuse.watch.ledger import NUMBERS, Ledger
from truestep.fuse.watch.reasons import DTYPE_OF_SUM, WHICH_EXTREME
from truestep.fuse.watch.totals import DTYPES, Item, Link, rounded
from truestep.torch_internals.recording import FOREACH, function_name, natively

_FOLDS = {name: name for name in ("add", "mul", "maximum", "minimum")}
_FOLDS |= {"sub": "add", "__radd__": "add", "__rmul__": "mul", "max": "maximum", "min": "minimum"}
_FOLDS |= {f"{kind}_{op}": op for kind in ("bitwise", "logical") for op in ("or", "and")}
_FOLDS |= {"__ror__": "or", "__rand__": "and"}
_FOLDS |= {f"{name}_": op for name, op in _FOLDS.items()}
_SUBTRACTIONS = ("sub", "sub_", "subtract", "__rsub__")
_BLIND = {*DESCRIPTIONS, "detach", "data"}  # they read no value
_NEW = {"new_zeros": torch.zeros, "new_ones": torch.ones, "new_tensor": torch.tensor}
_CONVERSIONS = ("__float__", "__int__", "__index__", "__format__", "__repr__")


@cache
def _name_of(func: Any) -> str:
    name = function_name(func)
    return OPERATORS.get(name, name)


class WatchedMode(RecordingMode):
    """With `is_measuring`, it guesses nothing: a query finds each number when Python wants it."""

    ledger: Ledger

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.assumed: dict[Site, bool] = {}  # the branches that all parameters should take alike
        self.last_branch: tuple[Site, bool] | None = None
        self.chosen_branch: tuple[Site, bool] | None = None  # the last that `choices` has turned
        self.listed: list[Owner | None] | None = None  # the owners of the lists in this call
        self.early: list[Any] | None = None  # as `Run.early`: the tensors and arrays that are read
        self._unchanged: list[tuple[Callable[[], bool], Place]] = []  # see `extreme`

    def close(self) -> None:
        super().close()
        self._unchanged.clear()
        vars(self).pop("ledger").close()

    def __torch_function__(
        self, func: Any, types: object, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Any:
        name = _name_of(func)
        if self.is_measuring:
            args, kwargs = self._with_real_operands(name, args, kwargs or {})
        elif name in _FOLDS and len(args) == 2 and all(map(self.is_single, args)):
            result = self._add_to_total(func, name, args, kwargs or {})
            if result is not None:
                return result
        elif name in _NEW and (result := self._new_total(name, args, kwargs or {})) is not None:
            return result
        if name == "data=" and args[0] is args[1]:  # as `total.data += x` ends
            return None
        if self.ledger.tensors and name not in _BLIND and not name.startswith(FOREACH):
            read = args[:1] if name in ("to", "type_as") else (*args, *(kwargs or {}).values())
            for tensor in _tensors_in(read):
                self.ledger.settle_tensor(tensor)
        if name in _SUBTRACTIONS and len(args) == 2:
            self.ledger.note_difference(*args)
        elif name == "copy_" and len(args) == 2:
            self.ledger.differences.refuse_replacing(*args)
        return super().__torch_function__(func, types, args, kwargs)

    # Totals in tensors.

    def is_single(self, operand: Any) -> bool:
        """Whether it is a number or a tensor of one element, which autograd does not follow."""
        kind = type(operand)
        if kind not in PLAIN_TYPES:
            return kind in NUMBERS or kind is Number
        if symbol := self.known.get(id(operand)):
            return symbol.info.is_single and not symbol.info.requires_grad
        with natively():
            is_plain = not operand.requires_grad and id(operand) not in self.stacks
            return is_plain and operand.numel() == 1

    def require_scalar(self, tensor: torch.Tensor) -> None:
        super().require_scalar(tensor)
        if self.early is not None and id(tensor) not in self.made:
            self.early.append(tensor)

    def present(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.ledger.tensors:
            self.ledger.settle_tensor(tensor)
        return super().present(tensor)

    def _add_to_total(self, func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
        op, alpha = _FOLDS[name], kwargs.get("alpha", 1)
        if not kwargs.keys() <= {"alpha", "out"} or type(alpha) not in NUMBERS:
            return None
        if self.ledger.is_sample and self.focus is EVERY_OWNER:  # a foreach call has no turns
            return None
        target = _target(name, args, kwargs)
        is_outside = id(target) not in self.known and id(target) not in self.made
        if target is args[0] and is_outside and self.symbol_of(args[1]):
            self.ledger.learn(current_site())  # no parameter can have that tensor for its own
        place = self.ledger.find_total(op, *args)
        if place is None:
            return None
        total, addend = args[place], args[1 - place]
        scale = -alpha if name.startswith("sub") else alpha
        if target is not None and (target is not total or id(total) in self.known):
            return None
        blanks = list(map(self._blank, args))
        with natively():
            options = {key: blanks[place] if key == "out" else x for key, x in kwargs.items()}
            result, dtype = func(*blanks, **options), torch.result_type(*blanks)
            is_logical = op in ("or", "and")
            if (place and scale != 1) or result.dtype not in DTYPES:
                return None
            if is_logical and not result.dtype == dtype == torch.bool:
                return None
            if result.dtype == torch.bool and not is_logical:
                return None
            is_narrow = dtype.is_floating_point and dtype != torch.float64
            scale = rounded(scale, dtype) if is_narrow else scale
        if (last := self.ledger.link_of(total)) and last.dtype != result.dtype:
            self.ledger.settle(last)
        link = self.ledger.add(op, total, addend, scale=scale, dtype=dtype)
        if target is None:
            return self._pending(link, result)
        if type(link.item.value) in NUMBERS:
            link.item = link.item._replace(owner=self.focus if link.turn else None)
        with natively():
            if id(target) not in self.made:
                key = (target.data_ptr(), target.dtype)
                self.drafts.setdefault(key, (target, target.detach().clone()))
            link.dtype, draft = result.dtype, self.draft_of(target)
        self.ledger.tensors[id(draft)] = link, draft
        return target

    def _new_total(self, name: str, args: Arguments, kwargs: Keywords) -> Any:
        """`params[0].new_zeros(())` before a loop starts a total, so it gives a real tensor."""
        value = args[1] if len(args) == 2 and id(args[0]) in self.known else None
        if name == "new_tensor":
            is_single = type(value) in NUMBERS
        else:
            is_single = type(value) in (int, tuple, list) and value in (1, (), (1,), [], [1])
        if is_single and self.focus is None:
            self.ledger.sites.add(current_site())  # so that a run on all parameters does the same
        if not is_single or current_site() not in self.ledger.sites:
            return None
        like = self.describe(args[0])
        return self.call(_NEW[name], value, **{"dtype": like.dtype, "device": like.device} | kwargs)

    def _blank(self, operand: Any) -> Any:
        """Something like the operand, on which torch says what an operation would give."""
        if type(operand) not in PLAIN_TYPES:
            return operand.kind(1) if type(operand) is Number else operand
        with natively():
            like = self.describe(operand)
            return torch.ones(like.shape, dtype=like.dtype, device=like.device)

    def _pending(self, link: Link, blank: torch.Tensor) -> torch.Tensor:
        with natively():
            link.dtype = blank.dtype
            if blank.is_floating_point():
                blank.fill_(math.nan)
        self.ledger.tensors[id(blank)] = link, blank
        return self.note_made(blank)

    def sum_of(self, start: Any, things: Sequence[Any], items: list[Item]) -> Any:
        """Python's `sum` of tensors of one element."""
        total, blank = start, self._blank(start)
        for thing, item in zip(things, items):
            other = self._blank(thing)
            with natively():
                blank = blank + other
            if type(blank) is not torch.Tensor:
                blank, dtype = 1.0 if isinstance(blank, float) else 1, None
            else:
                with natively():
                    dtype = blank.dtype
                if dtype not in DTYPES or dtype == torch.bool:
                    self.stop(DTYPE_OF_SUM.naming(dtype), NeedsValues)
            if (last := self.ledger.link_of(total)) and last.dtype != dtype:
                self.ledger.settle(last)
            link = self.ledger.link("add", total, item._replace(dtype=dtype))
            total = self.ledger.number(link) if dtype is None else self._pending(link, blank)
        return total

    def extreme(self, link: Link, candidates: Sequence[Any]) -> torch.Tensor:
        """Python's `max` or `min` gives one of the tensors itself, and we give a copy.

        So they must be alike, and the step must write to none of them from here on.
        """
        tensors = [each for each in candidates if type(each) in PLAIN_TYPES]
        with natively():
            kinds = {(x.dtype, x.device, tuple(x.shape)) for x in map(self.describe, tensors)}
        if len(kinds) > 1 or Number in map(type, candidates):
            self.stop(WHICH_EXTREME, NeedsValues)
        result, link.place = self._pending(link, self._blank(tensors[0])), current_place()
        for tensor in (*tensors, result):
            if symbol := self.known.get(id(tensor)):
                if symbol.memory.field is not None:
                    self.stop(WHICH_EXTREME, NeedsValues)
                self._unchanged.append((_keeps_node(symbol), link.place))
            else:
                self.made.pop(id(tensor), None)  # so that a write would go to a draft
                self._unchanged.append((self._keeps_value(tensor), link.place))
        return result

    def _keeps_value(self, tensor: torch.Tensor) -> Callable[[], bool]:
        return lambda: self.draft_of(tensor) is tensor

    def finish(self) -> None:
        """After the step, check the extremes and give the stored totals their values."""
        for is_unchanged, place in self._unchanged:
            if not is_unchanged():
                self.blamed = place
                self.stop(WHICH_EXTREME, NeedsValues)
        for tensor, _ in self.drafts.values() if self.ledger.tensors else ():
            self.ledger.settle_tensor(tensor)

    def whole_vector(self, items: list[Any]) -> torch.Tensor | None:
        if self.listed is None and self.ledger.is_sample and any(map(self.symbol_of, items)):
            return None
        values = self.ledger.expanded(self.ledger.items_of(items, self.listed))
        like = self.describe(items[0])
        with natively():
            return torch.tensor(values, dtype=like.dtype, device=like.device)

    # Branches and numbers.

    def branch(self, owner: Owner, condition: int) -> bool:
        if self.is_measuring:
            return bool(self.ledger.value_of(owner, condition))
        if condition in owner.branches:
            return super().branch(owner, condition)
        if (site := current_site()) in self.assumed:
            self.attend(owner, False)
            self.has_guessed = self.has_branched = True
            return assume(owner, condition, self.assumed[site])
        self.last_branch = site, (outcome := super().branch(owner, condition))
        if len(owner.branches) == len(owner.choices):
            self.chosen_branch, self.branch_place = self.last_branch, current_place()
        return outcome

    def item(self, symbol: Symbol) -> Any:
        if not (self.is_measuring and symbol.info.is_single):
            return super().item(symbol)
        kind = bool if symbol.info.dtype == torch.bool else symbol.info.python_type
        return kind(self.ledger.value_of(symbol.owner, self.node_of(symbol)))

    def real_copy(self, symbol: Symbol) -> torch.Tensor:
        """A real tensor with the measured value of a stand-in of one element."""
        value, info = self.item(symbol), symbol.info
        with natively():
            return self.note_made(
                torch.full(info.shape, value, dtype=info.dtype, device=info.device)
            )

    def _with_real_operands(
        self, name: str, args: Arguments, kwargs: Keywords
    ) -> tuple[Arguments, Keywords]:
        """A single number that leaves its parameter does so as a real tensor."""
        handler = HANDLERS.get(name)
        if handler not in ELEMENTWISE and handler is not overwrite and name not in _CONVERSIONS:
            return args, kwargs
        operands = (*args, *kwargs.values())
        symbols = [symbol for symbol in map(self.symbol_of, operands) if symbol]
        if (target := _target(name, args, kwargs)) is not None:
            keeper = self.symbol_of(target)
        elif name not in _CONVERSIONS and len({symbol.owner for symbol in symbols}) < 2:
            return args, kwargs
        else:
            keeper = next((symbol for symbol in symbols if not symbol.info.is_single), None)

        def given(operand: Any) -> Any:
            symbol = self.symbol_of(operand)
            if (
                not symbol
                or not self.is_single(operand)
                or (keeper and keeper.owner is symbol.owner)
            ):
                return operand
            return self.real_copy(symbol)

        return tuple(map(given, args)), {key: given(x) for key, x in kwargs.items()}


def _target(name: str, args: Arguments, kwargs: Keywords) -> Any:
    """The tensor that a call writes to, or None."""
    return args[0] if name.endswith("_") and not name.endswith("__") else kwargs.get("out")


def _keeps_node(symbol: Symbol) -> Callable[[], bool]:
    node = symbol.memory.node
    return lambda: symbol.memory.node == node


def _tensors_in(operands: Any) -> Iterator[torch.Tensor]:
    for operand in operands:
        if type(operand) in (list, tuple):
            yield from _tensors_in(operand)
        elif type(operand) in PLAIN_TYPES:
            yield operand
