"""Ranges of memory, each with the rank that has its current values, for one step."""

import weakref
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count
from operator import attrgetter

import torch
from torch import Tensor, UntypedStorage

from truestep.strides import byte_range

_end = attrgetter("end")


@dataclass(eq=False)
class Block:
    """The bytes of a storage from `start` to `end`. All ranks give it the same `serial`."""

    serial: int
    reference: "weakref.ref[UntypedStorage]"
    start: int
    end: int
    owner: int | None  # the rank that computes with it
    holder: int | None  # the only rank that has its values; None if all have
    is_pinned: bool  # whether it must stay allocated, as tensors outside of the step point at it

    @property
    def storage(self) -> UntypedStorage:
        storage = self.reference()
        assert storage is not None
        return storage

    def allocate(self) -> None:
        if (storage := self.reference()) is not None and storage.nbytes() < self.end:
            storage.resize_(self.end)

    def release(self) -> None:
        """Free the memory. Its tensors keep their shapes."""
        if not self.is_pinned and self.storage.resizable():
            self.storage.resize_(0)

    def as_tensor(self) -> Tensor:
        self.allocate()
        view = torch.empty(0, dtype=torch.uint8, device=self.storage.device)
        return view.set_(self.storage, self.start, (self.end - self.start,), (1,))


class Blocks:
    """The blocks of one step. They keep no storage alive."""

    def __init__(self) -> None:
        self._serials = count()
        self._by_storage: dict[int, list[Block]] = {}

    def of(self, tensor: Tensor) -> list[Block]:
        """The blocks that a tensor's elements lie in."""
        blocks = self.within(tensor.untyped_storage())
        if not blocks or not tensor.numel():
            return []
        start, end = byte_range(tensor)
        first = last = bisect_right(blocks, start, key=_end)
        while last < len(blocks) and blocks[last].start < end:
            last += 1
        return blocks[first:last]

    def tracks(self, tensor: Tensor) -> bool:
        return bool(self.within(tensor.untyped_storage()))

    def add(self, tensor: Tensor, owner: int | None, holder: int | None, is_pinned: bool) -> Block:
        """One block for all of a tensor's storage."""
        storage = tensor.untyped_storage()
        size = max(storage.nbytes(), byte_range(tensor)[1])
        block = Block(next(self._serials), weakref.ref(storage), 0, size, owner, holder, is_pinned)
        self._by_storage[id(storage)] = [block]
        return block

    def pin(self, owners: Iterable[tuple[Tensor, int]]) -> None:
        """Blocks for parameters and gradients, which may be views of one buffer."""
        new: dict[int, list[Block]] = {}
        for tensor, owner in owners:
            storage = tensor.untyped_storage()
            if tensor.numel() and not self.within(storage):
                reference = weakref.ref(storage)
                block = Block(
                    next(self._serials), reference, *byte_range(tensor), owner, None, True
                )
                new.setdefault(id(storage), []).append(block)
        for key, blocks in new.items():
            merged: list[Block] = []
            for block in sorted(blocks, key=attrgetter("start")):
                if merged and block.start < merged[-1].end:
                    merged[-1].end = max(merged[-1].end, block.end)
                else:
                    merged.append(block)
            self._by_storage[key] = merged

    def forget(self, tensor: Tensor) -> None:
        self._by_storage.pop(id(tensor.untyped_storage()), None)

    def held(self) -> dict[int, tuple[Block, UntypedStorage]]:
        """The living blocks that one rank holds, by serial. The result keeps them alive."""
        return {
            block.serial: (block, storage)
            for blocks in self._by_storage.values()
            for block in blocks
            if block.holder is not None and (storage := block.reference()) is not None
        }

    def within(self, storage: UntypedStorage) -> list[Block]:
        blocks = self._by_storage.get(id(storage), [])
        return blocks if blocks and blocks[0].reference() is storage else []
