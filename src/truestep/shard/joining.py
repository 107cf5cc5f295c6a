"""Uneven inputs under torch's `Join`: a rank that has run out of them still updates its share.

Such a rank runs no training loop, and DDP gives it no gradients. So the ranks that are still
training announce each step, and the first of them hands over all that the step depends on. They
also announce the end of each round, since a round may have no step, or several.

That holds for every sharded optimizer on the `Join`'s process group, in its list or not: DDP's own
`join()` has no way to name one.
"""

import numbers
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.algorithms import Join, JoinHook

from truestep import signals
from truestep.checkpoint import map_tensors, share_of
from truestep.errors import TruestepError
from truestep.ranks import Communicator, Cut, spreading
from truestep.shard.entries import is_plain
from truestep.shard.sharding import Sharding, shardings_on
from truestep.torch_internals import join as internals

Call = tuple[tuple[Any, ...], dict[str, Any]]

_END, _TOO_EARLY = -1, -2  # announcements beside the number of an optimizer that steps
_SILENT = -(1 << 40)
_SCALER_ATTRIBUTES = ("grad_scale", "found_inf")  # GradScaler sets them around a fused step
_CLOSURE = (
    "Under Join, a rank that has run out of inputs cannot follow a step that needs the other ranks "
    "before its closure has run, or that calls the closure twice. Call the closure yourself and "
    "then step(), or give all ranks the same number of inputs."
)

channels: dict[Any, "Channel"] = {}
"""For each process group with sharded optimizers, that of the `Join` which is open on it."""


class _Briefing(NamedTuple):
    """One step, but for the values of its weights and of its dense gradients."""

    call: Any  # with `...` for each closure
    loss: Any
    groups: list[dict[str, Any]]
    gradients: list[Any]  # None; a cut and a dtype; or the tensor, if it is not dense
    attributes: dict[str, Any]


def follow_joins() -> None:
    """From now on, each `Join` on a group with sharded optimizers has a channel."""
    internals.around_joins(_with_channel)


@contextmanager
def _with_channel(join: Join) -> Iterator[None]:
    group, joinables = internals.group_of(join), internals.joinables_of(join)
    if not shardings_on(group):
        yield
        return
    is_sharded = [share_of(each) is not None for each in joinables]
    if is_sharded != sorted(is_sharded):
        raise ValueError(
            "Join takes sharded optimizers last, after the model and whatever else makes "
            "collectives. In the loop, too, their steps must come last."
        )
    channel, outer = Channel(Communicator.of(group), joinables[0]), channels.get(group)
    with internals.following_rounds(join, channel, channel.before_round) as goes_on:
        channel.announces, channels[group] = goes_on, channel
        try:
            yield
        finally:
            del channels[group]
            if outer:
                channels[group] = outer


