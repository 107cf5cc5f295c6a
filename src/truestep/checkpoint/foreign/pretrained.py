"""The tensors of a transformers model under its own names, and as `save_pretrained` writes them.

For many architectures the two differ: in names, and in tensors that are merged, split or permuted.
transformers has the conversions, so this only calls them.
"""

import copy
import json
import sys
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from truestep.checkpoint.storage.nested import materialize
from truestep.checkpoint.storage.stored import InMemory, StoredTensor
from truestep.errors import TruestepError


def has_conversions(model: nn.Module) -> bool:
    """Whether it is a model of transformers, in a version that converts."""
    is_loaded = "transformers.core_model_loading" in sys.modules
    return is_loaded and isinstance(model, sys.modules["transformers"].PreTrainedModel)


def skeleton(config: str) -> Any:
    """The model of a `config.json` on the meta device, or None if transformers does not have it."""
    try:
        import transformers

        fields = json.loads(config, object_hook=_without_kernels)
        kind = getattr(transformers, fields["architectures"][0])
        if not issubclass(kind, transformers.PreTrainedModel):
            return None
        with tempfile.TemporaryDirectory() as folder, torch.device("meta"):
            (path := Path(folder, "config.json")).write_text(json.dumps(fields))
            model = kind(kind.config_class.from_json_file(path))
    except Exception:  # It is not installed, or the model is somebody's own.
        return None
    return model if has_conversions(model) else None


def from_file(model: Any, saved: dict[str, Any]) -> dict[str, Any]:
    """A file's tensors as `from_pretrained` would give them to the model."""
    from transformers import conversion_mapping
    from transformers import core_model_loading as core

    transforms = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, core.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, core.WeightConverter)]
    own, prefix = model.state_dict(), model.base_model_prefix
    result: dict[str, Any] = {}
    merges: dict[str, Any] = {}
    for old in sorted(saved, key=core.dot_natural_key):
        new, pattern = core.rename_source_key(old, renamings, converters, prefix, own)
        if new not in own or not isinstance(saved[old], StoredTensor):
            new, pattern = core.rename_source_key(old, [], [], prefix, own)
        if pattern is None:
            result[old if new in result else new] = saved[old]
            continue
        if new not in merges:
            merges[new] = copy.deepcopy(next(c for c in converters if pattern in c.source_patterns))
        merges[new].add_tensor(new, old, pattern, saved[old].read)
    for name, merge in merges.items():
        try:
            made = merge.convert(name, model=model, config=model.config)
        except (IndexError, KeyError, RuntimeError, ValueError) as error:
            raise TruestepError(
                f"transformers cannot convert the saved tensors to {name}: {error}"
            ) from error
        result |= {n: InMemory(t[0] if isinstance(t, list) else t) for n, t in made.items()}
    return result


def would_rename(model: Any, wanted: Collection[str]) -> bool:
    """Whether `save_pretrained` would write any of these tensors under a different name."""
    own = {name: tensor for name, tensor in model.state_dict().items() if name in wanted}
    return _reverted(model, _empty(own)).keys() != own.keys()


def for_file(model: Any, weights: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """The model's tensors as `save_pretrained` would write them."""
    # A trial on empty tensors shows which are merely renamed, and need not be read yet.
    empty = _empty(weights)
    name_of = {id(tensor): name for name, tensor in empty.items()}
    trial = _reverted(model, empty)
    renamed = {new: name_of[id(t)] for new, t in trial.items() if id(t) in name_of}
    others = {name: weights[name] for name in weights.keys() - renamed.values()}
    made = _reverted(model, materialize(others)) if others else {}
    return {new: weights[old] for new, old in renamed.items()} | {
        new: InMemory(tensor) for new, tensor in made.items()
    }


def _reverted(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    from transformers.core_model_loading import revert_weight_conversion

    return dict(revert_weight_conversion(model, dict(tensors)))


def _empty(tensors: dict[str, Any]) -> dict[str, Tensor]:
    return {name: torch.empty(t.shape, dtype=t.dtype, device="meta") for name, t in tensors.items()}


def _without_kernels(fields: dict[str, Any]) -> dict[str, Any]:
    """Drop the "implementation" settings. They may name code to download, and affect no tensor."""
    return {name: value for name, value in fields.items() if "implementation" not in name}
