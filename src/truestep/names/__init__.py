"""A tensor is known by its names, all of them when it is tied, and never by its position.

- `walk`: every tensor of a module under every name, without the prefixes of wrappers.
- `snapshot`, `edits`: a quick check that nothing has changed since the last walk.
- `tying`: one tensor under several names.
- `views`: several tensors over one storage.
- `matching`: how two sets of named tensors differ.
"""

from truestep.names.matching import compare, require_match
from truestep.names.snapshot import Snapshot
from truestep.names.tying import conflicts, distinct, same_values, ties, write
from truestep.names.views import Views, find_views, overlapping
from truestep.names.walk import (
    Registration,
    incoming_tensors,
    named_modules,
    named_tensors,
    slots,
    state_dict_names,
    unwrap,
)

__all__ = [
    "Registration",
    "Snapshot",
    "Views",
    "compare",
    "conflicts",
    "distinct",
    "find_views",
    "incoming_tensors",
    "named_modules",
    "named_tensors",
    "overlapping",
    "require_match",
    "same_values",
    "slots",
    "state_dict_names",
    "ties",
    "unwrap",
    "write",
]
