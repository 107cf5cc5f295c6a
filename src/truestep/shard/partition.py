"""Which rank holds which part of an optimizer's state."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from truestep.ranks import Cut
from truestep.shard.declared import Declared, cut_of_slot
from truestep.shard.entries import Path, is_plain


@dataclass
class Partition:
    """Where the state is. What it does not mention is on every rank.

    With even shares, a parameter has one of the `cuts`. Its state is cut to match: as `declared`
    says, and otherwise like the parameter if it has that shape. With whole tensors it has one of
    the `owners`, and `kept` says which entries one rank keeps; the others hold an empty tensor in
    their place.
    """

    whole_because: str = ""
    replicated_because: str = ""
    cuts: dict[Tensor, Cut] = field(default_factory=dict)
    declared: dict[Tensor, Declared] = field(default_factory=dict)
    owners: dict[Tensor, int] = field(default_factory=dict)
    kept: dict[Tensor, dict[Path, Cut]] = field(default_factory=dict)

    def divides(self, parameter: Tensor) -> bool:
        return parameter in self.cuts or parameter in self.kept

    def divides_like(self, other: "Partition") -> bool:
        return (self.cuts, self.declared, self.kept) == (other.cuts, other.declared, other.kept)

    def without_state(self) -> "Partition":
        return Partition(self.whole_because, self.replicated_because)

    def cut_of_whole(self, parameter: Tensor, path: Path, shape: Sequence[int]) -> Cut | None:
        """How to cut an entry whose whole has this shape. None if every rank keeps it."""
        cut = self._cut(parameter, path)
        return cut if cut and cut.shape == tuple(shape) else None

    def cut_of_piece(self, parameter: Tensor, path: Path, entry: Tensor, rank: int) -> Cut | None:
        """How the whole was cut, if this entry is the rank's piece of it."""
        cut = self._cut(parameter, path)
        return cut if cut and entry.shape == cut.shape_on(rank) else None

    def _cut(self, parameter: Tensor, path: Path) -> Cut | None:
        if (cut := self.cuts.get(parameter)) is None:
            return self.kept.get(parameter, {}).get(path)
        declared = self.declared.get(parameter)
        slot = declared and declared.slot_at(path)
        return cut_of_slot(slot, cut) if slot else cut


def single_numbers(tensors: Iterable[Tensor]) -> list[tuple[Cut, Tensor]]:
    """Those of one element. Every rank updates them, and takes rank 0's so that none can drift."""
    return [(Cut.whole(t, 0), t) for t in tensors if is_plain(t) and t.numel() == 1]


def can_cut(tensor: Tensor) -> bool:
    """Every rank updates the others itself: single numbers, and tensors of special kinds."""
    return tensor.numel() > 1 and is_plain(tensor)
