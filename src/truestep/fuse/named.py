"""`ts.Fused`: `ts.fuse` for trainers and config files that take an optimizer's class."""

import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from truestep.fuse.fusing import fuse


class Fused(Optimizer):
    """Builds another optimizer and fuses it, for code that wants a class or a dotted name.

    `ts.Fused(params, "prodigyopt.Prodigy", lr=1.0, strict=True)` is the same as
    `ts.fuse(prodigyopt.Prodigy(params, lr=1.0), strict=True)`. What you get is an instance of that
    optimizer's class, and not of `Fused`.

    Args:
        params: The parameters, or a list of parameter groups.
        optimizer: The optimizer's class, or its dotted name.
        options: The same as `**keywords`, for a tool that passes on only the arguments that a
            signature names, as Lightning's CLI does.
        **keywords: The arguments of that class, and the options of `ts.fuse`. A name that both
            have goes to the class, as it would without truestep.

    Example:
        >>> model = nn.Linear(4, 2)
        >>> config = {"optimizer": "torch.optim.RMSprop", "lr": 0.01, "clip_grad_norm": 1.0}
        >>> optimizer = ts.Fused(model.parameters(), **config)
        >>> isinstance(optimizer, torch.optim.RMSprop)
        True
    """

    def __new__(
        cls,
        params: ParamsT,
        optimizer: str | Callable[..., Optimizer],
        options: dict[str, Any] | None = None,
        **keywords: Any,
    ) -> Any:
        options = dict(**options or {}, **keywords)
        build = _resolve(optimizer) if isinstance(optimizer, str) else optimizer
        ours = inspect.signature(fuse).parameters.keys() - _argument_names(build)
        fusing = {name: options.pop(name) for name in ours & options.keys()}
        return fuse(build(params, **options), **fusing)


def _resolve(name: str) -> Any:
    advice = 'Give the module and the class, as in "torch.optim.AdamW".'
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"Cannot import the optimizer {name!r}: {error}. {advice}") from error
    if not callable(found):
        raise ValueError(f"{name!r} is a {type(found).__name__}, not an optimizer. {advice}")
    return found


def _argument_names(build: Callable[..., Optimizer]) -> set[str]:
    """The keywords that `build` names, including those that it hands to a base class."""
    kinds: Any = inspect.getmro(build)[:-1] if inspect.isclass(build) else ()
    chain = [kind.__init__ for kind in kinds] or [build]
    names: set[str] = set()
    for function in chain:
        parameters = inspect.signature(function).parameters
        names |= parameters.keys()
        if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            break
    return names
