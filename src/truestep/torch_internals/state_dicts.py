"""A state dict's metadata, and the loaders and hooks that `load_state_dict()` will run."""

from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.optim import Optimizer

# These only upgrade dicts from before torch 0.4.1.
_PLAIN_LOADERS = {kind._load_from_state_dict for kind in (nn.Module, _NormBase, _InstanceNorm)}


def module_versions(state_dict: Any) -> Any:
    """The versions of the modules that a state dict came from, or None."""
    return getattr(state_dict, "_metadata", None)


def set_module_versions(state_dict: Any, versions: Any) -> None:
    state_dict._metadata = versions


def has_own_loader(module: nn.Module) -> bool:
    """Whether the module's class decides for itself what to do with saved tensors."""
    return type(module)._load_from_state_dict not in _PLAIN_LOADERS


def module_load_hooks(module: nn.Module) -> list[Any]:
    hooks = [
        *module._load_state_dict_pre_hooks.values(),
        *module._load_state_dict_post_hooks.values(),
    ]
    return [getattr(hook, "hook", hook) for hook in hooks]


def has_load_hooks(optimizer: Optimizer) -> bool:
    return bool(
        getattr(optimizer, "_optimizer_load_state_dict_pre_hooks", None)
        or getattr(optimizer, "_optimizer_load_state_dict_post_hooks", None)
    )
