"""Jobs on DTensors, as FSDP2 makes them, turned into jobs on this rank's pieces."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from truestep.engine.fit import Refused, slot_title
from truestep.engine.job import Job, Namer, Pieces
from truestep.engine.share import Combining, combining
from truestep.engine.tables import Tables
from truestep.errors import TruestepError
from truestep.parts import parts_for, run_in
from truestep.program import REDUCTIONS, Axes, Slot
from truestep.program.calls import has_calls
from truestep.ranks import Box, Communicator, Spread, batches, block
from truestep.torch_internals.distributed import (
    is_dtensor,
    is_flat_parameter,
    local_box,
    local_part,
    spec_of,
)

_ELEMENTS_AT_ONCE = 1 << 22


class _Place(NamedTuple):
    start: int
    whole_size: int
    combine: Combining | None
    whole_shape: tuple[int, ...]


class WholeState(NamedTuple):
    """State that is not cut as its parameter is. Each rank updates its own block of a whole."""

    tensor: Any
    whole: torch.Tensor  # its memory, or a copy
    region: Box
    combine: Combining | None  # among the ranks that update different blocks


def has_dtensors(jobs: Iterable[Job]) -> bool:
    lists = (tensors for job in jobs for tensors in job.tensors.values())
    return any(is_dtensor(t) for c in lists for t in dict(zip(map(type, c), c)).values())


def refuse_flat_parameters(tables: Tables, jobs: Sequence[Job], name: Namer) -> None:
    """FSDP1 does not tell where a tensor's other parts are, so only elementwise updates work."""
    for members in tables.launchers:
        reduces = any(node.op in (*REDUCTIONS, "fold") for node in members.fit.program.nodes)
        for parameter in members.parameters(jobs) if reduces else ():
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

    def __call__(self, job: Job, name: Namer, wholes: list[WholeState]) -> Job:
        """The same members in the same order. A reduction still runs over all of each tensor.

        What it adds to `wholes` must be given to `complete` after the job has run.
        """
        if not has_dtensors([job]):
            return job
        leaders, program = list(map(_summed, job.tensors["param"])), job.first_program()
        slots = {s.name: s for s in program.slots if s.has_own_shape} if program else {}
        lists = {}
        for key, tensors in (job.tensors | {"param": leaders}).items():
            members = zip(tensors, leaders, job.parameters)
            if program and key in slots:
                written = wholes if key in program.written else []
                lists[key] = [
                    self._beside(slots[key], *member, name, written) for member in members
                ]
            else:
                lists[key] = [_local(key, *member, name) for member in members]
        for axes in program.samples if program else ():
            for leader, owner in zip(leaders, job.parameters):
                _require_consecutive(axes, leader, owner, name)
        pieces = Pieces(*zip(*map(self._place, leaders)))
        if program and has_calls(program):
            pieces = pieces._replace(spreads=tuple(map(partial(_spread, name), job.parameters)))
        return replace(job, tensors=lists, pieces=pieces, owners=job.parameters)

    def _beside(
        self,
        slot: Slot,
        tensor: Any,
        leader: Any,
        owner: Any,
        name: Namer,
        wholes: list[WholeState],
    ) -> Any:
        """This rank's part of state with a shape of its own, such as a mean of each row."""
        if not (is_dtensor(leader) and hasattr(tensor, "shape")):
            return _local(slot.name, tensor, leader, owner, name)
        parts = parts_for(leader)
        if (form := parts.form(slot)) is None:
            raise Refused(
                f"{slot.name} of {name(owner)} cannot be cut to match the placements "
                f"{leader.placements}. Shard that parameter along its first dimension only."
            )
        if parts.holds(form, tensor):
            return parts.local(form, tensor)
        placements = tensor.placements if is_dtensor(tensor) else ()
        is_whole = tensor.shape == slot.shape(parts.shape)
        if form.region is None or not is_whole or any(each.is_partial() for each in placements):
            raise Refused(
                f"{slot.name} of {name(owner)} has shape {tuple(tensor.shape)}, where the update "
                f"needs {form.shape} with placements {form.placements}; carry state over with "
                "ts.save and ts.load."
            )
        is_cut = not all(each.is_replicate() for each in placements)
        whole = tensor.detach().full_tensor() if is_cut else local_part(tensor)
        combine = self._place(leader).combine
        kept = [dim for dim in range(leader.ndim) if slot.axes.has(dim)]
        wholes.append(WholeState(tensor, whole, form.region, combine and combine.over(kept)))
        return block(whole, form.region)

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


def complete(states: Sequence[WholeState]) -> None:
    """Collective. Give every rank the blocks that the others have updated."""
    alike: dict[tuple[Combining, torch.device], list[WholeState]] = {}
    for state in states:
        if state.combine:
            alike.setdefault((state.combine, state.whole.device), []).append(state)
    for (combine, device), members in alike.items():
        for batch in batches(members, lambda state: state.whole.numel(), _ELEMENTS_AT_ONCE):
            sizes = [state.whole.numel() for state in batch]
            line = torch.zeros(sum(sizes), dtype=torch.float64, device=device)
            sums = [run.view(state.whole.shape) for run, state in zip(line.split(sizes), batch)]
            for total, state in zip(sums, batch):
                block(total, state.region).copy_(block(state.whole, state.region))
            combine(line[:, None], ["sum"])
            for total, state in zip(sums, batch):
                state.whole.detach().copy_(total)
    for tensor, whole, _, _ in states:
        if whole is not (own := local_part(tensor)) and own.numel():
            own.detach().copy_(block(whole, parts_for(tensor).own))


def _spread(name: Namer, parameter: Any) -> Spread | None:
    if not is_dtensor(parameter):
        return None
    if not (parts := parts_for(parameter)).is_block:
        raise Refused(
            f"{name(parameter)} has the placements {parameter.placements}, so a rank's part is no "
            "block of the matrix, and the parts cannot be joined. Redistribute it."
        )
    return parts.spread


def _require_consecutive(sample: Axes, leader: Any, owner: torch.Tensor, name: Namer) -> None:
    """A rank finds its share of a sample by counting from its first element. All ranks agree."""
    if is_dtensor(leader) and parts_for(leader).form(Slot("sample", torch.bool, sample)) is None:
        raise Refused(
            f"{name(owner)} has the placements {leader.placements}, so a rank's elements are not "
            f"consecutive, and the update cannot take flatten(){sample} of them. Shard that "
            "parameter along its first dimension only."
        )


def _start(tensor: Any, comms: Sequence[Communicator]) -> int:
    box = local_box(tensor)
    if box and (run := run_in(tuple(tensor.shape), box, range(tensor.ndim))):
        return int(run[0])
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
