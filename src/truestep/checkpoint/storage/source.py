"""What any checkpoint is to its readers, whatever its format: a set of named entries."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

from truestep.checkpoint.storage.memory import DTYPES
from truestep.checkpoint.storage.nested import children
from truestep.checkpoint.storage.regions import checked_sizes

EntryKind = Literal["value", "module", "optimizer", "average", "object"]
KINDS = get_args(EntryKind)

ADAPTER = "peft adapter"
TRAINER = "Trainer optimizer"
"""The types of imported entries whose origin tells how to read them."""

EXPORTED_FILES = ("config.json", "adapter_config.json")
"""The names that `Entry.files` may have."""

Progress = Callable[[int, int], None]
"""Is told the number of bytes that are done, and the number in all."""


@dataclass
class Entry:
    """One named thing in a checkpoint. docs/format.md gives the `state` of each kind."""

    kind: EntryKind
    state: Any
    type: str = ""
    """The saved object's class, for people and for error messages. It is never imported."""
    files: dict[str, str] | None = None
    """Text files that belong beside a module's exported weights, such as its `config.json`."""
    about: dict[str, Any] | None = None
    """What else an export needs to know of a module, as plain JSON. See docs/format.md."""

    @property
    def is_imported(self) -> bool:
        """Whether the state is a dict as some other code made it, and not from a live object."""
        return self.type in ("", ADAPTER, TRAINER)


class Found(NamedTuple):
    """The key of a saved entry, and that entry or the part of it that was asked for."""

    key: str
    entry: Entry


class Source(ABC):
    """An open checkpoint. Its entries hold a `StoredTensor` in the place of each tensor."""

    name: str
    format: str
    created: int | None = None
    """The time of saving in nanoseconds, if the format records it."""
    unread: Mapping[str, str] = {}
    """The files and keys of another tool's checkpoint that are in no entry, each with why."""

    @abstractmethod
    def kinds(self) -> dict[str, EntryKind]:
        """The key and the kind of every entry."""

    @abstractmethod
    def entry(self, key: str, rank: int = 0) -> Entry:
        """One entry. The rank matters only to an entry that differs from rank to rank."""

    def ranks(self, key: str) -> int | None:
        """The number of ranks that saved an entry of their own under this key, if any did."""
        return None

    def every_entry(self) -> Iterator[tuple[str, Entry]]:
        """An entry that each rank has its own of appears once a rank, as "key@rank"."""
        for key in self.kinds():
            count = self.ranks(key)
            for rank in range(count or 1):
                yield (key if count is None else f"{key}@{rank}"), self.entry(key, rank)

    def find(self, path: str, rank: int = 0) -> Found | None:
        """The entry with this key, or the value at this path inside an entry of plain dicts."""
        key, *inner = [path] if path in self.kinds() else path.split("/")
        if key not in self.kinds():
            return None
        # Whether the number of ranks fits is for the caller to judge.
        entry = self.entry(key, rank % (self.ranks(key) or 1))
        for part in inner:
            items = {str(name): item for name, item in children(entry.state)}
            if not entry.is_imported or part not in items:
                return None
            entry = Entry("value", items[part])
        return Found(key, entry)

    def verify(self, everything: bool = False, progress: Progress | None = None) -> None:  # noqa: B027
        """Check the bytes of every read that `StoredTensor.expect` has announced, or all bytes."""

    def has_changed(self) -> bool:
        """Whether a save has replaced it since it was opened."""
        return False

    def close(self) -> None:  # noqa: B027
        """Release the files."""

    def __enter__(self) -> "Source":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def check_layout(entry: Entry) -> None:
    """Raise unless the entry is as docs/format.md says, so that its readers may rely on that."""
    state = entry.state
    _require(type(entry.type) is str)
    _require(entry.about is None or type(entry.about) is dict)
    for name, text in (entry.files or {}).items():
        _require(name in EXPORTED_FILES and type(text) is str)
    if entry.kind == "module":
        _require(_is_named(state))
    elif entry.kind == "average":
        averages = state["averages"]
        _require(type(averages) is list and bool(averages) and all(map(_is_named, averages)))
        _require(_is_named(state["values"]))
    elif entry.kind == "optimizer":
        _check_optimizer(state)


def _check_optimizer(state: Any) -> None:
    parameters = state["parameters"]
    _require(_is_named(parameters) and type(state["groups"]) is list)
    for record in parameters.values():
        _require(type(record["names"]) is list and bool(record["names"]))
        _require(all(type(name) is str for name in [*record["names"], record["module"]]))
        _require(record["dtype"] in DTYPES and type(record["shape"]) is list)
        checked_sizes([*record["shape"], *record.get("order", ())])
    members = [label for group in state["groups"] for label in group["parameters"]]
    _require(set(members) == parameters.keys())
    _require(all(isinstance(group["options"], dict) for group in state["groups"]))
    _require(all(type(name) is str for name in state["hyperparameters"]))
    if "opaque" not in state:
        _require(_is_named(state["state"]) and state["state"].keys() <= parameters.keys())
        _require(isinstance(state["shared"], dict) and isinstance(state["extra"], dict))


def _is_named(value: Any) -> bool:
    return isinstance(value, dict) and all(type(key) is str for key in value)


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError("an entry does not have the layout of its kind")
