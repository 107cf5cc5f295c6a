"""The built-in optimizers, under names that timm's `create_optimizer_v2` and `--opt` accept."""

import inspect

from truestep import optim
from truestep.integrations.extras import requiring

with requiring("timm"):
    from timm.optim import OptimInfo, list_optimizers
    from timm.optim._optim_factory import default_registry

__all__ = ["register"]


def register() -> None:
    """Add each optimizer of `ts.optim` to timm's registry, as "ts-adamw", "ts-lamb" and so on.

    timm passes further keywords on to the optimizer, so all of truestep's options are available.
    For one of timm's own optimizers, use `ts.fuse(create_optimizer_v2(...))` instead.

    Example:
        >>> register()
        >>> from timm.optim import create_optimizer_v2
        >>> optimizer = create_optimizer_v2(nn.Linear(4, 2), "ts-adamw", clip_grad_norm=1.0)
    """
    for name in optim.__all__:
        kind, key = getattr(optim, name), f"ts-{name.lower()}"
        arguments = inspect.signature(kind).parameters
        # timm passes weight_decay to every optimizer.
        if "weight_decay" in arguments and key not in list_optimizers():
            info = OptimInfo(
                key,
                kind,
                description=f"truestep.optim.{name}",
                has_eps="eps" in arguments,
                has_momentum="momentum" in arguments,
                has_betas="betas" in arguments,
                num_betas=len(arguments["betas"].default) if "betas" in arguments else 2,
            )
            default_registry.register(info)
