"""The optimizers inside a wrapper such as SAM, whose state its own state dict may leave out."""

from collections.abc import Callable, Iterator
from types import MethodType, ModuleType
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from truestep.checkpoint.instances import attributes_of
from truestep.checkpoint.run import kind_of, type_name
from truestep.checkpoint.storage.nested import children, find_in
from truestep.checkpoint.storage.pieces import is_live_tensor


def inner_optimizers(optimizer: Any) -> dict[str, Any]:
    """All optimizers inside this one, outermost first, keyed by the path that leads to each."""
    waiting, seen, found = [("", optimizer)], {id(optimizer)}, {}
    for path, holder in waiting:
        if kind_of(holder) == "optimizer":
            attributes = getattr(holder, "__dict__", {}).items()
            parts = [item for item in attributes if item[0] not in ("state", "param_groups")]
            found[path.removeprefix("/")] = holder
        else:  # A key may be a parameter, so only text and numbers name a place.
            items = enumerate(children(holder))
            parts = [(k if isinstance(k, str | int) else n, item) for n, (k, item) in items]
        for name, part in parts or _helpers_optimizers(holder, optimizer):
            if id(part) not in seen and not isinstance(part, Tensor | str | int | float):
                seen.add(id(part))
                waiting.append((f"{path}/{name}", part))
    return {path: each for path, each in found.items() if each is not optimizer}


def _helpers_optimizers(helper: Any, outer: Any) -> Iterator[tuple[str, Any]]:
    """The optimizers that a helper object holds for the outer optimizer's parameters.

    The helper may be a trainer, whose other optimizers must be left out.
    """
    if isinstance(helper, type | ModuleType) or type_name(helper).startswith("truestep."):
        return
    is_method = isinstance(helper, MethodType)
    attributes = {"self": helper.__self__} if is_method else attributes_of(helper)
    own = sum(len(group["params"]) for group in outer.param_groups) if attributes else 0
    for name, value in attributes.items():
        is_few = isinstance(value, dict | list | tuple) and len(value) <= own
        items = enumerate(item for _, item in children(value)) if is_few else [("", value)]
        for number, item in items:
            if isinstance(item, Optimizer) and _parameters(item) <= _parameters(outer):
                yield f"{name}/{number}".removesuffix("/"), item


def _parameters(optimizer: Any) -> set[int]:
    return {id(p) for group in optimizer.param_groups for p in group["params"]}


def state_dicts(optimizer: Any) -> tuple[Any, dict[str, Any]]:
    """The optimizer's state dict, and each inner one's: None if an earlier dict has its state."""
    own = optimizer.state_dict()
    inner = inner_optimizers(optimizer)
    saved = {id(leaf): leaf for leaf in _tensors(own)} if inner else {}
    others = {}
    for name, each in inner.items():
        held = [id(leaf) for leaf in _tensors(getattr(each, "state", None))]
        is_saved = bool(held) and all(mark in saved for mark in held)
        others[name] = None if is_saved else each.state_dict()
        saved |= {id(leaf): leaf for leaf in _tensors(others[name])}
    return own, others


def sharing(outer: Any, inner: Any) -> Callable[[], None]:
    """Returns a function that makes the two optimizers share their present groups again.

    torch's loader replaces an optimizer's groups, and a schedule would then reach only one of them.
    """
    is_one_list = inner.param_groups is outer.param_groups
    place = {id(group): number for number, group in enumerate(outer.param_groups)}
    shared = [(n, place[id(g)], g) for n, g in enumerate(inner.param_groups) if id(g) in place]

    def restore() -> None:
        for number, other, before in shared:
            own, outers = inner.param_groups[number], outer.param_groups[other]
            if own is not outers and own is not before:  # The inner group was loaded: it wins.
                outers.update(own)
            inner.param_groups[number] = outers
        if is_one_list and "param_groups" in vars(inner):
            inner.param_groups = outer.param_groups

    return restore


def _tensors(value: Any) -> list[Any]:
    return [part for _, part in find_in(value, is_live_tensor)]
