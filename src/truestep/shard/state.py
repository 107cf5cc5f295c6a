"""One rank's share of an optimizer's state: which entries are pieces, and moving them."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from truestep.checkpoint import map_with_path
from truestep.engine import name_in, parameter_names
from truestep.errors import TruestepError
from truestep.precision.entries import EncodedEntries
from truestep.program import Program
from truestep.ranks import Communicator, Cut, CutTensor, assemble, recut
from truestep.shard import entries
from truestep.shard.declared import Declared, says_anything
from truestep.shard.entries import Path
from truestep.shard.partition import Partition


class ShardedState:
    """`optimizer.state`, and the `partition` that says which entries are pieces.

    Users may edit the state at any time. This class is the engine's `StateShare`.
    """

    def __init__(self, optimizer: Optimizer, comm: Communicator) -> None:
        self.reference, self.comm = weakref.ref(optimizer), comm  # The optimizer holds this.
        self.partition = Partition()
        self.declared: dict[Tensor, Declared] = {}  # by the programs of the steps so far
        self._seen: dict[Program, set[int]] = {}  # the ids of the parameters of each

    @property
    def optimizer(self) -> Optimizer:
        optimizer = self.reference()
        assert optimizer is not None
        return optimizer

    @property
    def parameters(self) -> list[Tensor]:
        groups = self.optimizer.param_groups
        return list(dict.fromkeys(p for group in groups for p in group["params"]))

    def with_state(self) -> list[Tensor]:
        tables = entries.tables(self.optimizer)
        return [p for p in self.parameters if any(table.get(p) for table in tables)]

    def declare(self, programs: Iterable[tuple[Program | None, list[Tensor]]]) -> bool:
        """Note what a step's programs say of their parameters. True if any of it is new."""
        is_news = False
        for program, parameters in programs:
            if program is None or not says_anything(program):
                continue
            seen = self._seen.setdefault(program, set())
            if seen.issuperset(map(id, parameters)):
                continue
            seen.update(map(id, parameters))
            for p in parameters:
                old = self.declared.get(p, Declared())
                self.declared[p] = old.updated(program)
                is_news |= self.declared[p] != old
        return is_news

    def forget_former(self) -> None:
        """Let go of what was declared for parameters that have left the optimizer."""
        self.declared = {p: self.declared[p] for p in self.parameters if p in self.declared}
        self._seen = {}

    def cut_of(self, parameter: Tensor, path: Path, entry: Tensor) -> Cut | None:
        """How the whole is cut, if this entry is a piece."""
        return self.partition.cut_of_piece(parameter, path, entry, self.comm.rank)

    def piece(self, parameter: Tensor) -> Tensor:
        cut = self.partition.cuts.get(parameter)
        return parameter if cut is None else cut.piece(parameter, self.comm.rank)

    def own_part(self, parameter: Tensor, key: str, whole: Tensor) -> Tensor:
        cut = self.partition.cut_of_whole(parameter, (0, key), whole.shape)
        return whole if cut is None else cut.copy_of_piece(whole, self.comm.rank)

    def whole_like(self, parameter: Tensor, entry: Tensor) -> Tensor | None:
        for path, tensor in entries.entries_of(entries.tables(self.optimizer), parameter):
            if tensor is entry and (cut := self.cut_of(parameter, path, tensor)):
                return cut.empty(cut.shape, entry.dtype, "meta")
        return None

    def walk(self) -> Iterator[tuple[Tensor, Path, Tensor, Cut | None]]:
        """For each tensor of the state: its parameter, its path, the tensor, and its `cut_of`."""
        tables = entries.tables(self.optimizer)
        for p in self._present_and_former():
            for path, tensor in entries.entries_of(tables, p):
                yield p, path, tensor, self.cut_of(p, path, tensor)

    def has_pieces(self) -> bool:
        return any(cut for *_, cut in self.walk())

    def bytes_by_rank(self) -> list[int]:
        sizes, everywhere = [0] * self.comm.size, 0
        for _, _, tensor, cut in self.walk():
            if cut is None:
                everywhere += tensor.numel() * tensor.itemsize
                continue
            for rank in cut.owners:
                sizes[rank] += len(cut.elements(rank)) * tensor.itemsize
        return [size + everywhere for size in sizes]

    def describe_pieces(self) -> dict[str, object]:
        """What all ranks must see alike before any piece travels."""
        names = parameter_names(self.optimizer)
        for place, p in enumerate(self._present_and_former()):
            names.setdefault(id(p), f"former parameter {place}")
        return {
            f"{path[1:]} in the state of {names[id(p)]}": f"{tensor.dtype} {cut}"
            for p, path, tensor, cut in self.walk()
            if cut
        }

    def refuse_reassigned_pieces(self) -> None:
        """Raise if a piece was moved to another parameter, where it would pass for a whole."""
        partition, present = self.partition, set(self.parameters)
        former = [cut for p, cut in partition.cuts.items() if p not in present]
        former += [
            c for p, kept in partition.kept.items() if p not in present for c in kept.values()
        ]
        shapes = {cut.shape_on(self.comm.rank): cut.shape for cut in former}
        for p, path, tensor, _ in self.walk() if shapes else ():
            whole = shapes.get(tuple(tensor.shape), tensor.shape)
            if not partition.divides(p) and tensor.shape not in (whole, p.shape):
                raise TruestepError(
                    f"{path[-1]!r} in the state of {name_in(self.optimizer, p)} has shape "
                    f"{tuple(tensor.shape)}: it is rank {self.comm.rank}'s piece of the state of a "
                    "parameter that has left the optimizer. Sharded state cannot be handed on, as "
                    "by state[new] = state.pop(old). Keep the parameter and assign to its .data; "
                    "or call consolidate_state_dict(to=None) and state_dict() before you replace "
                    "it, and load_state_dict() afterwards."
                )

    def cut_whole_entries(self) -> bool:
        """Keep only this rank's piece of whole tensors that the user has put into the state."""
        cut_of_whole = self.partition.cut_of_whole
        found = any(not cut and cut_of_whole(p, path, t.shape) for p, path, t, cut in self.walk())
        if found:
            self._rewrite(partial(self._moved, self.partition))
        return found

    def must_communicate(self, partition: Partition) -> bool:
        """Whether `repartition` will be collective."""
        return not partition.divides_like(self.partition) and any(
            cut and cut != partition.cut_of_whole(p, path, cut.shape)
            for p, path, _, cut in self.walk()
        )

    def repartition(self, partition: Partition) -> None:
        """Move the state, one tensor at a time, so that no rank ever holds much more."""
        if not partition.divides_like(self.partition):
            self._rewrite(partial(self._moved, partition))
        self.partition = partition

    def gathered(self, receiver: int | None) -> dict[int, Tensor]:
        """Collective. On receivers, a copy of each entry's whole, by the entry's `id`."""
        rank, found = self.comm.rank, list(self.walk())
        pieces = {id(t): CutTensor(t, cut, rank) for _, _, t, cut in found if cut}
        receivers = None if receiver is None else [receiver]
        wholes = assemble(self.comm, list(pieces.values()), receivers, torch.device("cpu"))
        if receiver not in (None, rank):
            return {}
        copies = {id(t): t.detach().clone() for *_, t, cut in found if not cut}
        return copies | dict(zip(pieces, wholes))

    @contextmanager
    def showing(self, change: Callable[[Tensor, Cut | None], Any]) -> Iterator[None]:
        """In here, the optimizer's state has `change(entry, its cut)` in place of each tensor."""
        tables = entries.tables(self.optimizer)
        before = list(map(dict, tables))
        try:
            self._rewrite(lambda p, path, tensor: change(tensor, self.cut_of(p, path, tensor)))
            yield
        finally:
            for table, old in zip(tables, before):
                table.update(old)

    def _present_and_former(self) -> list[Tensor]:
        """The parameters, and those that have left the groups while their state was divided.

        No new partition mentions those, so their state becomes whole, and they can come back.
        """
        keys = (p for table in entries.tables(self.optimizer) for p in table)
        return list(dict.fromkeys([*self.parameters, *filter(self.partition.divides, keys)]))

    def _moved(self, partition: Partition, parameter: Tensor, path: Path, entry: Tensor) -> Tensor:
        rank, old = self.comm.rank, self.cut_of(parameter, path, entry)
        new = partition.cut_of_whole(parameter, path, old.shape if old else entry.shape)
        if old == new:
            return entry
        if old is None:
            assert new is not None
            return entry if entry.shape == new.shape_on(rank) else new.copy_of_piece(entry, rank)
        piece = CutTensor(entry, old, rank)
        return recut(self.comm, piece, new) if new else assemble(self.comm, [piece])[0]

    def _rewrite(self, change: Callable[[Tensor, Path, Tensor], Any]) -> None:
        parameters = self._present_and_former()
        with torch.inference_mode(False), torch.no_grad():
            for which, table in enumerate(entries.tables(self.optimizer)):
                for p in filter(table.__contains__, parameters):
                    old = table[p]
                    table[p] = map_with_path(old, partial(change, p), (which,))
                    if isinstance(old, EncodedEntries):  # A copy of one is a plain dict.
                        table[p] = EncodedEntries(table[p], old.dtype)
