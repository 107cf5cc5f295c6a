"""Another tool's checkpoint, once it has been read into plain dicts."""

import re
from typing import Any

from torch import Tensor

from truestep.checkpoint.state_dicts import has_groups
from truestep.checkpoint.storage.memory import identity, why_unsupported
from truestep.checkpoint.storage.nested import KeyPath, map_with_path, path_text
from truestep.checkpoint.storage.source import Entry, EntryKind, Source
from truestep.checkpoint.storage.stored import InMemory, StoredTensor
from truestep.errors import TruestepError

# The keys under which training scripts and frameworks commonly keep each thing.
_STEMS = {
    "model": ["model", "net", "network", "module", "weights", "params", "raw_model", ""],
    "optimizer": ["optimizer", "optimiser", "optim", "opt", "last_optimizer"],
    "scheduler": ["scheduler", "lr_scheduler", "sched", "lr_sched"],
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


class Imported(Source):
    """The entries are the dict's own keys. A bare state dict gets the key that suits it."""

    def __init__(self, name: str, format: str, content: Any) -> None:
        self.name, self.format = name, format
        if not isinstance(content, dict):
            raise TruestepError(
                f"{name} holds a {type(content).__name__}, not a dict of state. Read it with "
                'torch.load, and pass ts.load a dict such as {"model": state_dict}.'
            )
        try:
            self.whole = self._with_stored_tensors(content)
        except RecursionError:
            raise TruestepError(
                f"{name} is nested too deeply, or contains itself. Pass ts.load a dict of just the "
                "parts that you need."
            ) from None
        self.bare_key = _bare_key(self.whole)
        values = {self.bare_key: self.whole} if self.bare_key else _unpack(self.whole)
        self._entries = {key: Entry(_kind(key, value), value) for key, value in values.items()}

    def kinds(self) -> dict[str, EntryKind]:
        return {key: entry.kind for key, entry in self._entries.items()}

    def entry(self, key: str, rank: int = 0) -> Entry:
        return self._entries[key]

    def _with_stored_tensors(self, content: dict[Any, Any]) -> dict[Any, Any]:
        stored: dict[object, StoredTensor] = {}

        def wrap(path: KeyPath, tensor: Any) -> Any:
            if not isinstance(tensor, Tensor) or tensor.is_sparse:
                return tensor
            if reason := why_unsupported(tensor):
                raise TruestepError(f"{path_text(path)} in {self.name} is {reason}.")
            return stored.setdefault(identity(tensor), InMemory(tensor))

        return map_with_path(content, wrap)


def role_of_key(key: str) -> str | None:
    """What a key such as "optimizer_state_dict" or "optimizer_states/0" suggests that it holds."""
    head, slash, index = key.partition("/")
    if not head or (slash and not index.isdigit()):
        return None
    stem = re.sub(r"states?|dicts?|_sd$|(?<=model)_(weights|params)$|[_ -]", "", head.lower())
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


def _bare_key(content: dict[Any, Any]) -> str | None:
    """The key for a dict that is one object's state, and no collection of them."""
    if has_groups(content):
        return "optimizer"
    if "shadow_params" in content or (is_weights(content) and "n_averaged" in content):
        return "ema"
    return "model" if is_weights(content) else None


def _unpack(content: dict[Any, Any]) -> dict[str, Any]:
    entries = {str(key): value for key, value in content.items()}
    if len(entries) == 1:  # One stateful object around all the others, as in torch's recipes.
        ((key, inner),) = entries.items()
        parts = inner.items() if isinstance(inner, dict) and not role_of_key(key) else ()
        if any(_kind(str(name), value) != "value" for name, value in parts):
            return _unpack(inner)
    if "current_model_state" in entries and is_weights(entries.get("state_dict")):
        # Lightning's WeightAveraging puts the average where the weights usually are.
        average = {f"module.{name}": value for name, value in entries["state_dict"].items()}
        entries["ema"] = average | entries.pop("averaging_state", {})
        entries["state_dict"] = entries.pop("current_model_state")
    return entries


def _kind(key: str, value: Any) -> EntryKind:
    role = role_of_key(key)
    if is_weights(value) and (role in ("model", "ema") or any("." in name for name in value)):
        return "module"
    first = value[0] if isinstance(value, list) and value else value
    if has_groups(first) or (
        isinstance(first, dict) and role in ("optimizer", "scheduler", "scaler")
    ):
        return "object"
    return "object" if isinstance(value, dict) and "shadow_params" in value else "value"
