"""What an optimizer's `load_state_dict` does with the state that it is given."""

import copy
from collections import deque
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from truestep.optim import RuleOptimizer
from truestep.torch_internals.state_dicts import has_load_hooks


def has_built_in_loader(optimizer: Any) -> bool:
    return _loader(optimizer) is RuleOptimizer.load_state_dict


def has_plain_loader(optimizer: Any) -> bool:
    """Whether `load_state_dict` is torch's or a built-in optimizer's, which look at no values."""
    is_known = _loader(optimizer) is Optimizer.load_state_dict or has_built_in_loader(optimizer)
    return is_known and not has_load_hooks(optimizer)


def _loader(optimizer: Any) -> Any:
    """The function behind `load_state_dict`, or behind those that we have put over it."""
    unsharded = getattr(optimizer, "_unsharded", None)
    loader = (unsharded or optimizer).load_state_dict
    loader = loader if unsharded else getattr(loader, "__func__", None)
    fused = (vars(kind) for kind in type(optimizer).__mro__ if "_unfused" in vars(kind))
    return next(
        (own["_unfused"].load_state_dict for own in fused if own["load_state_dict"] is loader),
        loader,
    )


def undo_casts(given: Any, live: Any) -> Any:
    """Put back what torch's loader has changed: dtypes, strings, and the kinds of containers.

    A state dict holds the live tensors and the live dict of each parameter, however deep the
    optimizer that owns them is wrapped, so both are corrected in place.
    """
    if isinstance(given, Tensor) and isinstance(live, Tensor):
        if live.shape == given.shape and live.dtype != given.dtype:
            live.data = given.detach().to(live.device)
    elif isinstance(given, str) and isinstance(live, str) and live.startswith("<generator"):
        return given
    elif isinstance(given, dict) and isinstance(live, dict):
        for name in (given.keys() & live.keys()) - {"param_groups"}:
            live[name] = undo_casts(given[name], live[name])
        if type(live) is dict and type(given) is not dict:
            rebuilt = copy.copy(given)
            rebuilt.update(live)
            return rebuilt
    elif (
        type(given) is type(live) and type(live) in (list, tuple, deque) and len(given) == len(live)
    ):
        items = [undo_casts(*pair) for pair in zip(given, live)]
        if type(given) is deque and given.maxlen != live.maxlen:
            return deque(items, given.maxlen)
        if any(item is not old for item, old in zip(items, live)):
            return deque(items, given.maxlen) if type(given) is deque else type(given)(items)
    return live
