"""The table of other tools' formats, and opening a file, a folder or a dict by it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from truestep.checkpoint.capture import live_state
from truestep.checkpoint.foreign import (
    deepspeed,
    dicts,
    distributed,
    files,
    pickles,
    stable_baselines,
    trainer,
)
from truestep.checkpoint.foreign.imported import UNKNOWN, Imported
from truestep.checkpoint.instances import CLASS, is_record
from truestep.checkpoint.run import kind_of
from truestep.errors import NoCheckpointError, TruestepError

# Each has `recognises`, which looks only at names, and `read`, which adds entries. All that
# recognise a folder read it, since one tool may run inside another. The first names the format.
FOLDERS = [distributed, trainer, deepspeed]
ARCHIVES = [stable_baselines]


def is_foreign_folder(folder: Path) -> bool:
    """Whether `open_path` takes it. No file is opened to tell."""
    return any(reader.recognises(folder) for reader in FOLDERS)


def open_path(path: Path) -> Imported:
    """A file, or a folder that `is_foreign_folder`."""
    source = Imported(str(path))
    try:
        (_read_folder if path.is_dir() else _read_file)(source, path)
        return _usable(source)
    except BaseException:
        source.close()
        raise


def open_loaded(content: Mapping[str, Any] | nn.Module) -> Imported:
    """What `torch.load` has given: state dicts, or the modules and optimizers themselves."""

    def state_of(value: Any) -> Any:
        if isinstance(value, nn.Module):
            return live_state(value)
        has_state = kind_of(value) != "value" and hasattr(value, "state_dict")
        return value.state_dict() if has_state else value

    source = Imported("the dict", "a dict")
    content = {"model": content} if isinstance(content, nn.Module) else content
    states = {key: state_of(value) for key, value in content.items()}
    is_same = isinstance(content, dict) and all(states[key] is content[key] for key in states)
    dicts.read(source, content if is_same else states)  # type: ignore[arg-type]
    return _usable(source)


def _read_folder(source: Imported, folder: Path) -> None:
    for reader in FOLDERS:
        if reader.recognises(folder):
            reader.read(source, folder)
    entered = {folder} | {path.parent for path in source.paths}
    for path in sorted({path for each in entered for path in each.iterdir()} - entered):
        if path not in source.paths:
            name = path.relative_to(folder).as_posix() + "/" * path.is_dir()
            source.leave(
                name, "if it is a checkpoint, pass its own path" if path.is_dir() else UNKNOWN, path
            )


def _read_file(source: Imported, path: Path) -> None:
    members = files.members(path)
    for reader in ARCHIVES:
        if reader.recognises(members):
            return reader.read(source, path)
    if members and not any(name.endswith("/data.pkl") for name in members):
        files.check(path)
        raise NoCheckpointError(
            f"{path} is not a checkpoint: it is a zip archive, but neither torch's nor "
            "Stable-Baselines3's. If it holds a checkpoint, unpack it."
        )
    if any(name.endswith("/constants.pkl") for name in members):
        raise TruestepError(
            f"{path} is a TorchScript program, and opening that could run code. If you trust the "
            "file, pass ts.load what torch.jit.load(path) gives."
        )
    source.format, content = files.read(path)
    if not isinstance(content, dict):
        if is_record(record := pickles.as_plain(content, deep=False)):
            raise TruestepError(f"{path} {files.pickled(record[CLASS])}")
        raise TruestepError(
            f"{path} holds a {type(content).__name__}, not a dict of state. Read it with "
            'torch.load, and pass ts.load a dict such as {"model": state_dict}.'
        )
    return dicts.read(source, content, path)


def _usable(source: Imported) -> Imported:
    if source.errors and not source.kinds():
        raise next(iter(source.errors.values()))
    return source
