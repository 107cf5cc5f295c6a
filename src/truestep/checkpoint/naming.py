"""The names of an optimizer's parameters, and the ways in which saved names are translated."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor, nn

from truestep import names
from truestep.checkpoint.run import kind_of
from truestep.checkpoint.storage.nested import tensors_in
from truestep.errors import TruestepError
from truestep.torch_internals.modules import PRIVATE_CHILD_NAMES

Names = nn.Module | Mapping[str, Tensor | nn.Module] | Iterable[tuple[str, Tensor]]
Rename = Mapping[str, str] | Callable[[str], str]

_Owners = dict[str, dict[int, tuple[str, ...]]]
"""For each module's key, or "" for loose tensors: the names of each tensor, by its id."""


class Named(NamedTuple):
    """All names of a parameter, and the key of the module that they belong to, or ""."""

    module: str
    names: tuple[str, ...]


class Naming:
    """Finds parameters' names in the caller's `names`, the run, or the groups."""

    def __init__(self, run: Mapping[str, Any], given: Names | None) -> None:
        self._run = run
        self._given = {"": given} if isinstance(given, nn.Module) else dict(given or {})
        for name, value in self._given.items():
            if not isinstance(name, str) or not isinstance(value, Tensor | nn.Module):
                raise TypeError(
                    "names= takes a module, or a dict from names to tensors or modules, "
                    f"but got {name!r}: {type(value).__name__}"
                )

    def of(
        self, key: str, groups: list[dict[str, Any]], required: bool = True
    ) -> dict[Tensor, Named]:
        """The names of every parameter in an optimizer's groups, in their order.

        Unless names are `required`, a parameter that has none is called after its place.
        """
        parameters = {id(p): p for group in groups for p in group["params"]}
        found: dict[int, Named] = {}
        for owners in self._sources:
            _take_names(owners, parameters, found)
        for group in groups:
            for p, name in zip(group["params"], group.get("param_names", ())):
                found.setdefault(id(p), Named("", (without_wrappers(name),)))
        if len(found) < len(parameters):
            _take_names(self._containers, parameters, found)
        unnamed = []
        for number, group in enumerate(groups):
            for index, p in enumerate(group["params"]):
                if id(p) not in found:
                    found[id(p)] = Named("", (f"group {number}, position {index}",))
                    unnamed.append(f"\n  {found[id(p)].names[0]}, shape {tuple(p.shape)}")
        if unnamed and required:
            raise TruestepError(
                f"State follows names, and these parameters of {key!r} have none:{''.join(unnamed)}"
                "\nPass their model in the same call, or name them with names=model or "
                'names={"name": tensor}.'
            )
        return {p: found[mark] for mark, p in parameters.items()}

    def holds_any(self, key: str, parameters: Iterable[Tensor]) -> bool:
        """Whether the run's module under `key` has any of these parameters."""
        _, in_the_run, _ = self._sources
        return not in_the_run[key].keys().isdisjoint(map(id, parameters))

    @property
    def modules(self) -> list[nn.Module]:
        objects = [*self._given.values(), *self._run.values()]
        return [obj for obj in objects if isinstance(obj, nn.Module)]

    @cached_property
    def _sources(self) -> list[_Owners]:
        """The sources of names, best first: `names=`, the run, and the models of its averages."""
        averaged = {
            key: obj._checkpoint_model()
            for key, obj in self._run.items()
            if kind_of(obj) == "average"
        }
        return [_owners(objects) for objects in (self._given, self._run, averaged)]

    @cached_property
    def _containers(self) -> _Owners:
        """The last source: the run's dicts and lists of parameters, which count as modules do."""
        values = {key: obj for key, obj in self._run.items() if kind_of(obj) == "value"}
        return _by_id({key: _parameters_in(obj) for key, obj in values.items()})


