"""One stage of a program on a back end: its batch, its table of addresses, and its launch."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from truestep import backends
from truestep.backends import GENERATED, Batch, Combine, Launch, Operands
from truestep.backends.batch import Integers
from truestep.backends.foreach import Sliced
from truestep.engine.fit import Fit
from truestep.engine.job import Job
from truestep.engine.members import Members
from truestep.engine.temporaries import Temporaries
from truestep.program import CELL, ELEMENTS, REDUCTIONS, Axes, Slot, cut
from truestep.program.stages import Stage
from truestep.torch_internals.modes import tracing


class Launcher:
    def __init__(self, members: Members, stage: Stage, temporaries: Temporaries) -> None:
        self.stage, self.temporaries, self._members = stage, temporaries, members
        fit, program = members.fit, stage.program
        stages = cut(fit.program)
        self.awaits = {stages.folds[name] for name in program.slot_index if name in stages.folds}
        self._slots = {**fit.program.named_slots, **stages.temporaries}
        self._mirrored = [name for name in temporaries.mirrored if name in program.slot_index]
        self._accumulated = [slot for slot in program.slots if slot.reduction]
        walks = {
            (member, index): walk
            for group, each in enumerate(members.fits)
            for index, walk in each.walks_of(stage, self._slots)
            for member in np.flatnonzero(members.fit_numbers == group).tolist()
        }
        host_slots = (fit.host_slots | temporaries.on_host).intersection(program.slot_index)
        self.batch = Batch(
            program, fit.device, members.sizes(stage.domain), members.starts,
            members.whole_sizes, members.jobs, walks, host_slots,
        )  # fmt: skip
        # Where its slots' tensors are in the survey. A temporary is not there: its column is a
        # filler, which `point_at` overwrites from `_own`.
        positions = [fit.program.slot_index.get(name, 0) for name in program.slot_index]
        self._places = members.places[:, positions] if members.places.size else None
        self._views: dict[str, list[torch.Tensor]] = {}  # those that are not of the jobs' tensors
        self._own: dict[int, Integers] = {}
        self._pointers = np.zeros((len(members.places), len(positions)), dtype=np.int64)
        if members.backend not in GENERATED:
            self.launch: Launch = Sliced(self.batch, whole=members.backend == "loop")
            return
        self.launch = backends.prepare(members.backend, self.batch)
        for name in temporaries.buffers.keys() & program.slot_index:
            self._own[program.slot_index[name]] = temporaries.pointers(name)

    def point_at(self, pointers: Integers) -> None:
        table = self._pointers.copy() if self._places is None else pointers.take(self._places)
        for index, own in self._own.items():
            table[:, index] = own
        if table.tobytes() != self._pointers.tobytes():
            self._pointers = table

    def run(self, jobs: Sequence[Job]) -> torch.Tensor | None:
        """Returns its program's results for each parameter."""
        members, buffers = self._members, self.temporaries.buffers
        job, numbers = next(iter(members.numbers.items()))
        for name in self._mirrored:
            buffers[name].copy_(jobs[job].tensors[name][0].detach().reshape(()))
        for slot in self._accumulated:
            buffers[slot.name].fill_(REDUCTIONS[slot.reduction or ""].start)
        combine = pieces.combine_of(numbers[0]) if (pieces := jobs[job].pieces) else None
        names = self.batch.program.arguments
        arguments = [[jobs[job].arguments[name] for name in names] for job in members.numbers]
        table = self.launch.run(
            Operands(
                self._pointers,
                arguments,
                partial(self._tensors, jobs),
                combine and self._over_ranks(combine, CELL),
                jobs[job].recorded,
            )
        )
        for slot in self._accumulated if combine else ():
            if combine and (over := self._over_ranks(combine, self._slots[slot.name].axes)):
                over(buffers[slot.name][:, None], [slot.reduction or ""])
        return table

    def _over_ranks(self, combine: Combine, kept: Axes) -> Combine | None:
        """What completes a reduction to `kept`; None if it removes no dimension that is cut."""
        domain = self.stage.domain
        if domain.is_scalar:
            return None
        if not domain.is_partial and kept is CELL:
            return combine
        dims = range(len(self._members.fit.shape))
        removed = frozenset(d for d in dims if domain.has(d) and not kept.has(d))
        return combine.over(removed)  # type: ignore[attr-defined]

    def _tensors(self, jobs: Sequence[Job], name: str) -> list[torch.Tensor]:
        """A slot's tensor for each parameter, in the shape of the stage's domain."""
        members, domain = self._members, self.stage.domain
        if name in self._views:
            return self._views[name]
        if is_temporary := name in self.temporaries.buffers:
            found = self.temporaries.parts(name, len(members.places))
        else:
            found = members.tensors(jobs, name)
        slot = self._slots.get(
            name, Slot(name, torch.float64, ELEMENTS if name == "param" else CELL)
        )
        is_whole = slot.axes is domain and slot.dims is None and not is_temporary
        if slot.axes.is_scalar or slot.axes.step > 1 or is_whole:
            return found
        fits = map(members.fits.__getitem__, members.fit_numbers.tolist())
        found = [_spread(tensor, slot, each, domain) for tensor, each in zip(found, fits)]
        # A sample of a broadcast value is a copy, which would be out of date at the next step.
        is_lasting = (is_temporary and domain.step == 1) or _is_shape_only(slot, domain)
        if is_lasting and not tracing():
            self._views[name] = found
        return found


def _is_shape_only(slot: Slot, domain: Axes) -> bool:
    """A stage over rows or columns asks for "param" only to learn the shape of its domain."""
    return domain.step == 1 and not domain.covers(slot.axes)


def _spread(tensor: torch.Tensor, slot: Slot, fit: Fit, domain: Axes) -> torch.Tensor:
    """What `Fit.walk` describes, as a tensor."""
    sizes, shape = slot.axes.shape(fit.shape), fit.shape
    if _is_shape_only(slot, domain):
        return tensor.new_empty(()).expand(domain.shape(shape))
    order = [d for merged in slot.merged(len(shape)) for d in merged]
    split = tensor.detach().view([sizes[d] for d in order])
    spread = split.permute([order.index(d) for d in sorted(order)]).view(sizes)
    if domain.step == 1:
        return spread.expand(domain.shape(shape))
    return spread.expand(shape).reshape(-1)[-fit.start % domain.step :: domain.step]
