"""Stable-Baselines3's zip: JSON under "data", and a torch file for each state dict."""

import io
import zipfile
from pathlib import Path

from truestep.checkpoint.foreign import files
from truestep.checkpoint.foreign.imported import UNKNOWN, Imported
from truestep.checkpoint.storage.disk import damaged

_VERSION = "_stable_baselines3_version"


def recognises(members: list[str]) -> bool:
    return _VERSION in members or {"data", "policy.pth"} <= set(members)


def read(source: Imported, path: Path) -> None:
    source.format = "Stable-Baselines3"
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            if name != "data" and not name.endswith(".pth"):
                source.leave(name, UNKNOWN)
                continue
            key, where = name.removesuffix(".pth"), path / name
            with source.reading(key, path):
                try:
                    content = archive.read(name)
                except Exception as error:
                    raise damaged(path, f"{name} cannot be unpacked ({error})") from error
                if name == "data":  # The classes in it are pickles in base64, and stay text.
                    source.add(key, files.parse_json(content, where))
                else:
                    source.add(key, files.read_item(io.BytesIO(content), where))
