"""The rounds of `torch.distributed.algorithms.Join`, which it does not tell its joinables about."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

from torch.distributed.algorithms import Join


def join_being_made() -> Any:
    """The `Join` whose constructor is asking for its hooks, or None."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not Join.__init__.__code__:
        frame = frame.f_back
    return frame and frame.f_locals["self"]


def joinables_of(join: Any) -> list[Any]:
    return list(join._joinables)


def follow_rounds(
    join: Any, start: Callable[[], None], before_round: Callable[[bool], None]
) -> None:
    """From a `Join`'s constructor. `start` is called if its ranks will go on after one has ended.

    `before_round` is then called before each round's first collective, with whether this rank
    still has inputs.
    """
    reference = weakref.ref(join)

    def set_configs() -> None:
        join = reference()
        Join._set_joinable_configs(join)  # type: ignore[arg-type]
        first = joinables_of(join)[0]
        if first._join_config.enable and not first._join_config.throw_on_early_termination:
            first._join_config = _Announcing(first._join_config, before_round)
            vars(join)["_get_num_nonjoined_procs"] = count_others
            start()

    def count_others() -> Any:
        before_round(False)
        return Join._get_num_nonjoined_procs(reference())  # type: ignore[arg-type]

    join._set_joinable_configs = set_configs


class _Announcing:
    """A join config that calls `before_round` whenever a round begins.

    It can tell because only `Join.notify_join_context` reads `is_first_joinable`.
    """

    enable, throw_on_early_termination = True, False

    def __init__(self, config: Any, before_round: Callable[[bool], None]) -> None:
        self._config, self._before_round = config, before_round

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self._config), tuple(self._config)

    @property
    def is_first_joinable(self) -> bool:
        self._before_round(True)
        return True
