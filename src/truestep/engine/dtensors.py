"""Jobs on DTensors, as FSDP2 makes them, turned into jobs on this rank's pieces."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from truestep.engine.binding import Refused, slot_title
from truestep.engine.job import Job, Namer, Pieces
from truestep.engine.plan import Plan
from truestep.engine.share import Combining, combining
from truestep.errors import TruestepError
from truestep.program import REDUCTIONS
from truestep.ranks import Communicator
from truestep.torch_internals.distributed import (
    is_dtensor,
    is_flat_parameter,
    local_box,
    local_part,
    spec_of,
)


class _Place(NamedTuple):
    start: int
    whole_size: int
    combine: Combining | None
    whole_shape: tuple[int, ...]


def has_dtensors(jobs: Iterable[Job]) -> bool:
    columns = (column for job in jobs for column in job.tensors.values())
    return any(is_dtensor(t) for c in columns for t in dict(zip(map(type, c), c)).values())


def refuse_flat_parameters(plan: Plan, jobs: Sequence[Job], name: Namer) -> None:
    """FSDP1 does not tell where a tensor's other parts are, so only elementwise updates work."""
    for unit in plan.units:
        reduces = any(node.op in (*REDUCTIONS, "fold") for node in unit.binding.program.nodes)
        for parameter in unit.parameters(jobs) if reduces else ():
            if is_flat_parameter(parameter):
                raise TruestepError(
                    f"{name(parameter)} is one rank's part of a flat parameter of "
                    "FullyShardedDataParallel (FSDP1), so a norm over it would be wrong. Use "
                    "torch.distributed.fsdp.fully_shard."
                )


class Localiser:
    """Remembers where each kind of DTensor lies in its whole."""

    def __init__(self) -> None:
        self._places: dict[object, _Place] = {}

    def __call__(self, job: Job, name: Namer) -> Job:
        """The same rows in the same order. A reduction still runs over all of each tensor."""
        if not has_dtensors([job]):
            return job
        leaders = list(map(_summed, job.tensors["param"]))
        columns = {
            slot: [_local(slot, *row, name) for row in zip(column, leaders, job.parameters)]
            for slot, column in (job.tensors | {"param": leaders}).items()
        }
        pieces = Pieces(*zip(*map(self._place, leaders)))
        return replace(job, tensors=columns, pieces=pieces, owners=job.parameters)

    def _place(self, leader: Any) -> _Place:
        reals = 2 if leader.is_complex() else 1
        if not is_dtensor(leader):
            return _Place(0, leader.numel() * reals, None, tuple(leader.shape))
        spec = spec_of(leader)
        if spec not in self._places:
            mesh = leader.device_mesh
            cutting = [
                (Communicator.of(mesh.get_group(number)), getattr(placement, "dim", None))
                for number, placement in enumerate(leader.placements)
                if not placement.is_replicate() and mesh.size(number) > 1
            ]
            combine = combining(*zip(*cutting)) if cutting else None
            start, size = _start(leader, [comm for comm, _ in cutting]), leader.numel()
            self._places[spec] = _Place(start * reals, size * reals, combine, tuple(leader.shape))
        return self._places[spec]


def _start(tensor: Any, comms: Sequence[Communicator]) -> int:
    offsets, sizes = local_box(tensor) or ((), ())
    if sizes and sizes[1:] == tuple(tensor.shape[1:]):
        return int(offsets[0] * (tensor.numel() // max(tensor.shape[0], 1)))
    # The elements are not consecutive; it is enough that no two ranks share random numbers.
    index = 0
    for comm in comms:
        index = index * comm.size + comm.rank
    return int(index * tensor.numel())


def _summed(tensor: Any) -> Any:
    """A gradient whose sum over ranks is still to be taken, with that done."""
    if not is_dtensor(tensor) or not any(p.is_partial() for p in tensor.placements):
        return tensor
    from torch.distributed.tensor import Replicate

    placements = [Replicate() if p.is_partial() else p for p in tensor.placements]
    return tensor.detach().redistribute(placements=placements)


def _local(slot: str, tensor: Any, leader: Any, owner: torch.Tensor, name: Namer) -> Any:
    if not is_dtensor(tensor):
        if not (is_dtensor(leader) and isinstance(tensor, torch.Tensor) and tensor.numel() > 1):
            return tensor
        problem = "is a plain tensor, but the parameter is a DTensor"
    elif is_dtensor(leader) and _is_alike(tensor, leader):
        return local_part(tensor)
    elif slot == "grad" and is_dtensor(leader) and tensor.device_mesh == leader.device_mesh:
        return local_part(tensor.detach().redistribute(placements=leader.placements))
    elif tensor.numel() == 1 and all(p.is_replicate() for p in tensor.placements):
        return local_part(tensor)
    else:
        found = f"shape {tuple(tensor.shape)} and placements {tensor.placements}"
        problem = f"is a DTensor of {found}, unlike the parameter"
    raise Refused(
        f"{slot_title(slot)} of {name(owner)} {problem}; shard the model before making the "
        "optimizer, and carry state over with ts.save and ts.load."
    )


def _is_alike(tensor: Any, leader: Any) -> bool:
    own, other = spec_of(tensor), spec_of(leader)
    return own is other or (
        (own.placements, own.shape, own.mesh) == (other.placements, other.shape, other.mesh)
    )
