"""What `ts.load` returns."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class LoadReport:
    """What a load did."""

    _source: str
    _format: str
    restored: list[str] = field(default_factory=list)
    """The keys of the entries that were restored, in whole or in part."""
    left: list[str] = field(default_factory=list)
    """With `partial=True`, everything that was not loaded, and why."""
    unused: list[str] = field(default_factory=list)
    """The keys of saved entries that nothing was passed for."""
    notes: list[str] = field(default_factory=list)
    """What was cast or has grown, and what was assumed or left unread in another tool's files."""
    _unread: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.notes += [f"{name}: not read; {reason}" for name, reason in self._unread.items()]

    def __str__(self) -> str:
        lines = [f"Loaded {self._source} ({self._format})"]
        for title, keys in (("Restored", self.restored), ("Not asked for", self.unused)):
            lines += [f"{title}: {', '.join(keys)}"] if keys else []
        for title, items in (("Left", self.left), ("Notes", self.notes)):
            lines += [f"{title}:", *(f"  {item}" for item in items)] if items else []
        return "\n".join(lines)


class Loaded(dict[str, Any]):
    """The plain values of a checkpoint, with a `report` of what the load did."""

    report: LoadReport

    def __missing__(self, key: str) -> Any:
        if key in self.report._unread:
            raise KeyError(f"{key!r} was not read; {self.report._unread[key]}")
        if key in self.report.restored or key in self.report.unused:
            raise KeyError(f"{key!r} is not a plain value: pass its object to ts.load")
        raise KeyError(f"{key!r} is not in {self.report._source}, whose values are {list(self)}")
