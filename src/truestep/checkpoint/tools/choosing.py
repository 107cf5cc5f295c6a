"""Which of a checkpoint's entries an export takes, and its weights under the model's names."""

from typing import Any

from truestep.average import unpack
from truestep.checkpoint.foreign import roles
from truestep.checkpoint.foreign.weights import stored_average
from truestep.checkpoint.naming import bare_names, unprefixed
from truestep.checkpoint.storage.source import Entry, Source
from truestep.errors import TruestepError


def is_average(key: str, entry: Entry) -> bool:
    if entry.kind == "average" or roles.is_average(entry.state):
        return True
    return isinstance(entry.state, dict) and roles.role_of_key(key) == "ema"


def candidates(source: Source, averaged: bool) -> dict[str, Entry]:
    entries = {
        key: source.entry(key) for key, kind in source.kinds().items() if kind != "optimizer"
    }
    return {
        key: entry
        for key, entry in entries.items()
        if is_average(key, entry) == averaged and not (key == roles.MASTERS and "model" in entries)
        if averaged
        or entry.kind == "module"
        or (roles.role_of_key(key) and roles.is_weights(entry.state))
    }


def choose(source: Source, key: str | None, averaged: bool) -> tuple[str, Entry]:
    if not key:
        what, role = ("average", "ema") if averaged else ("model", "model")
        keys = list(candidates(source, averaged))
        keys += [name for name in source.unread if roles.role_of_key(name) == role]
        if len(keys) != 1:
            count, listed = ("more than one", keys) if keys else ("no", source.kinds())
            raise TruestepError(
                f"{source.name} has {count} {what}. Choose with --entry from: {', '.join(listed)}."
            )
        (key,) = keys
    if (found := source.find(key)) is None:
        raise TruestepError(
            source.unread.get(key)
            or f"{source.name} has no {key!r}. It has {', '.join(source.kinds())}. "
            "Choose one with --entry."
        )
    if averaged and not is_average(key, found.entry) and found.entry.kind != "module":
        raise TruestepError(f"{key!r} in {source.name} is not an average. Leave out --averaged.")
    return key, found.entry


def weights_of(key: str, entry: Entry, index: int | None = None) -> dict[str, Any]:
    """Without an `index`, an average gives its first decay, and a state dict the one it shows."""
    sets: list[Any] = entry.state["averages"] if entry.kind == "average" else [entry.state]
    if index is not None and roles.is_average(entry.state) and (packed := unpack(entry.state)):
        sets = [stored_average(each) for each in packed[0]]
    index = index or 0
    if not 0 <= index < len(sets):
        raise TruestepError(
            f"{key!r} has {len(sets)} set(s) of weights, so no index {index}. "
            f"Choose --index from 0 to {len(sets) - 1}."
        )
    weights: dict[str, Any] = sets[index]
    if isinstance(weights, dict) and "shadow_params" in weights:
        raise TruestepError(
            f"{key!r} has no names, so its order cannot be known without the model. "
            "Load it into a ts.EMA with ts.load, save that, and export from there."
        )
    if entry.kind not in ("module", "average") and not roles.is_weights(weights):
        raise TruestepError(f"{key!r} does not hold the weights of a model. See truestep inspect.")
    if entry.kind == "average" or not (entry.is_imported or is_average(key, entry)):
        return weights
    return {bare: weights[name] for name, bare in bare_names(weights).items()}


def owner(key: str, averages: dict[str, Any], models: dict[str, dict[str, Any]]) -> str | None:
    """The key of the model that an average belongs to, if there is one and it matters."""
    fitting = {name: live for name, live in models.items() if _is_part(averages, live)}
    if len(fitting) < 2:
        return next(iter(fitting), None)
    if all(len(live) == len(averages) for live in fitting.values()):
        return None
    raise TruestepError(
        f"{key!r} is part of a model, which could be any of {', '.join(fitting)}. "
        "Load the right one with it, save those two alone, and export from there."
    )


def _is_part(averages: dict[str, Any], live: dict[str, Any]) -> bool:
    """Whether the model has every averaged tensor, under at least one of its tied names.

    Trainer saves a tied tensor under one name only.
    """
    name_of = unprefixed(averages, live, str)
    known = {id(tensor) for name, tensor in averages.items() if name_of[name] in live}
    return all(id(tensor) in known for tensor in averages.values())
