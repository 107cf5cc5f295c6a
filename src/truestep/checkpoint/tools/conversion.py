"""A checkpoint in another form: truestep's, or a plain torch file."""

import os
from pathlib import Path

import torch

from truestep.average import pack
from truestep.checkpoint.state_dicts import state_dict_of
from truestep.checkpoint.storage.disk import replacing
from truestep.checkpoint.storage.nested import materialize
from truestep.checkpoint.storage.places import Place
from truestep.checkpoint.storage.source import Progress, Source
from truestep.checkpoint.storage.writer import Writer


def to_truestep(source: Source, path: Path | Place, progress: Progress | None = None) -> None:
    """Another tool's state is kept as it is, and gets its names when it is loaded."""
    source.verify(everything=True, progress=progress)
    writer = Writer()
    for key, entry in source.every_entry():
        writer.add(key, entry)
    writer.save(path, progress)


def to_torch(source: Source, path: Path, progress: Progress | None = None) -> None:
    """An average's further decays get keys of their own, such as "ema/1"."""
    source.verify(everything=True, progress=progress)
    content, averages = {}, {}
    for key, entry in source.every_entry():
        content[key] = state_dict_of(entry)
        if entry.kind == "average":
            indices = range(1, len(entry.state["averages"]))
            others = {f"{key}/{index}": state_dict_of(entry, index) for index in indices}
            content |= others
            averages[key] = [key, *others], entry.state["values"]
    content = materialize(content)
    for key, (keys, counts) in averages.items():  # So that a ts.EMA finds all its decays again.
        content[key] = pack([content[each] for each in keys], 0, counts)
    with replacing(path) as draft, open(draft, "xb") as file:
        torch.save(content, file)
        file.flush()
        os.fsync(file.fileno())
