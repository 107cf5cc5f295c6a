"""Which average a tensor goes on from after the model's ties or names have changed."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor

from truestep import names
from truestep.names.matching import Shaped


def can_average(tensor: Tensor) -> bool:
    """Integers and bools are copied, because an average would be truncated."""
    return tensor.is_floating_point() or tensor.is_complex()


def predecessors(
    live: Mapping[str, Tensor], last_seen: Mapping[str, int]
) -> Iterator[tuple[tuple[str, ...], Tensor, str | None]]:
    """Each live tensor with its names, and the name whose average it goes on from, if any.

    `last_seen` has the names that have an average, with the id of the tensor that each then held.
    Of names that were tied since, the one whose tensor they all hold now wins, or else the first.
    """
    for group, tensor in names.distinct(live):
        known = [name for name in group if name in last_seen]
        survivors = [name for name in known if last_seen[name] == id(tensor)]
        yield group, tensor, next(iter(survivors or known), None)


@dataclass(frozen=True)
class Adoption:
    """What became of each name when an average adopted a model's new structure."""

    kept: tuple[str, ...]
    """Their averages go on."""
    added: tuple[str, ...]
    """They are new, and start from the model's present values."""
    reshaped: tuple[str, ...]
    """Their shape changed, so they start again from the model's present values."""
    dropped: tuple[str, ...]
    """The model no longer has them."""

    def __str__(self) -> str:
        changes = {"added": self.added, "reshaped": self.reshaped, "dropped": self.dropped}
        lines = [f"{change}: {', '.join(found)}" for change, found in changes.items() if found]
        return "\n".join([f"kept: {len(self.kept)} names", *lines])


def adoption_of(held: Shaped, live: Mapping[str, Tensor]) -> Adoption:
    differences = names.compare(held, live)
    return Adoption(
        kept=tuple(name for name in live if name in held and name not in differences.reshaped),
        added=tuple(differences.only_right),
        reshaped=tuple(differences.reshaped),
        dropped=tuple(differences.only_left),
    )
