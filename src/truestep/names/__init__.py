"""A tensor is known by its names, all of them when it is tied, and never by its position."""

from truestep.names.matching import Differences, compare, require_match
from truestep.names.tying import distinct, same_values, ties, write
from truestep.names.walk import (
    Slot,
    Snapshot,
    named_modules,
    named_tensors,
    slots,
    state_dict_names,
    unwrap,
)

__all__ = [
    "Differences",
    "Slot",
    "Snapshot",
    "compare",
    "distinct",
    "named_modules",
    "named_tensors",
    "require_match",
    "same_values",
    "slots",
    "state_dict_names",
    "ties",
    "unwrap",
    "write",
]
