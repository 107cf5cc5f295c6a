"""peft's adapters: which of a model's tensors they are, and what its files call them.

The names here are those in the files, after "<adapter>/" for an adapter in a subfolder.
"""

import json
import warnings
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from truestep import names

CONFIG = "adapter_config.json"
PREFIX = "base_model.model."
"""What a PeftModel puts before its model's names. Files have it even without that wrapper."""
_SCALES = ("lora_alpha", "alpha", "alpha_pattern", "use_rslora", "scaling")


def configs(model: nn.Module) -> dict[str, str]:
    """The text of each adapter's configuration, by the name of its file."""
    texts = {}
    for adapter, folder in _folders(model).items():
        fields = model.peft_config[adapter].to_dict() | {"inference_mode": True}  # type: ignore[index,union-attr]
        texts[folder + CONFIG] = json.dumps(
            fields, indent=2, default=lambda v: sorted(v) if type(v) is set else str(v)
        )
    return texts


def other_scales(model: nn.Module, saved: dict[str, str]) -> Iterator[str]:
    """The settings that scale an adapter's output, where these configurations have other ones."""
    for name, text in configs(model).items():
        with suppress(ValueError, AttributeError):
            ours, theirs = json.loads(text), json.loads(saved.get(name, "{}"))
            for option in _SCALES:
                if option in ours and theirs.get(option, ours[option]) != ours[option]:
                    yield f"{name} has {option}={theirs[option]}, but the model has {ours[option]}"


def file_names(model: nn.Module, for_export: bool = False) -> dict[str, str] | None:
    """From the names in the files to the model's own. None if peft computes what it writes.

    An export also needs what has changed in the base model, which peft's loader takes as well.
    """
    tensors = {slot.name: slot.tensor for slot in names.slots(model) if slot.persistent}
    prefix = "" if hasattr(model, "get_base_model") else PREFIX
    found: dict[str, str] = {}
    for adapter, folder in _folders(model).items():
        if (own := _ask_peft(model, adapter, tensors, for_export and _is_resized(model))) is None:
            return None
        found |= {folder + prefix + short: name for short, name in own.items()}
    if for_export:
        known = {id(tensors[name]) for name in found.values()}
        trained = [n for n, t in tensors.items() if t.requires_grad and id(t) not in known]
        for folder in _folders(model).values():
            found |= {folder + prefix + name: name for name in trained}
    return found


def guessed_file_names(own_names: Collection[str]) -> dict[str, str]:
    """As `file_names` for the default adapter, where there is no model to ask peft about."""
    found = {}
    for name in own_names:
        head, mark, tail = f"{name}.".replace(".modules_to_save.", ".").rpartition(".default.")
        if mark:
            prefix = "" if name.startswith("base_model.") else PREFIX
            found[prefix + f"{head}.{tail}".rstrip(".")] = name
    return found


def own_name(short: str, model: nn.Module) -> str:
    """The model's name for a tensor of the base model that an adapter's file holds."""
    name = short.rpartition("/")[2]
    return name if hasattr(model, "get_base_model") else name.removeprefix(PREFIX)


def _folders(model: nn.Module) -> dict[str, str]:
    """The subfolder for each adapter's files. A lone adapter has none, whatever its name."""
    found = getattr(model, "peft_config", None)
    if not isinstance(found, dict) or not all(hasattr(c, "peft_type") for c in found.values()):
        return {}
    return {name: "" if name == "default" or len(found) == 1 else f"{name}/" for name in found}


def _ask_peft(
    model: Any, adapter: str, tensors: dict[str, Tensor], embeddings: bool
) -> dict[str, str] | None:
    from peft import get_peft_model_state_dict

    if model.peft_config[adapter].is_prompt_learning:
        # peft would run the prompt encoder, whose dropout draws random numbers.
        own = [name for name in tensors if name.startswith(f"prompt_encoder.{adapter}.")]
        is_table = own == [f"prompt_encoder.{adapter}.embedding.weight"]
        has_heads = any(".modules_to_save." in name for name in tensors)
        return {"prompt_embeddings": own[0]} if is_table and not has_heads else None
    # Give peft empty tensors, which it cannot gather or change, and see which ones it picks.
    empty = {n: torch.empty(t.shape, dtype=t.dtype, device="meta") for n, t in tensors.items()}
    name_of = {id(t): name for each in (tensors, empty) for name, t in each.items()}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            picked = get_peft_model_state_dict(
                model, dict(empty), adapter, save_embedding_layers=embeddings
            )
        return {short: name_of[id(tensor)] for short, tensor in picked.items()}
    except Exception:  # It has computed a tensor, or has tried to.
        return None


def _is_resized(model: Any) -> bool:
    """Whether the vocabulary is no longer that of the base model, as far as local files tell."""
    config: Any = getattr(model, "config", None)
    base = getattr(config, "name_or_path", None)
    if base and hasattr(config, "get_text_config"):
        with suppress(OSError, ValueError, AttributeError):
            fields, _ = config.get_config_dict(base, local_files_only=True)
            size = config.get_text_config().vocab_size
            return bool((fields.get("text_config") or fields).get("vocab_size", size) != size)
    return False
