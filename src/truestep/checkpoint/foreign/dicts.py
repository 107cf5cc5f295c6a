"""The dict that a file holds, as entries: its own keys, unless a framework's layout misleads."""

from pathlib import Path
from typing import Any

from truestep.checkpoint.foreign import lightning, mmengine, torchtitan
from truestep.checkpoint.foreign.imported import Imported
from truestep.checkpoint.foreign.roles import bare_key, kind_of_value, role_of_key

# Each has `recognises`, and `arranged`, which puts everything under the key that says what it is.
LAYOUTS = {"Lightning": lightning, "mmengine": mmengine, "torchtitan": torchtitan}


def read(source: Imported, content: dict[Any, Any], *paths: Path) -> None:
    source.whole, source.bare_key = content, bare_key(content)
    entries = {source.bare_key: content} if source.bare_key else _unwrapped(content)
    for name, layout in LAYOUTS.items():
        if layout.recognises(entries):
            source.format, entries = name, layout.arranged(entries)
    for key, value in entries.items():
        source.add(key, value, *paths)


def _unwrapped(content: dict[Any, Any]) -> dict[str, Any]:
    entries = {}
    for key, value in content.items():  # 1 and "1" are two keys.
        entries[f"{key!r} ({type(key).__name__})" if _clashes(key, content) else str(key)] = value
    if len(entries) == 1:  # One stateful object around all the others, as in torch's recipes.
        ((key, inner),) = entries.items()
        parts = inner.items() if isinstance(inner, dict) and not role_of_key(key) else ()
        if any(kind_of_value(str(name), value) != "value" for name, value in parts):
            return _unwrapped(inner)
    return entries


def _clashes(key: Any, content: dict[Any, Any]) -> bool:
    return not isinstance(key, str) and str(key) in content
