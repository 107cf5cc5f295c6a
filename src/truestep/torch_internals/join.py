"""The blocks and rounds of `torch.distributed.algorithms.Join`, of which it tells nobody."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, wraps
from typing import Any

from torch.distributed.algorithms import Join, JoinHook


@cache
def around_joins(context: Callable[[Any], AbstractContextManager[None]]) -> None:
    """From now on, run each block of an enabled `Join`, and its exit, inside `context(join)`."""
    enter, leave = Join.__enter__, Join.__exit__
    stacks: dict[Join, ExitStack] = {}

    @wraps(enter)
    def entering(join: Any) -> None:
        with ExitStack() as stack:
            if join._enable:
                stack.enter_context(context(join))
            enter(join)
            stacks[join] = stack.pop_all()  # If this call raises, no exit will follow.

    @wraps(leave)
    def leaving(join: Any, *exception: Any) -> None:
        with stacks.pop(join, ExitStack()):
            leave(join, *exception)

    Join.__enter__, Join.__exit__ = entering, leaving  # type: ignore[method-assign]


def joinables_of(join: Any) -> list[Any]:
    return list(join._joinables)


def group_of(join: Any) -> Any:
    return join._process_group


@contextmanager
def following_rounds(
    join: Any, hook: JoinHook, before_round: Callable[[bool], None]
) -> Iterator[bool]:
    """Yields whether the ranks of a `Join` go on after one has run out of inputs.

    If so, `hook` runs after its own hooks, and `before_round` is called before each round's first
    collective, with whether this rank still has inputs.
    """
    if join._throw_on_early_termination:
        yield False
        return
    first, hooks, count = join._joinables[0], join._join_hooks, join._get_num_nonjoined_procs
    config = first._join_config

    def count_others() -> Any:
        before_round(False)
        return count()

    first._join_config = _Announcing(config, before_round)
    join._join_hooks, join._get_num_nonjoined_procs = [*hooks, hook], count_others
    try:
        yield True
    finally:
        first._join_config, join._join_hooks = config, hooks
        del join._get_num_nonjoined_procs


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
