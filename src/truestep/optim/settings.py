"""What a planner keeps for each kind of parameter group: the rule's call, and its traces."""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from truestep.optim.rule import Rule, RuleCall
from truestep.optim.sorting import Keys
from truestep.optim.state import Outline
from truestep.optim.traced import TracedRule
from truestep.precision import Keeper, Precision


class Setting(NamedTuple):
    """What follows from the structure of a group's hyperparameters, whatever their numbers."""

    call: RuleCall
    required: Keys  # those of `initial_state`
    is_elementwise: bool  # whether `initial_state` can be called on a piece of a parameter
    traces: dict[Keys, list[TracedRule]]
    fitting: dict[tuple[Keys, object], list[TracedRule]]  # those for each shape and dtype

    def all_traces(self) -> Iterator[TracedRule]:
        return chain.from_iterable(self.traces.values())


class Settings:
    """A group's one setting, or one for each outline that `initial_state` gives its parameters."""

    def __init__(self, rule: Rule, flags: tuple[bool, Precision], common: Outline | None) -> None:
        self._rule, self._flags = rule, flags
        self._by_outline: dict[Outline, Setting] = {}
        self.by_kind: dict[object, Setting] = {}  # by shape and dtype
        self.common = None if common is None else self.of(common, is_elementwise=True)

    def of(self, outline: Outline, is_elementwise: bool = False) -> Setting:
        maximize, precision = self._flags
        keeper, shapes = Keeper.of(precision, outline.keys), dict(outline.own_shapes)
        call = RuleCall(self._rule, outline.counters, maximize, keeper, shapes)
        setting = Setting(call, outline.keys, is_elementwise, {}, {})
        return self._by_outline.setdefault(outline, setting)
