"""Which of an optimizer's state is a piece of something larger, and moving it between ranks."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from truestep.engine import Refused, name_in, parameter_names
from truestep.optim import RuleOptimizer
from truestep.ranks import Communicator, Cut, CutTensor, assemble, recut
from truestep.shard import entries
from truestep.shard.entries import Path
from truestep.shard.partition import can_cut, even_shares, whole_shares

Order = Callable[[Any, Tensor], Sequence[int] | None]
"""How to lay out a stored tensor of a parameter's state. Products round by their layouts."""


@dataclass
class Division:
    """Where the state is. What it does not mention is on every rank.

    With even shares, a parameter has one of the `cuts`, and its entries of the piece's shape are
    pieces. With whole tensors it has an owner, and `kept` says which entries one rank keeps; the
    others hold an empty tensor in their place.
    """

    whole_because: str = ""
    replicated_because: str = ""
    cuts: dict[Tensor, Cut] = field(default_factory=dict)
    owners: dict[Tensor, int] = field(default_factory=dict)
    kept: dict[Tensor, dict[Path, Cut]] = field(default_factory=dict)

    def without_state(self) -> "Division":
        return Division(self.whole_because, self.replicated_because)


class Holdings:
    def __init__(self, optimizer: Optimizer, comm: Communicator) -> None:
        self.optimizer, self.comm = optimizer, comm
        self.division = Division()

    @property
    def parameters(self) -> list[Tensor]:
        groups = self.optimizer.param_groups
        return list(dict.fromkeys(p for group in groups for p in group["params"]))

    def _holders(self) -> list[Tensor]:
        """The parameters, and those that have left the groups while their state was divided.

        No new division mentions those, so their state becomes whole, and they can come back.
        """
        cuts, kept = self.division.cuts, self.division.kept
        divided = (p for t in entries.tables(self.optimizer) for p in t if p in cuts or p in kept)
        return list(dict.fromkeys([*self.parameters, *divided]))

    def stateful(self) -> list[Tensor]:
        tables = entries.tables(self.optimizer)
        return [p for p in self.parameters if any(table.get(p) for table in tables)]

    def cut_of(self, parameter: Tensor, path: Path, tensor: Tensor) -> Cut | None:
        """How the whole is cut, if this entry is a piece."""
        cut = self.division.cuts.get(parameter) or self.division.kept.get(parameter, {}).get(path)
        return cut if cut and tensor.shape == cut.shape_on(self.comm.rank) else None

    def walk(self) -> Iterator[tuple[Tensor, Path, Tensor, Cut | None]]:
        tables = entries.tables(self.optimizer)
        for p in self._holders():
            for path, tensor in entries.entries_of(tables, p):
                yield p, path, tensor, self.cut_of(p, path, tensor)

    def has_pieces(self) -> bool:
        return any(cut for *_, cut in self.walk())

    def bytes_by_rank(self) -> list[int]:
        sizes, everywhere = [0] * self.comm.size, 0
        for _, _, tensor, cut in self.walk():
            everywhere += 0 if cut else tensor.numel() * tensor.itemsize
            for rank in cut.owners if cut else ():
                sizes[rank] += len(cut.elements(rank)) * tensor.itemsize  # type: ignore[union-attr]
        return [size + everywhere for size in sizes]

    def plan(self, active: Collection[Tensor], whole_because: str = "") -> Division:
        """The division for these parameters, given the state that is here."""
        now, tables = self.division, entries.tables(self.optimizer)
        whole = {
            p: dict(entries.entries_of(tables, p))
            for p in active
            if p not in now.cuts and p not in now.kept
        }
        division = self._plan(active, whole, whole_because)
        for p, owner in division.owners.items():
            if p in now.kept:
                division.kept[p] = now.kept[p]
            elif p in now.cuts:
                cut = now.cuts[p]._replace(first=owner, bounds=(0, now.cuts[p].bounds[-1]))
                found = entries.entries_of(tables, p)
                division.kept[p] = {path: cut for path, t in found if self.cut_of(p, path, t)}
        return division

    def plan_pieces(self, active: Collection[Tensor]) -> Division:
        """Back from whole tensors to even shares."""
        whole = {p: [] for p in self._holders()}  # type: ignore[var-annotated]
        for p, _, tensor, cut in self.walk():
            whole[p] += [] if cut else [tensor]
        if entries.aliased(whole, entries.beside_state(self.optimizer)):
            raise Refused("A tensor of its state is another tensor as well, so it cannot be cut.")
        return Division(cuts=even_shares(self.optimizer.param_groups, active, self.comm.size))

    def plan_arrival(
        self, states: Mapping[Tensor, Any], staying: Collection[Tensor], order: Order | None
    ) -> Division:
        """The division once these whole states, real or stored, have replaced all but `staying`."""
        whole = {p: dict(entries.leaves(state, (0,))) for p, state in states.items() if state}
        division = self._plan({*whole, *staying}, whole, "", order)
        for p in staying:
            for name in ("cuts", "owners", "kept"):
                new, old = getattr(division, name), getattr(self.division, name)
                new.pop(p, None)
                new.update({p: old[p]} if p in old else {})
        return division

    def _plan(
        self,
        active: Collection[Tensor],
        whole: Mapping[Tensor, dict[Path, Any]],
        reason: str,
        order: Order | None = None,
    ) -> Division:
        now, groups, ranks = self.division, self.optimizer.param_groups, self.comm.size
        if now.replicated_because:
            return now.without_state()
        states = {p: list(found.values()) for p, found in whole.items()}
        others = entries.beside_state(self.optimizer) if any(states.values()) else ()
        shared = entries.aliased(states, others)
        reason = now.whole_because or reason or self._obstacle(whole, shared)
        if not reason:
            return Division(cuts=even_shares(groups, active, ranks))
        owners = whole_shares(groups, active, ranks, now.owners)
        kept = {
            p: {
                path: _whole_cut(leaf, p, owners[p], order)
                for path, leaf in found.items()
                if leaf.numel() > 1 and id(leaf) not in shared and _is_dense(leaf)
            }
            for p, found in whole.items()
            if p in owners
        }
        return Division(reason, owners=owners, kept=kept)

    def _obstacle(self, whole: Mapping[Tensor, dict[Path, Any]], shared: set[int]) -> str:
        """Why this state is of no program, so that it cannot be cut through."""
        for p, found in whole.items() if not isinstance(self.optimizer, RuleOptimizer) else ():
            for path, leaf in found.items():
                is_odd = tuple(leaf.shape) != p.shape or not _is_dense(leaf)
                if leaf.numel() > 1 and can_cut(p) and (is_odd or id(leaf) in shared):
                    fault = "is not shaped like it" if is_odd else "is another tensor as well"
                    return f"{path[-1]!r} in the state of {name_in(self.optimizer, p)} {fault}"
        return ""

    def describe_pieces(self) -> dict[str, object]:
        """What all ranks must see alike before any piece travels."""
        names = parameter_names(self.optimizer)
        for place, p in enumerate(self._holders()):
            names.setdefault(id(p), f"former parameter {place}")
        return {
            f"{path[1:]} in the state of {names[id(p)]}": f"{tensor.dtype} {cut}"
            for p, path, tensor, cut in self.walk()
            if cut
        }

    def cut_strays(self) -> None:
        """Keep only this rank's part of whole tensors that the user has put into the state."""
        division = self.division
        if any(not cut and target(division, p, path, t.shape) for p, path, t, cut in self.walk()):
            self._rewrite(partial(self._moved, division))

    def must_move(self, division: Division) -> bool:
        """Whether `rearrange` will be collective."""
        if division.cuts == self.division.cuts and division.kept == self.division.kept:
            return False
        return any(
            cut and cut != target(division, p, path, cut.shape) for p, path, _, cut in self.walk()
        )

    def rearrange(self, division: Division) -> None:
        """Move the state, one tensor at a time, so that no rank ever holds much more."""
        if division.cuts != self.division.cuts or division.kept != self.division.kept:
            self._rewrite(partial(self._moved, division))
        self.division = division

    def _moved(self, division: Division, parameter: Tensor, path: Path, tensor: Tensor) -> Tensor:
        rank, old = self.comm.rank, self.cut_of(parameter, path, tensor)
        new = target(division, parameter, path, old.shape if old else tuple(tensor.shape))
        if old == new:
            return tensor
        if old is None:
            assert new is not None
            return tensor if tensor.shape == new.shape_on(rank) else new.copy_of_piece(tensor, rank)
        part = CutTensor(tensor, old, rank)
        return recut(self.comm, part, new) if new else assemble(self.comm, [part])[0]

    def gathered(self, receiver: int | None) -> dict[int, Tensor]:
        """Collective. On receivers, a copy in host memory of each entry's whole, by its `id`."""
        rank, found = self.comm.rank, list(self.walk())
        parts = {id(t): CutTensor(t, cut, rank) for _, _, t, cut in found if cut}
        receivers = None if receiver is None else [receiver]
        wholes = assemble(self.comm, list(parts.values()), receivers, torch.device("cpu"))
        if receiver not in (None, rank):
            return {}
        return {id(t): t.detach().clone() for *_, t, cut in found if not cut} | dict(
            zip(parts, wholes)
        )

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

    def _rewrite(self, change: Callable[[Tensor, Path, Tensor], Any]) -> None:
        parameters = self._holders()
        with torch.inference_mode(False), torch.no_grad():
            for which, table in enumerate(entries.tables(self.optimizer)):
                for p in filter(table.__contains__, parameters):
                    table[p] = entries.replaced(table[p], (which,), partial(change, p))


def target(division: Division, parameter: Tensor, path: Path, shape: Any) -> Cut | None:
    """How a division cuts an entry whose whole has this shape."""
    cut = division.cuts.get(parameter) or division.kept.get(parameter, {}).get(path)
    return cut if cut and cut.shape == tuple(shape) else None


def _whole_cut(leaf: Any, parameter: Tensor, owner: int, order: Order | None) -> Cut:
    if not isinstance(leaf, Tensor):
        dimensions = (order and order(leaf, parameter)) or range(len(leaf.shape))
        leaf = torch.empty_permuted(leaf.shape, tuple(dimensions), device="meta")
    return Cut.whole(leaf, owner)


def _is_dense(leaf: Any) -> bool:
    return not isinstance(leaf, Tensor) or can_cut(leaf)
