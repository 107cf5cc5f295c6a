"""What `from_pretrained` needs beside a model's weights, and how an entry keeps that."""

import json
import re
from contextlib import suppress
from typing import Any

from torch import nn

from truestep.checkpoint.foreign import adapters
from truestep.checkpoint.storage.source import EXPORTED_FILES, Entry
from truestep.errors import TruestepError

CONFIG, GENERATION_CONFIG = CONFIGS = "config.json", "generation_config.json"
ADAPTER_CONFIG = adapters.CONFIG

_ALLOWED = re.compile(r"(generation_)?config\.json|([^./\\:\0]+/)?adapter_config\.json")


def describe(model: nn.Module) -> dict[str, Any]:
    """The fields `files` and `about` of the entry of a model of peft, transformers or diffusers."""
    if configs := adapters.configs(model):
        return described(configs, adapter=adapters.file_names(model, for_export=True))
    config: Any = getattr(model, "config", None)
    if not hasattr(model, "save_pretrained"):
        return {}
    if hasattr(config, "to_json_string"):
        fields = json.loads(config.to_json_string())
        fields["architectures"] = [type(model).__name__.removeprefix("FSDP")]
        texts = {CONFIG: json.dumps(fields, indent=2)}
        if (generation := getattr(model, "generation_config", None)) is not None:
            with suppress(TypeError):  # A setting that JSON cannot hold must not stop a save.
                fields = json.loads(generation.to_json_string())
                fields.pop("compile_config", None)  # It is a setting of this process.
                texts[GENERATION_CONFIG] = json.dumps(fields, indent=2)
        return described(texts)
    to_json = getattr(model, "to_json_string", None)  # A model of diffusers is its configuration.
    return described({CONFIG: to_json()}) if callable(to_json) else {}


def described(texts: dict[str, str], **about: Any) -> dict[str, Any]:
    """The fields of an entry that has these text files."""
    if more := {name: text for name, text in texts.items() if name not in EXPORTED_FILES}:
        about["files"] = more
    files = {name: text for name, text in texts.items() if name in EXPORTED_FILES}
    return {"files": files or None, "about": about or None}


def texts_of(entry: Entry) -> dict[str, str]:
    more = (entry.about or {}).get("files", {})
    if type(more) is not dict or not all(
        _ALLOWED.fullmatch(name) and type(text) is str for name, text in more.items()
    ):
        raise TruestepError(
            f"The checkpoint asks for files that no export has: {str(list(more))[:200]}. Load it "
            "into its model, and call save_pretrained."
        )
    return (entry.files or {}) | more
