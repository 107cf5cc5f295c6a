"""State across time: checkpoints that come back whole, by name, or not at all.

A checkpoint is a set of named entries (`storage/source.py`), as docs/format.md specifies.

- `saving` sorts the caller's objects by kind (`run`), turns each into an entry (`capture`, with
  `naming`, `inner` and `instances` for an optimizer, and `frozen` for `trainable_only`), and has
  `storage/` write the entries.
- `loading` opens a source of entries (`opening`), has `restore/` check each entry and add its
  work to a `plan`, and executes the plan if nothing is amiss.
- `declared` says which shape each key of an optimizer's state must have, where that is known.
- `foreign/` reads other tools' files as entries, and `tools/` serves the command line.
- `history`, `background` and `collective` add series of checkpoints, a writing thread, and ranks.
- `moment` and `replicas` refuse to save what is of no whole step, or differs from rank to rank.

Read them in that order. Higher layers import only from here, except for the command line.
"""

from truestep.checkpoint.collective import is_collective, refuse_wrapped_share, share_of
from truestep.checkpoint.declared import declared_slots, group_after_load
from truestep.checkpoint.foreign.trainer import TRAINER_EMA
from truestep.checkpoint.history import latest
from truestep.checkpoint.instances import made_plain
from truestep.checkpoint.loading import load
from truestep.checkpoint.restore.loaders import has_plain_loader
from truestep.checkpoint.restore.state import wrong_shapes
from truestep.checkpoint.saving import save
from truestep.checkpoint.state_dicts import has_standard_layout
from truestep.checkpoint.storage.nested import map_tensors, map_with_path, tensors_in
from truestep.checkpoint.storage.removal import remove
from truestep.checkpoint.storage.stored import StoredTensor
from truestep.checkpoint.storage.writer import save_values

__all__ = [
    "TRAINER_EMA",
    "StoredTensor",
    "declared_slots",
    "group_after_load",
    "has_plain_loader",
    "has_standard_layout",
    "is_collective",
    "latest",
    "load",
    "made_plain",
    "map_tensors",
    "map_with_path",
    "refuse_wrapped_share",
    "remove",
    "save",
    "save_values",
    "share_of",
    "tensors_in",
    "wrong_shapes",
]
