"""Averages are shared between names exactly as the model's tensors are, also after a change."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from truestep import names


def follow_sharing(
    live: Mapping[str, Tensor], held: Mapping[str, Tensor], last_seen: Mapping[str, int]
) -> dict[str, Tensor]:
    """`held` again, with one tensor for each of `live`'s. Both have the same names.

    Names that were untied go on from copies of their average. Names that were tied go on from
    the average of the name whose tensor they all hold now, by the ids in `last_seen`, or else
    from that of the first.
    """
    shared: dict[str, Tensor] = {}
    taken: set[int] = set()
    for group, tensor in names.distinct(live):
        heir = next((name for name in group if last_seen.get(name) == id(tensor)), group[0])
        average = held[heir]
        if id(average) in taken:
            average = average.detach().clone()
        taken.add(id(average))
        shared |= dict.fromkeys(group, average)
    return {name: shared[name] for name in live}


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

    @classmethod
    def between(cls, held: Mapping[str, Tensor], live: Mapping[str, Tensor]) -> "Adoption":
        differences = names.compare(held, live)
        return cls(
            kept=tuple(name for name in live if name in held and name not in differences.reshaped),
            added=tuple(differences.only_right),
            reshaped=tuple(differences.reshaped),
            dropped=tuple(differences.only_left),
        )

    def __str__(self) -> str:
        changes = {"added": self.added, "reshaped": self.reshaped, "dropped": self.dropped}
        lines = [f"{change}: {', '.join(found)}" for change, found in changes.items() if found]
        return "\n".join([f"kept: {len(self.kept)} names", *lines])


def inherit(
    adoption: Adoption, live: Mapping[str, Tensor], held: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """The old average for each name of `live` that has one, itself or through a tie."""
    kept = set(adoption.kept)
    inherited: dict[str, Tensor] = {}
    for group, _ in names.distinct(live):
        if heirs := [name for name in group if name in kept]:
            inherited |= {name: held[name if name in kept else heirs[0]] for name in group}
    return inherited