class Channel(JoinHook):
    """The announcements of one `Join` block."""

    def __init__(self, comm: Communicator, first_joinable: Any) -> None:
        self._comm, self._first_joinable = comm, first_joinable
        self.announces = False  # not if all ranks stop with the first that has no inputs
        self._is_in_round = self._is_following = False

    # On a rank that has inputs.

    def before_round(self, has_inputs: bool) -> None:
        was_in_round, self._is_in_round = self._is_in_round, has_inputs
        if was_in_round:
            self._announce(_END)

    def announcing(self, sharding: Sharding, call: Call) -> Call:
        """A step begins. With a closure, the announcement waits for the gradients."""
        if self._is_following:
            return call
        if share_of(self._first_joinable) is sharding:
            Join.notify_join_context(self._first_joinable)
        if not self.announces:
            return call
        has_followers = False

        def announce(loss: Any) -> None:
            nonlocal has_followers
            sharding.votes.before_first = None
            source = self._announce(sharding.number, sharding.paused)[1]
            if source is not None:
                has_followers = True
                briefing = _brief(sharding, call, loss) if source == self._comm.rank else None
                self._hand_over(sharding, source, briefing)

        def then_announce(closure: Callable[..., Any]) -> Callable[..., Any]:
            def call_and_announce(*args: Any, **kwargs: Any) -> Any:
                if has_followers:
                    raise TruestepError(_CLOSURE)
                loss = closure(*args, **kwargs)
                if sharding.votes.before_first:
                    announce(loss)
                return loss

            return call_and_announce

        if any(map(_is_closure, (*call[0], *call[1].values()))):
            sharding.votes.before_first = lambda: self._announce(_TOO_EARLY, sharding.paused)
            return _changed(call, lambda each: then_announce(each) if _is_closure(each) else each)
        announce(None)
        return call

    # On a rank that has none.

    def main_hook(self) -> None:
        while True:
            number, source = self._announce(None)
            if number == _END:
                return
            sharding = shardings_on(self._comm.group)[number]
            assert sharding is not None and source is not None
            with signals.held():
                self._follow(sharding, source)

    def _follow(self, sharding: Sharding, source: int) -> None:
        optimizer, parameters = sharding.optimizer, sharding.state.parameters
        briefing, gradients = self._hand_over(sharding, source, None, is_follower=True)
        own_gradients, device = [p.grad for p in parameters], device_of(sharding)
        has_called = False

        def closure(*_: Any, **__: Any) -> Any:
            nonlocal has_called
            if has_called:
                raise TruestepError(_CLOSURE)
            has_called = True
            for p, gradient in zip(parameters, gradients):
                p.grad = gradient
            for group, values in zip(optimizer.param_groups, briefing.groups):
                group.update({k: _like(group.get(k), v, device) for k, v in values.items()})
            return _like(None, briefing.loss, device)

        args, kwargs = _changed(
            briefing.call, lambda x: closure if x is ... else _like(None, x, device)
        )
        if not any(each is closure for each in (*args, *kwargs.values())):
            closure()
        vars(optimizer).update(_like(None, briefing.attributes, device))
        self._is_following = True
        try:
            type(optimizer).step(optimizer, *args, **kwargs)
        finally:
            self._is_following = False
            for p, gradient in zip(parameters, own_gradients):
                p.grad = gradient
            for name in briefing.attributes:
                vars(optimizer).pop(name, None)

    # On all ranks.

    def _announce(
        self, number: int | None, waiting: Any = signals.released
    ) -> tuple[int, int | None]:
        """Returns what was announced, and who hands the step over if any rank has no inputs."""
        own = [_SILENT] * 3 if number is None else [number, -number, -self._comm.rank]
        highest, lowest, source, has_followers = self._comm.highest([*own, number is None], waiting)
        if -lowest == _TOO_EARLY and (has_followers or highest != _TOO_EARLY):
            raise TruestepError(_CLOSURE)
        if highest != -lowest:
            raise TruestepError(
                "Under Join, some of the ranks that have inputs took a step of a sharded optimizer "
                "here, and others did not. Make them take the same steps."
            )
        return highest, -source if has_followers else None

    def _hand_over(
        self, sharding: Sharding, source: int, own: _Briefing | None, is_follower: bool = False
    ) -> tuple[_Briefing, list[Tensor | None]]:
        """Collective. Send a step's inputs, and the weights, which the loop may have changed."""
        briefing: _Briefing = self._comm.gather(own)[source]
        gradients: list[Any] = []
        parts: list[Any] = []
        for p, found in zip(sharding.state.parameters, briefing.gradients):
            if found is not None and _is_dense(p):
                parts.append((Cut.whole(p, source), p))
            if isinstance(found, tuple):
                cut, dtype = found
                has_own = not is_follower and p.grad is not None and p.grad.dtype == dtype
                found = p.grad if has_own else cut.empty(cut.shape, dtype, p.device)
                parts.append((cut, found))
            gradients.append(found if found is None else found.to(p.device))
        spreading(self._comm, parts).run()
        return briefing, gradients


def device_of(sharding: Sharding) -> torch.device:
    return sharding.state.parameters[0].device


def _brief(sharding: Sharding, call: Call, loss: Any) -> _Briefing:
    optimizer, rank = sharding.optimizer, sharding.comm.rank
    groups = [
        {key: _portable(value) for key, value in group.items() if _is_setting(value)}
        for group in optimizer.param_groups
    ]
    found: list[Any] = [p.grad for p in sharding.state.parameters]
    gradients = [
        (Cut.whole(grad, rank), grad.dtype) if _is_dense(grad) else map_tensors(grad, Tensor.cpu)
        for grad in found
    ]
    attributes = {
        name: vars(optimizer)[name] for name in _SCALER_ATTRIBUTES if name in vars(optimizer)
    }
    arguments = _changed(call, lambda each: ... if _is_closure(each) else _portable(each))
    loss = _portable(loss) if _is_setting(loss) else None
    return _Briefing(arguments, loss, groups, gradients, _portable(attributes))


def _changed(call: Call, change: Callable[[Any], Any]) -> Call:
    return tuple(map(change, call[0])), {name: change(each) for name, each in call[1].items()}


def _is_closure(argument: Any) -> bool:
    return callable(argument) and not isinstance(argument, torch.nn.Module)


def _is_dense(tensor: Any) -> bool:
    return is_plain(tensor) and tensor.numel() > 0


def _is_setting(value: Any) -> bool:
    """What a schedule may change: not the parameters, nor a device or a path."""
    if isinstance(value, tuple):
        return all(map(_is_setting, value))
    return value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, numbers.Number)


class _Travelling:
    """A tensor in the host's memory, as a pickle of one on a GPU would go to the sender's GPU."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.was_on_host = tensor.detach().cpu(), tensor.is_cpu


def _portable(value: Any) -> Any:
    return map_tensors(value, _Travelling)


def _like(own: Any, value: Any, device: torch.device) -> Any:
    """The inverse of `_portable`. A tensor that this rank has in that place is filled."""
    if isinstance(value, dict):
        return {key: _like(None, each, device) for key, each in value.items()}
    if type(value) in (tuple, list):
        return type(value)(_like(None, each, device) for each in value)
    if not isinstance(value, _Travelling):
        return value
    if isinstance(own, Tensor):
        own.detach().copy_(value.tensor)
        return own
    return value.tensor if value.was_on_host else value.tensor.to(device)
