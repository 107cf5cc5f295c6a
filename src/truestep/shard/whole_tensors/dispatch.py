"""Running each of a step's operations on the one rank that has its tensors.

Every rank runs the optimizer's whole step, and so takes the same way through its Python. An
operation on one rank's tensors is carried out there; the others get results of the right shape
with no memory. Where an operation needs values that another rank has, or Python reads a value,
they are sent first. Nothing is assumed about the step, so the result is always the plain one.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truestep.engine import PLAIN_TYPES
from truestep.errors import TruestepError
from truestep.ranks import Communicator, Cut, spreading
from truestep.shard.entries import is_plain
from truestep.shard.whole_tensors.blocks import Block, Blocks
from truestep.strides import byte_range
from truestep.torch_internals.modes import unobserved
from truestep.torch_internals.operators import (
    TorchDispatchMode,
    Traits,
    results_in_place,
    traits_of,
    written_by,
)

_RESULTS_KEPT = 1 << 14

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class _Meta(NamedTuple):
    """All of a tensor but its values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device_type: str


class RunOnOwner(TorchDispatchMode):
    """One step. `vote` raises on all ranks unless they pass it the same number.

    `known` outlives the step. It has the shapes of the results for each kind of call.
    """

    def __init__(
        self, comm: Communicator, vote: Callable[[int], None], known: dict[str, Any]
    ) -> None:
        super().__init__()
        self.comm, self._vote, self._known = comm, vote, known
        self.blocks = Blocks()
        self.bytes_sent = 0
        self.has_written = False
        self.replicated_because = ""
        self._history = 0  # a checksum of the operations that have run on one rank

    def __torch_dispatch__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, traits = kwargs or {}, traits_of(func)
        if traits.is_collective and not self.replicated_because:
            raise TruestepError(
                f"This optimizer's step makes collectives of its own ({traits.name}), which would "
                "cross those of ts.shard. It divides its work among the ranks already, or expects "
                "them to differ: leave out ts.shard, or turn its distributed mode off."
            )
        tensors = list(tensors_among((args, kwargs)))
        if odd := [t for t in tensors if not is_plain(t)]:
            kind = "sparse tensor" if type(odd[0]) in PLAIN_TYPES else type(odd[0]).__name__
            self.replicate(f"its step computes with a {kind}")
        if self.replicated_because:
            return func(*args, **kwargs)
        if traits.is_composite:  # Seen only in inference mode.
            with self:
                return func.decompose(*args, **kwargs)
        if traits.is_view or (traits.reshapes and not traits.changes_storage):
            return self._view(func, args, kwargs)
        if traits.is_over_lists and traits.is_predictable and _splits(args, kwargs):
            return self._item_by_item(func, traits, args, kwargs)
        return self._run_on(func, traits, (args, kwargs), self._choose_rank(traits, args, kwargs))

    def fetch(self, blocks: Iterable[Block]) -> None:
        """Collective, if one rank alone holds any of these: give all ranks their values."""
        held = {block.serial: block for block in blocks if block.holder is not None}
        if not held:
            return
        with unobserved():
            self.compare_history([(b.serial, b.holder, b.end - b.start) for b in held.values()])
            memory = [(block.as_tensor(), block.holder or 0) for block in held.values()]
            transfer = spreading(self.comm, [(Cut.whole(t, holder), t) for t, holder in memory])
            transfer.run()
        self.bytes_sent += transfer.bytes_sent
        for block in held.values():
            block.holder = None

    def fetch_tensors(self, tensors: Iterable[Tensor]) -> None:
        if not self.replicated_because:
            with unobserved():
                self.fetch([b for t in tensors if is_plain(t) for b in self.blocks.of(t)])

    def fetch_all_but(self, spared: Iterable[int] = ()) -> set[int]:
        """Collective. Fetch all blocks but those that every rank spares. Returns their serials."""
        held = self.blocks.held()
        self.compare_history("all")
        # Garbage in a cycle may be gone on one rank and not yet on another.
        found = self.comm.gather((list(held), list(spared)))
        living, unused = (set.intersection(*map(set, sets)) for sets in zip(*found))
        self.fetch(held[serial][0] for serial in sorted(living - unused))
        return unused

    def replicate(self, reason: str) -> None:
        """Collective. From here on, every rank has everything and computes everything."""
        if not self.replicated_because:
            self.replicated_because = reason
            with unobserved():
                self.fetch_all_but()

    def compare_history(self, detail: object) -> None:
        """Collective. Raises unless all ranks have come here by the same operations."""
        self._note(detail)
        self._vote(self._history)

    def _note(self, detail: object) -> None:
        self._history = zlib.crc32(repr(detail).encode(), self._history)

    def _choose_rank(
        self, traits: Traits, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> int | None:
        """The owner of what is written or else of the largest operand; None for every rank."""
        if not traits.is_predictable or traits.reshapes:
            return None
        written = list(tensors_among(written_by(traits, args, kwargs)))
        if not all(map(self._fits_a_block, written)):
            return None
        claims = [
            (t.numel() > 1 and any(t is w for w in written), t.numel(), block.owner)
            for t in tensors_among((args, kwargs))
            for block in self.blocks.of(t)
            if block.owner is not None and (t.numel() > 1 or block.holder is not None)
        ]
        return max(claims, key=lambda claim: claim[:2])[2] if claims else None

    def _fits_a_block(self, tensor: Tensor) -> bool:
        if not self.blocks.tracks(tensor):
            return bool(tensor.numel())
        start, end = byte_range(tensor)
        return any(block.start <= start and end <= block.end for block in self.blocks.of(tensor))

    def _run_on(self, func: Any, traits: Traits, call: Arguments, runner: int | None) -> Any:
        """Run an operation on one rank, or on all for None, and record who has its results."""
        args, kwargs = call
        blocks = [block for t in tensors_among(call) for block in self.blocks.of(t)]
        if runner is None:
            self.fetch(blocks)
            return self._everywhere(func, traits, call)
        self.fetch(block for block in blocks if block.holder != runner)
        self._note((traits.name, runner, [block.serial for block in blocks]))
        self.has_written = True
        is_here, written = runner == self.comm.rank, written_by(traits, args, kwargs)
        before = _mapped(_meta, written) if traits.has_out else None
        results = func(*args, **kwargs) if is_here else None
        if traits.has_out and _mapped(_meta, written) != before:
            raise TruestepError(f"{traits.name} has resized its out=; give it the right shape.")
        for tensor in tensors_among(written):
            for block in self.blocks.of(tensor) or [self.blocks.add(tensor, None, None, True)]:
                block.owner = runner if block.owner is None or tensor.numel() == 1 else block.owner
                block.holder = runner
                if not is_here:
                    block.release()
        if traits.returns_written:
            return results if is_here else results_in_place(func, written)
        metas = self._result_metas(traits, call, runner, results)
        real = tensors_among(results) if is_here else None
        return _mapped(partial(self._result, traits, call, runner, real), metas)

    def _result_metas(self, traits: Traits, call: Arguments, runner: int, results: Any) -> Any:
        """The runner tells the others what its results are like, once for each kind of call."""
        key = repr((traits.name, _mapped(_signature, call)))
        if key not in self._known:
            if len(self._known) >= _RESULTS_KEPT:
                self._known.clear()
            with unobserved():
                self.compare_history(key)
                self._known[key] = self.comm.gather(_mapped(_meta, results))[runner]
        return self._known[key]

    def _everywhere(self, func: Any, traits: Traits, call: Arguments) -> Any:
        results = func(*call[0], **call[1])
        if traits.reshapes or traits.has_out:  # The storage may have another size now.
            for tensor in tensors_among(call):
                blocks = self.blocks.within(tensor.untyped_storage())
                if all(block.holder is None for block in blocks):
                    self.blocks.forget(tensor)
        # The ranks may have drawn other numbers, so all will take the weights that the owner has.
        for tensor in tensors_among(written_by(traits, *call)) if traits.is_random else ():
            for block in self.blocks.of(tensor):
                block.holder = block.owner if block.is_pinned else block.holder
        for tensor in tensors_among(results) if not traits.writes else ():
            if is_plain(tensor) and tensor.numel() > 1 and not self.blocks.tracks(tensor):
                self.blocks.add(tensor, None, None, is_pinned=False)
        return results

    def _result(self, traits: Traits, call: Arguments, runner: int, real: Any, meta: Any) -> Any:
        """The next `real` result in the expected strides; on other ranks, one without memory."""
        if meta is None:
            return None
        tensor = None if real is None else next(real)
        if tensor is not None and (tensor.shape, tensor.dtype) != (meta.shape, meta.dtype):
            raise TruestepError(
                f"{traits.name} gave {meta.dtype} {meta.shape} before, and now {tensor.dtype} "
                f"{tuple(tensor.shape)} for like arguments. Use this optimizer unsharded."
            )
        if tensor is None or not _matches(tensor, meta):
            device = _device(call, meta.device_type)
            made = torch.empty_strided(meta.shape, meta.strides, dtype=meta.dtype, device=device)
            tensor = made if tensor is None else made.copy_(tensor)
        if tensor.numel():
            block = self.blocks.add(tensor, runner, runner, is_pinned=False)
            if real is None:
                block.release()
        return tensor

    def _view(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """torch makes no view of a storage that is too small, so it gets its size for a moment."""
        blocks = (
            self.blocks.within(args[0].untyped_storage()) if isinstance(args[0], Tensor) else []
        )
        released = [block for block in blocks if not block.storage.nbytes()]
        for block in released:
            block.allocate()
        try:
            return func(*args, **kwargs)
        finally:
            for block in released:
                block.release()

    def _item_by_item(
        self, func: Any, traits: Traits, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """A foreach or fused call, as one call for each rank that has some of its members."""

        def of(members: list[int]) -> Arguments:
            def pick(value: Any) -> Any:
                return [value[member] for member in members] if _is_filled_list(value) else value

            return tuple(map(pick, args)), {key: pick(value) for key, value in kwargs.items()}

        members_of: dict[int | None, list[int]] = {}
        for member in range(len(args[0])):
            members_of.setdefault(self._choose_rank(traits, *of([member])), []).append(member)
        results: dict[int, Any] = {}
        for runner, members in members_of.items():
            results.update(zip(members, self._run_on(func, traits, of(members), runner) or ()))
        return None if traits.returns_written else [results[member] for member in sorted(results)]


def tensors_among(value: Any) -> Iterator[Tensor]:
    """The tensors in a call's arguments or results."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_among(item)


def _mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """A call's arguments or results, with `change` applied to all that is not a container."""
    if isinstance(value, dict):
        return {key: _mapped(change, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)([_mapped(change, item) for item in value])
    return change(value)


def _is_filled_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0


def _splits(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether each list has one item for each member, and no tensor has."""
    values = [*args, *kwargs.values()]
    lengths = {len(value) for value in values if _is_filled_list(value)}
    has_vector = any(isinstance(value, Tensor) and value.ndim for value in values)
    return _is_filled_list(args[0]) and len(lengths) == 1 and not has_vector


def _matches(tensor: Tensor, meta: _Meta) -> bool:
    size = tensor.untyped_storage().nbytes()
    return (
        tensor.stride() == meta.strides and byte_range(tensor) == (0, size) and not tensor.is_conj()
    )


def _device(call: Arguments, kind: str) -> torch.device:
    """This rank's own device of the kind that the runner's result is on."""
    devices = [call[1].get("device"), *(tensor.device for tensor in tensors_among(call))]
    return next((d for d in devices if d is not None and d.type == kind), torch.device(kind))


def _meta(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return _Meta(tuple(value.shape), value.stride(), value.dtype, value.device.type)


def _signature(value: Any) -> Any:
    """All that the shapes of results can depend on. A float changes at every step."""
    if isinstance(value, torch.device):
        return value.type
    return float if isinstance(value, float) else _meta(value)
