"""What a step must be like to be captured in a CUDA graph.

A replay repeats the captured GPU work and nothing else. So a step that also does work on the host
would be captured without complaint and replayed wrongly; here it is refused instead.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from truestep.backends import GENERATED
from truestep.backends.batch import WARM_UP, Uncapturable
from truestep.engine.fit import slot_title
from truestep.engine.job import Job, Namer

if TYPE_CHECKING:
    from truestep.engine.tables import Tables

# The owners of small tensors that captured graphs read. Nothing says when a graph dies.
_kept: set[object] = set()


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def is_captured(device: torch.device) -> bool:
    """Whether work on `device` goes into the graph."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return is_capturing()


def refuse_capture(reason: str) -> None:
    """Raise if a graph is being captured. `reason` says why not, and what to do."""
    if is_capturing():
        raise Uncapturable(reason)


def admit(tables: "Tables", is_new: bool, jobs: Sequence[Job], name: Namer) -> None:
    """During a capture: refuse a step that a replay would not repeat in full."""
    for members, launchers in tables.launchers.items():
        device, owner = members.fit.device, name(next(members.parameters(jobs)))
        if not is_captured(device):
            raise Uncapturable(
                f"{owner} is on {device}, where no graph is being captured, so replays would not "
                "update it. Give it an optimizer of its own, and step that outside the graph."
            )
        for slot in sorted(members.fit.host_slots | members.fit.remote_slots):
            raise Uncapturable(
                f"{slot_title(slot)} of {owner} is not on {device}, so replays would use today's "
                "value for ever. Create the optimizer with capturable=True, and keep tensor "
                "hyperparameters on the parameters' device."
            )
        _kept.update(each.temporaries for each in launchers if each.temporaries.buffers)
        if members.backend not in GENERATED:
            if is_new:
                raise Uncapturable(f"{owner} has not had this update before. {WARM_UP}")
            _kept.update(each.launch for each in launchers)
