"""What another tool's entry seems to be, by its key and by its shape."""

import re
from typing import Any

from torch import Tensor, nn

from truestep.checkpoint.state_dicts import has_groups
from truestep.checkpoint.storage.source import EntryKind
from truestep.checkpoint.storage.stored import StoredTensor
from truestep.torch_internals.state_dicts import module_versions

MASTERS = "master_weights"
"""The key of the float32 weights that a trainer keeps beside those of a 16-bit "model"."""

# The keys under which training scripts and frameworks commonly keep each thing.
_STEMS = {
    "model": ["model", "net", "network", "module", "weights", "params", "raw_model", "policy", ""],
    "optimizer": ["optimizer", "optimiser", "optim", "opt", "last_optimizer", "policy.optimizer"],
    "scheduler": ["scheduler", "lr_scheduler", "sched", "lr_sched", "param_scheduler"],
    "scaler": ["scaler", "grad_scaler", "amp_scaler", "loss_scaler", "MixedPrecision"],
    "ema": [
        "ema",
        "model_ema",
        "ema_model",
        "params_ema",
        "swa",
        "swa_model",
        "average",
        "averaged_model",
    ],
}
_ROLES = {stem.replace("_", "").lower(): role for role, stems in _STEMS.items() for stem in stems}


def role_of_key(key: str) -> str | None:
    """What a key such as "optimizer_state_dict", "model_1" or "optimizer_states/0" suggests."""
    head, slash, index = key.partition("/")
    if not head or (slash and not index.isdigit()):
        return None
    noise = r"states?|dicts?|_sd$|(?<=model)_(weights|params)$|(?<=[a-z])_?\d+$|[_ -]"
    stem = re.sub(noise, "", head.lower())
    return _ROLES.get(stem) or (_ROLES.get(stem.removesuffix("s")) if len(stem) > 1 else None)


def is_weights(value: Any) -> bool:
    """Whether it looks like a module's state dict."""
    return (
        isinstance(value, dict)
        and bool(value)
        and all(
            type(name) is str
            and (isinstance(item, StoredTensor | Tensor) or "_extra_state" in name)
            for name, item in value.items()
        )
    )


def is_average(value: Any) -> bool:
    """Whether the state itself says so: that of AveragedModel, of diffusers or of a `ts.EMA`."""
    if not isinstance(value, dict):
        return False
    is_packed = "truestep.EMA" in (module_versions(value) or ())
    return is_packed or "shadow_params" in value or (is_weights(value) and "n_averaged" in value)


def serves_as_average(key: str, module: nn.Module) -> bool:
    """Whether a live module is an AveragedModel, or a copy under a key such as "ema"."""
    return role_of_key(key) == "ema" or hasattr(module, "n_averaged")


def bare_key(content: dict[Any, Any]) -> str | None:
    """The key for a dict that is one object's state, and no collection of them."""
    if has_groups(content):
        return "optimizer"
    if "shadow_params" in content or (is_weights(content) and "n_averaged" in content):
        return "ema"
    return "model" if is_weights(content) else None


def kind_of_value(key: str, value: Any) -> EntryKind:
    role = role_of_key(key)
    if is_weights(value) and (
        role in ("model", "ema") or key == MASTERS or any("." in name for name in value)
    ):
        return "module"
    first = value[0] if isinstance(value, list) and value else value
    if has_groups(first) or (
        isinstance(first, dict) and role in ("optimizer", "scheduler", "scaler")
    ):
        return "object"
    return "object" if isinstance(value, dict) and "shadow_params" in value else "value"
