"""How a DTensor parameter is cut into parts, and where state of another shape lies beside them.

Such state is a DTensor that is cut to match, wherever torch's placements can say so. They cannot
for a flat tensor beside parts of unequal sizes. That is *packed*: it has a row for each part, which
is padded with zeros to the length of the longest.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from truestep.program import Slot
from truestep.ranks import Box, Communicator, Spread, block
from truestep.torch_internals.distributed import (
    all_boxes,
    group_of_mesh,
    is_dtensor,
    local_box,
    local_part,
    spec_of,
)

Shape = tuple[int, ...]


class Form(NamedTuple):
    """The DTensor in which a slot is kept."""

    shape: Shape
    placements: tuple[Any, ...]
    needed: Shape  # what the program needs of it on this rank
    region: Box | None  # where that is in the unsharded run's tensor, if it is there at all
    is_packed: bool = False


class Parts:
    """The same for all parameters of one mesh, shape and placements. Get it by `parts_for`."""

    def __init__(self, parameter: Any) -> None:
        self.mesh, self.placements = parameter.device_mesh, tuple(parameter.placements)
        self.shape = tuple(parameter.shape)
        self.is_block = local_box(parameter) is not None
        self._place = int(np.ravel_multi_index(self.mesh.get_coordinate(), self.mesh.shape))
        self._cutting = [n for n, each in enumerate(self.placements) if not each.is_replicate()]
        self._forms: dict[Slot, Form | None] = {}

    @cached_property
    def _by_rank(self) -> list[Box]:
        return all_boxes(self.shape, self.mesh, self.placements)

    @cached_property
    def boxes(self) -> list[Box]:
        """Each part's block of the parameter, in the order of a packed tensor's rows."""
        grid = torch.arange(self.mesh.size(), device="cpu").view(tuple(self.mesh.shape))
        first = tuple(slice(None) if n in self._cutting else 0 for n in range(self.mesh.ndim))
        return [self._by_rank[place] for place in grid[first].flatten().tolist()]

    @property
    def own(self) -> Box:
        return self._by_rank[self._place]

    @property
    def is_first_replica(self) -> bool:
        """Whether no rank before this one in the mesh has the same part."""
        return not any(
            at for n, at in enumerate(self.mesh.get_coordinate()) if n not in self._cutting
        )

    @cached_property
    def spread(self) -> Spread:
        """Collective at first, for a mesh of several dimensions that leaves out some ranks."""
        group = group_of_mesh(self.mesh)
        members = torch.distributed.get_process_group_ranks(group)
        ranks = dict(zip(members, range(len(members))))
        pairs = zip(self.mesh.mesh.flatten().tolist(), self._by_rank)
        boxes = {ranks[rank]: box for rank, box in pairs if math.prod(box[1])}
        return Spread(Communicator.of(group), boxes)

    def form(self, slot: Slot) -> Form | None:
        """None if a part's values are scattered all over the slot's tensor."""
        if slot not in self._forms:
            self._forms[slot] = self._form(slot) if self.is_block else None
        return self._forms[slot]

    def holds(self, form: Form, tensor: Any) -> bool:
        """Whether a tensor has that form."""
        if not is_dtensor(tensor):
            return False
        return (tensor.shape, tensor.placements, tensor.device_mesh) == (*form[:2], self.mesh)

    def packs(self, tensor: Any) -> bool:
        """Whether a tensor has a row for each part."""
        return is_dtensor(tensor) and tensor.ndim == 2 and len(tensor) == len(self.boxes)

    def local(self, form: Form, tensor: Any) -> Tensor:
        """What the program needs of a tensor that has that form."""
        own = local_part(tensor)
        if form.is_packed:
            return own[0, : form.needed[0]]
        if own.shape == form.needed:
            return own
        return block(own, form.region) if own.numel() and form.region else own.view(form.needed)

    def zeros(self, form: Form, dtype: torch.dtype, device: torch.device) -> Tensor:
        from torch.distributed.tensor import DTensor

        own = torch.zeros(self._box(form)[1], dtype=dtype, device=device)
        strides = torch.empty(form.shape, device="meta").stride()
        return DTensor.from_local(
            own, self.mesh, form.placements, shape=torch.Size(form.shape), stride=strides
        )

    def wrap(self, form: Form, own: Tensor) -> Tensor:
        """A tensor of that form, given what the program needs of it here."""
        tensor = self.zeros(form, own.dtype, own.device)
        self.local(form, tensor).copy_(own)
        return tensor

    def cut(self, slot: Slot, whole: Tensor) -> Tensor:
        """A slot's tensor, given all of it. One number, or what cannot be cut, stays as it is."""
        from torch.distributed.tensor import distribute_tensor

        if slot.axes.is_scalar:
            return whole
        if not slot.has_own_shape:
            return distribute_tensor(whole, self.mesh, self.placements, src_data_rank=None).clone()
        if (form := self.form(slot)) is None or form.region is None:
            return whole
        if form.is_packed:
            return self.wrap(form, block(whole, form.region))
        return distribute_tensor(whole, self.mesh, form.placements, src_data_rank=None).clone()

    def read_by(self, form: Form) -> Box:
        """What this rank reads of a saved tensor, which is packed only if it has no `region`."""
        return form.region if form.is_packed and form.region else self._box(form)

    def _box(self, form: Form) -> Box:
        return all_boxes(form.shape, self.mesh, form.placements, self._place)[0]

    def _form(self, slot: Slot) -> Form | None:
        from torch.distributed.tensor import Replicate, Shard

        shape, regions = slot.shape(self.shape), [self._region(slot, b) for b in self._by_rank]
        start = run_in(self.shape, self.own, range(len(self.shape)))
        needed, region = slot.shape(self.own[1], start[0] if start else 0), regions[self._place]
        if None not in regions:
            placements = tuple(_placed(each, slot, len(self.shape)) for each in self.placements)
            if all(map(_is_same, regions, all_boxes(shape, self.mesh, placements))):
                return Form(shape, placements, needed, region)
            if len(shape) > 1:
                return Form(shape, (Replicate(),) * self.mesh.ndim, needed, region)
            longest = max(each[1][0] for each in regions if each)
        elif slot.block > 1:
            longest, region = max(slot.shape(sizes)[0] for _, sizes in self.boxes), None
        else:
            return None
        rows = tuple(each if each.is_replicate() else Shard(0) for each in self.placements)
        return Form((len(self.boxes), longest), rows, needed, region, is_packed=True)

    def _region(self, slot: Slot, box: Box) -> Box | None:
        """A part's block of the slot's whole tensor."""
        if (step := slot.axes.step * slot.block) > 1:
            run = run_in(self.shape, box, range(len(self.shape)))
            if run is None or (slot.block > 1 and run[0] % step and run[0] < run[1]):
                return None
            first, last = (-(-bound // step) for bound in run)
            return (first,), (last - first,)
        kept = [[d for d in dims if slot.axes.has(d)] for dims in slot.merged(len(self.shape))]
        runs = [run for dims in kept if (run := run_in(self.shape, box, dims))]
        if len(runs) < len(kept):
            return None
        return tuple(start for start, _ in runs), tuple(stop - start for start, stop in runs)


def run_in(shape: Shape, box: Box, dims: Sequence[int]) -> tuple[int, int] | None:
    """Where a block starts and stops once these dimensions are merged; None if it has gaps."""
    offsets, sizes = box
    first = last = 0
    for d in dims:
        first, last = first * shape[d] + offsets[d], last * shape[d] + offsets[d] + sizes[d] - 1
    count = math.prod(sizes[d] for d in dims)
    if not count:
        return 0, 0
    return (first, last + 1) if last + 1 - first == count else None


def _placed(placement: Any, slot: Slot, ndim: int) -> Any:
    """The placement that cuts a slot's tensor along the same dimension as its parameter."""
    from torch.distributed.tensor import Replicate, Shard

    if placement.is_replicate() or not slot.axes.has(placement.dim):
        return Replicate()
    holding = (n for n, dims in enumerate(slot.merged(ndim)) if placement.dim in dims)
    is_flat = slot.axes.step * slot.block > 1
    dim = 0 if is_flat else next(holding, 0)
    return placement if dim == placement.dim else Shard(dim)


def _is_same(one: Box | None, other: Box) -> bool:
    return one == other or (one is not None and 0 in one[1] and 0 in other[1])


_known: "WeakKeyDictionary[Any, Parts]" = WeakKeyDictionary()


def parts_for(parameter: Any) -> Parts:
    spec = spec_of(parameter)
    if spec not in _known or _known[spec].mesh is not spec.mesh:
        _known[spec] = Parts(parameter)
    return _known[spec]
