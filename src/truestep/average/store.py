"""The averaged tensors, kept in step with the names, ties, devices and dtypes of a model.

Under `ts.shard` a rank holds only its shard of each average. Under FSDP2 the averages are DTensors
like the weights, and need nothing special.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, compress
from operator import attrgetter

import torch
from torch import Tensor, nn

from truestep import names
from truestep.average.adoption import Adoption, adoption_of, can_average, predecessors
from truestep.engine import AverageShare
from truestep.engine.survey import native_layouts, prefetch_gradients
from truestep.errors import TruestepError
from truestep.ranks import Communicator, Cut, CutTensor, Rendezvous, assemble, batches, cut_evenly
from truestep.torch_internals.conversion import storage_id
from truestep.torch_internals.distributed import is_dtensor
from truestep.torch_internals.modules import is_fsdp1, reshard

_GATHERED_ELEMENTS = 2**24
_requires_grad = attrgetter("requires_grad")
_shape_dtype_device = attrgetter("shape", "dtype", "device")


@dataclass(eq=False)
class Entry:
    """One tensor of the model under all of its names, with its averages."""

    names: tuple[str, ...]
    live: Tensor
    averaged: bool
    """Otherwise it is copied, and one copy serves every decay."""
    held: list[Tensor]
    """A tensor for each decay, or the one copy. Empty until it is first needed."""
    cut: Cut | None = None
    """With one, `held` has only the shards of this `rank`."""
    rank: int = 0

    def size(self) -> int:
        return self.live.numel()

    def average(self, index: int) -> Tensor:
        return self.held[index if self.averaged else 0]

    def shard_of(self, full: Tensor) -> Tensor:
        """The part of a full tensor that this rank averages."""
        return full if self.cut is None else self.cut.piece(full, self.rank)

    def cut_average(self, index: int) -> CutTensor:
        assert self.cut is not None
        return CutTensor(self.average(index), self.cut, self.rank)


class Store:
    """An entry for each tracked tensor of `model`, with room for `count` decays."""

    def __init__(
        self,
        model: nn.Module,
        count: int,
        trainable_only: bool,
        average_buffers: bool,
        device: torch.device | None,
    ) -> None:
        self.model, self.count, self.device = model, count, device
        self.trainable_only, self.average_buffers = trainable_only, average_buffers
        self.entries: list[Entry] = []
        """A new list whenever any entry, or any tensor in one, is replaced."""
        self.by_name: dict[str, Entry] = {}
        self.shapes: dict[str, torch.Size] = {}
        self.share: AverageShare | None = None
        self._snapshot: names.Snapshot | None = None
        self.adopt()

    def __getstate__(self) -> dict[str, object]:
        if self.comm is not None:
            raise TruestepError(
                "A sharded EMA holds one rank's shards, so it cannot be copied or pickled. Use "
                "ts.save, or call state_dict() on all ranks."
            )
        return vars(self) | {"_snapshot": None, "share": None}

    # Following the model.

    def follow(self) -> None:
        """Catch up with the model. Raises, and changes nothing, if names or shapes differ."""
        if (
            self._snapshot is not None
            and self._snapshot.is_current()
            and _fingerprint(self._lives) == self._fingerprint
            and not _any_trainable(self._frozen)
        ):
            return
        snapshot = self._take_snapshot()
        live = self._tracked(snapshot, self.shapes)
        advice = "If the change is deliberate, call ema.adopt() first."
        names.require_match(self.shapes, live, ("the average", "the model"), advice)
        self._rebuild(snapshot, live, self.by_name)

    def adopt(self) -> Adoption:
        snapshot = self._take_snapshot()
        live = self._tracked(snapshot, {})
        adoption = adoption_of(self.shapes, live)
        self._rebuild(snapshot, live, {name: self.by_name[name] for name in adoption.kept})
        return adoption

    def _take_snapshot(self) -> names.Snapshot:
        modules = [module for _, module in names.named_modules(self.model)]
        if any(map(is_fsdp1, modules)):
            raise TruestepError(
                "FullyShardedDataParallel (FSDP1) hides the parameters in flat ones, so they "
                "cannot be averaged by name. Use torch.distributed.fsdp.fully_shard."
            )
        reshard(modules)
        return names.Snapshot(self.model)

    def _tracked(self, snapshot: names.Snapshot, known: Mapping[str, object]) -> dict[str, Tensor]:
        def is_tracked(slot: names.Registration) -> bool:
            if not slot.is_parameter:
                return slot.persistent and (self.average_buffers or not self.trainable_only)
            # A parameter that is frozen for a while, as in a GAN, keeps its average.
            return not self.trainable_only or slot.tensor.requires_grad or slot.name in known

        tracked = list(filter(is_tracked, snapshot.slots))
        if lazy := [slot.name for slot in tracked if nn.parameter.is_lazy(slot.tensor)]:
            raise TruestepError(
                f"These tensors have no shape yet: {', '.join(lazy)}. Run one forward pass first."
            )
        if sparse := [s.name for s in tracked if s.is_parameter and not _is_dense(s.tensor)]:
            raise TruestepError(
                f"Sparse parameters cannot be averaged: {', '.join(sparse)}. Make them dense, or "
                "register them as buffers, which are copied."
            )
        return {slot.name: slot.tensor for slot in tracked}

    def _rebuild(
        self, snapshot: names.Snapshot, live: dict[str, Tensor], old: Mapping[str, Entry]
    ) -> None:
        """Make new entries for `live`, which go on from the averages of the `old` ones."""
        parameters = {slot.name: slot.tensor for slot in snapshot.slots if slot.is_parameter}
        # A copy of a buffer that is a view of a parameter would overwrite the parameter's average.
        averaged = live.keys() if self.average_buffers else names.overlapping(live, parameters)
        entries: list[Entry] = []
        sources: dict[Entry, Entry] = {}
        for tied, tensor, previous in predecessors(live, {n: id(e.live) for n, e in old.items()}):
            is_averaged = tied[0] in averaged and _is_dense(tensor) and can_average(tensor)
            entries.append(entry := Entry(tied, tensor, is_averaged, []))
            if previous is not None and old[previous].held:
                source = sources[entry] = old[previous]
                entry.cut, entry.rank = source.cut, source.rank
        if self.share is not None:
            _cut_new(entries, self.share)
        taken: set[Entry] = set()
        for entry, source in sources.items():
            entry.held = self._converted(entry, source.held, copy=source in taken)
            taken.add(source)

        by_name = {name: entry for entry in entries for name in entry.names}
        self.entries, self.by_name = entries, {name: by_name[name] for name in live}
        self.shapes = {name: tensor.shape for name, tensor in live.items()}
        self._snapshot = snapshot
        self._lives = [entry.live for entry in entries]
        self._fingerprint = _fingerprint(self._lives)
        self._frozen = [tensor for name, tensor in parameters.items() if name not in live]
        self._on_meta = [name for name, tensor in live.items() if tensor.is_meta]
        self._is_allocated = all(entry.held for entry in entries)

    def _converted(self, entry: Entry, sources: list[Tensor], copy: bool = True) -> list[Tensor]:
        """`sources` as the entry should hold them. The first stands in for any that is missing."""
        live, name = entry.live, entry.names[0]
        if getattr(sources[0], "placements", None) != getattr(live, "placements", None):
            raise TruestepError(
                f"{name} was sharded or converted after its average had started. "
                "Create the EMA afterwards, and carry it over with ts.save and ts.load."
            )
        if self.device is not None and is_dtensor(live):
            raise TruestepError(
                f"{name} is a DTensor, whose average stays on its mesh. Leave out device=."
            )
        # A model that is parked on the meta device must not take the averages' values with it.
        device = self.device or (sources[0].device if live.is_meta else live.device)
        dtype = _at_least_float32(live.dtype) if entry.averaged else live.dtype
        with outside_inference_mode():
            if entry.cut is not None and sources[0].shape != entry.cut.shape_on(entry.rank):
                sources, copy = list(map(entry.shard_of, sources)), True
            return [
                sources[index].detach().to(device, dtype, copy=copy)
                if index < len(sources)
                else sources[0].detach().to(device, dtype, copy=True)
                for index in range(self.count if entry.averaged else 1)
            ]

    # Values.

    def require_values(self) -> None:
        if self._on_meta:
            raise TruestepError(
                f"These tensors are on the meta device, so they have no values to average: "
                f"{', '.join(self._on_meta)}. Materialize and load the model first."
            )

    def allocate(self) -> None:
        """Give each entry that has no tensors yet the model's present values."""
        if self._is_allocated:
            return
        self.require_values()
        for entry in self.entries:
            entry.held = entry.held or self._converted(entry, [entry.live])
        self.entries, self._is_allocated = list(self.entries), True

    def restart(self, entries: Iterable[Entry]) -> None:
        """Set these averages to the model's present values."""
        started = [entry for entry in entries if entry.held]
        self.require_values()
        self.allocate()
        with outside_inference_mode():
            for entry in started:
                for tensor in entry.held:
                    tensor.copy_(entry.shard_of(entry.live))

    def named(self, index: int) -> dict[str, Tensor]:
        """The full averages of one decay by name; see `gather`."""
        full = self.full_averages(self.entries, index)
        return {name: full[entry] for name, entry in self.by_name.items()}

    def full_averages(self, entries: Sequence[Entry], index: int) -> dict[Entry, Tensor]:
        """What `gather` gives, with `_reinterpreted` buffers."""
        return _reinterpreted(dict(self.gather(entries, index)))

    def needed_for(self, name: str) -> list[Entry]:
        """The entries from which `full_averages` computes the one of this name."""
        entry = self.by_name[name]
        is_parameter = isinstance(entry.live, nn.Parameter)
        return [
            entry,
            *(() if is_parameter else _reinterpreting_buffers(self.entries).get(entry, ())),
        ]

    def named_shards(self, index: int, for_save: bool) -> dict[str, Tensor | CutTensor]:
        """What this rank holds of them. Only `for_save` are buffers `_reinterpreted`, in copies."""
        whole = {entry: entry.average(index) for entry in self.entries if not entry.cut}
        whole = _reinterpreted(whole) if for_save else whole
        return {n: e.cut_average(index) if e.cut else whole[e] for n, e in self.by_name.items()}

    # Under `ts.shard`.

    def shard(self, share: AverageShare) -> None:
        """From now on, hold only this rank's shards of the averages. Nothing is communicated."""
        if self.share is None:
            self.share, self._snapshot = share, None
            self.follow()

    @property
    def comm(self) -> Communicator | None:
        """The ranks that the averages are divided among, if they are."""
        return self.share.comm if self.share and any(e.cut for e in self.entries) else None

    def wait_for_ranks(self, entries: Iterable[Entry], call: str) -> None:
        """Before `gather`: raise, and do not hang, if a rank that it needs stays away."""
        cuts = {entry.names[0]: entry.cut for entry in entries if entry.cut}
        if cuts and (comm := self.comm):
            advice = "This EMA is sharded, as its optimizer is."
            with Rendezvous(comm.group, call, advice) as rendezvous:
                comm.require_idle(call)
                rendezvous.require_same(cuts)

    def gather(self, entries: Sequence[Entry], index: int) -> Iterator[tuple[Entry, Tensor]]:
        """Each entry with its full average. Collective if any is cut; those come last."""
        yield from ((entry, entry.average(index)) for entry in entries if not entry.cut)
        if comm := self.comm:
            for batch in batches([e for e in entries if e.cut], Entry.size, _GATHERED_ELEMENTS):
                yield from zip(batch, assemble(comm, [each.cut_average(index) for each in batch]))