def _take_names(owners: _Owners, wanted: Collection[int], found: dict[int, Named]) -> None:
    # The owner with most of the parameters comes first, so that passing a part of the model as
    # well does not change any name.
    ranked = sorted(owners, key=lambda o: (-len(owners[o].keys() & wanted), -len(owners[o]), o))
    for owner in ranked:
        for mark in (owners[owner].keys() & wanted) - found.keys():
            found[mark] = Named(owner, owners[owner][mark])


def is_place(item: Named) -> bool:
    """Whether a parameter has no name, and is called after its place in its optimizer."""
    return not item.module and re.fullmatch(r"group \d+, position \d+", item.names[0]) is not None


def labels(named: Mapping[Any, Named], qualified: bool) -> dict[Any, tuple[str, ...]]:
    """Each parameter's names, with its module's key in front if there are several modules."""
    return {
        key: tuple(f"{module}.{name}" for name in group) if qualified and module else group
        for key, (module, group) in named.items()
    }


def spans_modules(named: Mapping[Any, Named]) -> bool:
    return len({item.module for item in named.values()} - {""}) > 1


def renamer(rename: Rename | None) -> Callable[[str], str]:
    """A dict renames whole names, and prefixes that end at a dot; the longest match counts."""
    if rename is None:
        return str
    if callable(rename):
        return rename
    if not isinstance(rename, Mapping):
        raise TypeError(f"rename= takes a dict or a function, but got {type(rename).__name__}")
    table = {old.rstrip("."): new.rstrip(".") for old, new in rename.items()}

    def apply(name: str) -> str:
        parts = name.split(".")
        for length in range(len(parts), -1, -1):
            if (prefix := ".".join(parts[:length])) in table:
                return ".".join(filter(None, [table[prefix], *parts[length:]]))
        return name

    return apply


def without_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in PRIVATE_CHILD_NAMES)


def unprefixed(
    saved: Collection[str], target: Collection[str], rename: Callable[[str], str]
) -> dict[str, str]:
    """Translate names that another tool wrote, and that may carry the prefixes of wrappers.

    "module." can be a wrapper or the user's own child, so the reading that matches most wins.
    """
    plain = {name: without_wrappers(name) for name in saved}
    readings = [plain]
    while (shorter := _without_module(readings[-1])) is not None:
        readings.append(shorter)
    readings.append({name: f"module.{bare}" for name, bare in plain.items()})
    readings.append({name: f".{bare}".replace(".module.", ".")[1:] for name, bare in plain.items()})
    renamed = [{name: rename(bare) for name, bare in reading.items()} for reading in readings]
    return max(renamed, key=lambda reading: sum(name in target for name in set(reading.values())))


def bare_names(saved: Iterable[str]) -> dict[str, str]:
    """Another tool's names without any wrapper's prefix, for when there is no model to match."""
    reading = {name: without_wrappers(name) for name in saved if name != "n_averaged"}
    while (shorter := _without_module(reading)) is not None:
        reading = shorter
    return reading


def _without_module(reading: dict[str, str]) -> dict[str, str] | None:
    inner = [bare for bare in reading.values() if bare != "n_averaged"]
    if inner and all(bare.startswith("module.") for bare in inner):
        return {name: bare.removeprefix("module.") for name, bare in reading.items()}
    return None


def _owners(objects: Mapping[str, Any]) -> _Owners:
    tables = {"": {key: obj for key, obj in objects.items() if isinstance(obj, Tensor)}}
    for key, obj in objects.items():
        if isinstance(obj, nn.Module):
            tables[key] = tables.get(key, {}) | names.named_tensors(obj)
    return _by_id(tables)


def _parameters_in(value: Any) -> dict[str, Tensor]:
    try:
        return {".".join(map(str, path)): tensor for path, tensor in tensors_in(value) if path}
    except RecursionError:  # A save names the container that contains itself.
        return {}


def _by_id(tables: Mapping[str, Mapping[str, Tensor]]) -> _Owners:
    return {
        owner: {id(tensor): group for group, tensor in names.distinct(table)}
        for owner, table in tables.items()
    }
