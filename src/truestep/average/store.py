"""The averaged tensors, kept in step with the names, ties, devices and dtypes of a model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from operator import attrgetter

import torch
from torch import Tensor, nn

from truestep import names
from truestep.average import spreading
from truestep.average.sharing import Adoption, heirs
from truestep.engine import Share
from truestep.engine.survey import native_layouts
from truestep.errors import TruestepError
from truestep.ranks import Cut, Portion, Team
from truestep.torch_internals.modules import is_fsdp1, reshard

_form = attrgetter("shape", "dtype", "device")
_requires_grad = attrgetter("requires_grad")


@dataclass(eq=False)
class Entry:
    """One tensor of the model, under all of its names."""

    names: tuple[str, ...]
    live: Tensor
    averaged: bool
    """Otherwise it is copied, and one copy serves every decay."""
    held: list[Tensor]
    """A tensor for each decay, or the one copy. Empty until it is first needed."""
    cut: Cut | None = None
    """With one, `held` has only the pieces of this `rank`."""
    rank: int = 0

    def own(self, whole: Tensor) -> Tensor:
        """The part of a whole tensor that this rank averages."""
        return whole if self.cut is None else self.cut.piece(whole, self.rank)

    def portion(self, index: int) -> Portion:
        assert self.cut is not None
        return Portion(self.average(index), self.cut, self.rank)

    def average(self, index: int) -> Tensor:
        return self.held[index if self.averaged else 0]


@contextmanager
def lasting() -> Iterator[None]:
    """Tensors made in here can be updated later, even if the caller is in inference mode."""
    with torch.inference_mode(False), torch.no_grad():
        yield


class Store:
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
        self.share: Share | None = None
        self._snapshot: names.Snapshot | None = None
        self._complete = False
        self.adopt()

    def spread(self, share: Share) -> None:
        """From now on, hold only this rank's share of the averages. Nothing travels."""
        if self.share is None:
            self.share, self._snapshot = share, None
            self.follow()

    def follow(self) -> None:
        """Catch up with the model. Raises, and changes nothing, if names or shapes differ."""
        if (
            self._snapshot is not None
            and self._snapshot.is_current()
            and _forms(self._lives) == self._forms
            and not any(map(_requires_grad, self._frozen))
        ):
            return
        snapshot = self._look()
        tracked = self._tracked(snapshot, self.shapes)
        advice = "If the change is deliberate, call ema.adopt() first."
        live = {slot.name: slot.tensor for slot in tracked}
        names.require_match(self.shapes, live, ("the average", "the model"), advice)
        self._rebuild(snapshot, tracked, self.by_name)

    def adopt(self) -> Adoption:
        snapshot = self._look()
        tracked = self._tracked(snapshot, {})
        adoption = Adoption.between(self.shapes, {slot.name: slot.tensor for slot in tracked})
        self._rebuild(snapshot, tracked, {name: self.by_name[name] for name in adoption.kept})
        return adoption

    def allocate(self) -> None:
        """Give each entry that has no tensors yet the model's present values."""
        if self._complete:
            return
        self.require_values()
        with lasting():
            for entry in self.entries:
                entry.held = entry.held or self._hold(entry, [entry.live])
        self.entries, self._complete = list(self.entries), True

    def restart(self, name: str | None = None) -> None:
        """Set every average, or the one under `name`, to the model's present values."""
        entries = self.entries if name is None else [self.by_name[name]]
        held = [entry for entry in entries if entry.held]
        self.require_values()
        self.allocate()
        with lasting():
            for entry in held:
                for tensor in entry.held:
                    tensor.copy_(entry.own(entry.live))

    def require_values(self) -> None:
        if self._hollow:
            raise TruestepError(
                f"These tensors are on the meta device, so they have no values to average: "
                f"{', '.join(self._hollow)}. Materialize and load the model first."
            )

    @property
    def team(self) -> Team | None:
        return self.share.team if self.share and any(e.cut for e in self.entries) else None

    def named(self, index: int) -> dict[str, Tensor]:
        """Collective, if the averages are spread."""
        wholes = dict(spreading.gathered(self.team, self.entries, index))
        return {name: wholes[entry] for name, entry in self.by_name.items()}

    def in_portions(self, index: int) -> dict[str, Tensor | Portion]:
        own = {e: e.portion(index) if e.cut else e.average(index) for e in self.entries}
        return {name: own[entry] for name, entry in self.by_name.items()}

    def __getstate__(self) -> dict[str, object]:
        if self.team is not None:
            raise TruestepError(
                "A sharded EMA holds one rank's share, so it cannot be copied or pickled. Use "
                "ts.save, or call state_dict() on all ranks."
            )
        return vars(self) | {"_snapshot": None, "share": None}

    def _look(self) -> names.Snapshot:
        modules = [module for _, module in names.named_modules(self.model)]
        if any(map(is_fsdp1, modules)):
            raise TruestepError(
                "FullyShardedDataParallel (FSDP1) hides the parameters in flat ones, so they "
                "cannot be averaged by name. Use torch.distributed.fsdp.fully_shard."
            )
        reshard(modules)
        return names.Snapshot(self.model)

    def _tracked(self, snapshot: names.Snapshot, known: Mapping[str, object]) -> list[names.Slot]:
        def is_tracked(slot: names.Slot) -> bool:
            if not slot.is_parameter:
                return slot.persistent and (self.average_buffers or not self.trainable_only)
            # A parameter that is frozen for a while, as in a GAN, keeps its average.
            return not self.trainable_only or slot.tensor.requires_grad or slot.name in known

        tracked = list(filter(is_tracked, snapshot.slots))
        if unborn := [slot.name for slot in tracked if nn.parameter.is_lazy(slot.tensor)]:
            raise TruestepError(
                f"These tensors have no shape yet: {', '.join(unborn)}. Run one forward pass first."
            )
        if sparse := [s.name for s in tracked if s.is_parameter and not _is_dense(s.tensor)]:
            raise TruestepError(f"Sparse parameters cannot be averaged: {', '.join(sparse)}.")
        return tracked

    def _rebuild(
        self, snapshot: names.Snapshot, tracked: list[names.Slot], old: Mapping[str, Entry]
    ) -> None:
        live = {slot.name: slot.tensor for slot in tracked}
        averaged = {s.name for s in tracked if s.is_parameter or self.average_buffers}
        last_seen = {name: id(entry.live) for name, entry in old.items()}
        entries: list[Entry] = []
        sources: dict[Entry, Entry] = {}
        taken: set[Entry] = set()
        with lasting():
            for group, tensor, heir in heirs(live, last_seen):
                continuous = _is_dense(tensor) and (
                    tensor.is_floating_point() or tensor.is_complex()
                )
                entry = Entry(group, tensor, continuous and not averaged.isdisjoint(group), [])
                if heir is not None and old[heir].held:
                    entry.cut, entry.rank, sources[entry] = old[heir].cut, old[heir].rank, old[heir]
                entries.append(entry)
            if self.share is not None:
                spreading.cut_new(entries, self.share)
            for entry, source in sources.items():
                entry.held = self._hold(entry, source.held, copy=source in taken)
                taken.add(source)
        by_name = {name: entry for entry in entries for name in entry.names}
        self.entries, self.by_name = entries, {name: by_name[name] for name in live}
        self.shapes = {name: tensor.shape for name, tensor in live.items()}
        self._snapshot = snapshot
        self._lives = [entry.live for entry in entries]
        self._forms = _forms(self._lives)
        self._frozen = [s.tensor for s in snapshot.slots if s.is_parameter and s.name not in live]
        self._hollow = [name for name, tensor in live.items() if tensor.is_meta]
        self._complete = all(entry.held for entry in entries)

    def _hold(self, entry: Entry, sources: list[Tensor], copy: bool = True) -> list[Tensor]:
        """`sources` as the entry should hold them. The first stands in for any that is missing."""
        if entry.cut is not None and sources[0].shape != entry.cut.shape_on(entry.rank):
            sources, copy = list(map(entry.own, sources)), True
        live, first = entry.live, sources[0]
        if _layout(first) != _layout(live):
            raise TruestepError(
                f"{entry.names[0]} was sharded or converted after its average had started. "
                "Create the EMA afterwards, and carry it over with ts.save and ts.load."
            )
        if self.device is not None and is_sharded(live):
            raise TruestepError(f"{entry.names[0]} is sharded, so its average cannot take device=.")
        # A model that is parked on the meta device must not take the averages' values with it.
        device = self.device or (first.device if live.is_meta else live.device)
        dtype = _wide(live.dtype) if entry.averaged else live.dtype
        return [
            sources[index].detach().to(device, dtype, copy=copy)
            if index < len(sources)
            else first.detach().to(device, dtype, copy=True)
            for index in range(self.count if entry.averaged else 1)
        ]


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided


def _wide(dtype: torch.dtype) -> torch.dtype:
    narrowest = torch.complex64 if dtype.is_complex else torch.float32
    return narrowest if dtype.itemsize < narrowest.itemsize else dtype


def _layout(tensor: Tensor) -> object:
    """How a DTensor is spread over ranks; None for other tensors."""
    return getattr(tensor, "placements", None)


def is_sharded(tensor: Tensor) -> bool:
    return _layout(tensor) is not None


def _forms(tensors: list[Tensor]) -> object:
    """Equal at two times only if no shape, dtype or device has changed in between."""
    return native_layouts(tensors) or list(map(_form, tensors))