@contextmanager
def outside_inference_mode() -> Iterator[None]:
    """Tensors made in here can be updated later, even if the caller is in inference mode."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def _cut_new(entries: Sequence[Entry], share: AverageShare) -> None:
    """Buffers are not cut, because each rank has values of its own in them.

    Nor is a parameter that a buffer reinterprets: a save needs all of it, and gathers nothing.
    """
    replicated = share.replicated([entry.live for entry in entries])
    whole = set(chain.from_iterable(_reinterpreting_buffers(entries).values()))
    alike = [entry for entry in compress(entries, replicated) if entry not in whole]
    new = [entry for entry in alike if entry.averaged and not entry.cut]
    for entry, cut in zip(new, cut_evenly([entry.live for entry in new], share.comm.size)):
        entry.cut, entry.rank = cut, share.comm.rank


def _reinterpreting_buffers(entries: Sequence[Entry]) -> dict[Entry, list[Entry]]:
    """Each buffer that reads a parameter as another dtype, with the parameters in its storage."""
    parameters: dict[int | None, list[Entry]] = {}
    for entry in entries:
        if isinstance(entry.live, nn.Parameter) and not entry.live.is_meta:
            parameters.setdefault(storage_id(entry.live), []).append(entry)
    parameters.pop(None, None)
    found = {}
    for entry in entries:
        live = entry.live
        beside = [] if isinstance(live, nn.Parameter) else parameters.get(storage_id(live), [])
        others = {each.names[0]: each.live for each in beside if each.live.dtype != live.dtype}
        if others and names.overlapping({entry.names[0]: live}, others):
            found[entry] = beside
    return found


def _reinterpreted(full: dict[Entry, Tensor]) -> dict[Entry, Tensor]:
    """These averages, where a buffer that reads parameters as another dtype reads their averages.

    A model that loaded the buffer's own values would lose those averages.
    """
    read = {}
    for buffer, parameters in _reinterpreting_buffers(list(full)).items():
        memory, members = buffer.live.untyped_storage().clone(), (buffer, *parameters)
        views = [
            t.new_empty(0).set_(memory, t.storage_offset(), t.shape, t.stride())
            for t in (each.live for each in members)
        ]
        for view, each in zip(views, members):
            names.write(view, full[each])
        read[buffer] = views[0].to(full[buffer], copy=True)
    return full | read


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided


def _at_least_float32(dtype: torch.dtype) -> torch.dtype:
    narrowest = torch.complex64 if dtype.is_complex else torch.float32
    return narrowest if dtype.itemsize < narrowest.itemsize else dtype


def _fingerprint(tensors: list[Tensor]) -> object:
    """Equal at two times only if no shape, dtype or device has changed in between."""
    return native_layouts(tensors) or list(map(_shape_dtype_device, tensors))


def _any_trainable(parameters: list[Tensor]) -> bool:
    prefetch_gradients(parameters)  # `requires_grad` reads the same records
    return any(map(_requires_grad, parameters))
