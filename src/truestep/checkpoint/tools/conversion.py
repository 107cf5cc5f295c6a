"""A checkpoint in another form: truestep's, or a plain torch file."""

from dataclasses import replace
from pathlib import Path

import torch

from truestep.average import pack
from truestep.checkpoint.foreign.exports import texts_of
from truestep.checkpoint.foreign.imported import Imported
from truestep.checkpoint.frozen import is_fingerprint
from truestep.checkpoint.instances import records_in
from truestep.checkpoint.restore.blocks import with_whole_blocks
from truestep.checkpoint.state_dicts import state_dict_of
from truestep.checkpoint.storage.disk import make_durable, replacing
from truestep.checkpoint.storage.nested import children, materialize
from truestep.checkpoint.storage.places import Place
from truestep.checkpoint.storage.source import Progress, Source
from truestep.checkpoint.storage.writer import Writer


def to_truestep(source: Source, path: Path | Place, progress: Progress | None = None) -> None:
    """Another tool's state is kept as it is, and gets its names when it is loaded."""
    _verify(source, progress)
    writer = Writer()
    for key in source.kinds():
        ranks = source.ranks(key)
        for rank in range(ranks or 1):
            writer.add(key, source.entry(key, rank), per_rank=ranks is not None)
    writer.save(path, progress)


def to_torch(source: Source, path: Path, progress: Progress | None = None) -> list[str]:
    """Returns notes on what is lost. An average's further decays get keys such as "ema/1"."""
    _verify(source, progress)
    content, averages, notes = {}, {}, []
    for key, entry in source.every_entry():
        if entry.kind == "optimizer" and any(
            "parts" in p for p in entry.state["parameters"].values()
        ):
            entry = replace(entry, state=with_whole_blocks(entry.state))
            notes.append(f"The 8-bit state of {key!r} was saved in parts, and is encoded again.")
        content[key] = state_dict_of(entry)
        if entry.kind == "optimizer" and (
            any(records_in(entry.state)) or any(entry.state.get("inner", {}).values())
        ):
            notes.append(f"{key!r} holds objects or inner optimizers, which only ts.load restores.")
        if entry.kind == "optimizer" and "train_mode" in entry.state:
            notes.append(
                f"A torch file has no place for the train_mode={entry.state['train_mode']} of "
                f"{key!r}. Set that attribute after loading, because the weights are for that mode."
            )
        if any(is_fingerprint(item) for _, item in children(content[key])):
            notes.append(
                f"{key!r} was saved with trainable_only=True. Its frozen parameters are left out."
            )
            content[key] = {n: t for n, t in content[key].items() if not is_fingerprint(t)}
        if entry.kind == "average":
            indices = range(1, len(entry.state["averages"]))
            others = {f"{key}/{index}": state_dict_of(entry, index) for index in indices}
            others = {k: {name: each[name] for name in content[key]} for k, each in others.items()}
            content |= others
            averages[key] = [key, *others], entry.state["values"]
        if entry.is_imported and (texts := texts_of(entry)):
            notes.append(f"A torch file has no place for the {' and '.join(texts)} of {key!r}.")
    content = materialize(content)
    for key, (keys, counts) in averages.items():  # So that a ts.EMA finds all its decays again.
        content[key] = pack([content[each] for each in keys], 0, counts)
    with replacing(path) as draft, open(draft, "xb") as file:
        torch.save(content, file)
        file.flush()
        make_durable(file.fileno())
    return notes


def _verify(source: Source, progress: Progress | None) -> None:
    if isinstance(source, Imported):
        source.skip_other_files()
    source.verify(everything=True, progress=progress)
