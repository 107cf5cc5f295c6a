"""`keep_ties`: tie again what other people's code has split."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import combinations
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from truestep import names
from truestep.engine import PLAIN_TYPES
from truestep.errors import TruestepError
from truestep.torch_internals.conversion import storage_id
from truestep.torch_internals.modules import before_each_load, is_assigning


@contextmanager
def keep_ties(model: nn.Module) -> Iterator[None]:
    """Protect a model's tied weights from the code in a `with` block.

    Tensors that are tied on entry are tied again on exit, and views of one storage are views
    again. Different values under two tied names are an error that names both. `load_state_dict`
    raises it before it loads anything. For other code it is raised on exit.

    Example:
        >>> model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
        >>> model[1].weight = model[0].weight
        >>> with ts.keep_ties(model):
        ...     _ = model.load_state_dict(model.state_dict(), assign=True)
        >>> model[1].weight is model[0].weight
        True
    """
    named = names.named_tensors(model)
    tied = {group: id(tensor) for group, tensor in names.distinct(named) if len(group) > 1}
    views = names.find_views(named)
    shared = [list(group) for group in tied] + [list(each.placements) for each in views]
    shapes = {named[name].shape for group in shared for name in group if storage_id(named[name])}
    # A subclass may keep its data in its attributes.
    attributes = {n: dict(vars(t)) for n, t in named.items() if type(t) in PLAIN_TYPES and vars(t)}
    del named  # The code inside may count on the old tensors being freed.
    try:
        with ExitStack() as stack:
            for prefix, module in names.named_modules(model):
                if any(sum(name.startswith(prefix) for name in group) > 1 for group in shared):
                    stack.enter_context(before_each_load(module, _check_load))
            if shapes:
                stack.enter_context(_ZeroEmptyLike(shapes))
            yield
    except BaseException:
        with suppress(TruestepError):
            _tie_again(model, tied, views, attributes)
        raise
    _tie_again(model, tied, views, attributes)


class _ZeroEmptyLike(TorchFunctionMode):
    """Zeroes what `to_empty` allocates. Each tied name's own garbage would look like a conflict."""

    def __init__(self, shapes: set[torch.Size]) -> None:
        super().__init__()
        self.shapes = shapes

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.empty_like and result.shape in self.shapes:
            result.detach().zero_()
        return result


def _check_load(
    module: nn.Module,
    state_dict: dict[str, Any],
    prefix: str,
    metadata: Mapping[str, Any],
    _strict: bool,
    missing_keys: list[str],
    *_: Any,
) -> None:
    """Before `load_state_dict` copies anything, raise if tied names have different values.

    Afterwards it would be too late, because the last name overwrites the others.
    """
    incoming = names.incoming_tensors(module, state_dict, prefix)
    conflicts = names.conflicts(names.ties(module), incoming)
    for views in names.find_views(names.named_tensors(module)):
        if not views.obstacle:
            fitting = {
                name: incoming[name]
                for name, placement in views.placements.items()
                if name in incoming and incoming[name].shape == placement.shape
            }
            conflicts += _lay_out(views, fitting)[1] if len(fitting) > 1 else []
    _refuse([(prefix + one, prefix + other) for one, other in conflicts], "The state dict holds")
    # Files often have one tied name only. A copy into it reaches all, so an assignment does too.
    for key, tensor in _absent_ties(module, incoming) if is_assigning(metadata) else ():
        state_dict[prefix + key] = tensor
        missing_keys.append(prefix + key)


def _absent_ties(module: nn.Module, incoming: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Each key that a state dict lacks, with the tensor that it has under a tied name."""
    for group in names.ties(module):
        if 0 < len(given := [name for name in group if name in incoming]) < len(group):
            for key, name in names.state_dict_names(module).items():
                if name in group and name not in given:
                    yield key, incoming[given[0]]


def _tie_again(
    model: nn.Module,
    tied: dict[tuple[str, ...], int],
    views: list[names.Views],
    attributes: dict[str, dict[str, Any]],
) -> None:
    slots = {slot.name: slot for slot in names.slots(model)}
    named = {name: slot.tensor for name, slot in slots.items()}
    conflicts: list[tuple[str, str]] = []
    chosen: dict[str, Tensor] = {}
    for group, original in tied.items():
        if present := [name for name in group if name in named]:
            # Loaders fill a meta model under the one name that their file has.
            filled = [name for name in present if not named[name].is_meta] or present
            conflicts += names.conflicts([filled], named)
            # An optimizer may hold the original, so it is the one to keep if any name still has it.
            candidates = [named[name] for name in filled]
            tensor = next((t for t in candidates if id(t) == original), candidates[0])
            chosen |= dict.fromkeys(present, tensor)
    named |= chosen
    data: dict[str, Tensor] = {}
    for each in views:
        members = {name: named[name] for name in each.placements if name in named}
        if len({storage_id(member) for member in members.values()}) > 1:
            laid_out, clashes = _lay_out(each, members)
            data |= laid_out
            conflicts += clashes
    _refuse(conflicts, "The code inside keep_ties left")
    for name, tensor in chosen.items():
        slots[name].put(tensor)
    for name, view in data.items():
        named[name].data = view
    for name in attributes.keys() & named.keys():
        for key, value in attributes[name].items():
            vars(named[name]).setdefault(key, value)


@torch.no_grad()
def _lay_out(
    views: names.Views, members: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], list[tuple[str, str]]]:
    """The members' values as views of one new storage, and the pairs that overlap but differ."""
    if len({(member.dtype, member.device) for member in members.values()}) > 1:
        views.refuse("they now differ in dtype or device")
    if any(member.shape != views.placements[name].shape for name, member in members.items()):
        views.refuse("the shape of one has changed")
    fresh = views.over(next(iter(members.values())).new_zeros(views.length))

    def survives(name: str, *writers: str) -> bool:
        for writer in (name, *writers):
            names.write(fresh[writer], members[writer])
        return names.same_values(fresh[name], members[name])

    for name, member in members.items():
        names.write(fresh[name], member)
    if all(names.same_values(fresh[name], member) for name, member in members.items()):
        return {name: fresh[name] for name in members}, []
    clashes = [pair for pair in combinations(members, 2) if not survives(*pair)]
    return {}, clashes or [(name, name) for name in members if not survives(name)]


def _refuse(conflicts: list[tuple[str, str]], source: str) -> None:
    if conflicts:
        pairs = "".join(f"\n  {one} and {other}" for one, other in conflicts)
        raise TruestepError(
            f"{source} different values under names that are tied:{pairs}\n"
            "Give both names the same values, or untie them first if they are meant to differ."
        )
