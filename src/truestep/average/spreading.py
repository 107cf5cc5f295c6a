"""The averages of a sharded optimizer's weights: each rank holds an even share of them."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from truestep.engine import Share
from truestep.ranks import Meeting, Team, assemble, cut_evenly

if TYPE_CHECKING:
    from truestep.average.store import Entry

_GATHERED_ELEMENTS = 2**24


def cut_new(entries: Sequence["Entry"], share: Share) -> None:
    """Buffers stay whole, for each rank has values of its own in them."""
    replicated = share.replicated([entry.live for entry in entries])
    new = [e for e, is_alike in zip(entries, replicated) if is_alike and e.averaged and not e.cut]
    for entry, cut in zip(new, cut_evenly([entry.live for entry in new], share.team.size)):
        entry.cut, entry.rank = cut, share.team.rank


def meet(team: Team | None, entries: Sequence["Entry"], call: str) -> None:
    """Wait for all ranks, if any of these averages has to be gathered."""
    cuts = {entry.names[0]: entry.cut for entry in entries if entry.cut}
    if team is not None and cuts:
        with Meeting(team.group, call, "This EMA is sharded, as its optimizer is.") as meeting:
            meeting.require_same(cuts)


def gathered(
    team: Team | None, entries: Sequence["Entry"], index: int
) -> Iterator[tuple["Entry", Tensor]]:
    """Collective, after `meet`. Each entry's whole average, a bounded number at a time."""
    yield from ((entry, entry.average(index)) for entry in entries if not entry.cut)
    spread = [entry for entry in entries if entry.cut]
    batch: list[Entry] = []
    elements = 0
    for entry in spread:
        batch.append(entry)
        elements += entry.live.numel()
        if team is not None and (elements >= _GATHERED_ELEMENTS or entry is spread[-1]):
            yield from zip(batch, assemble(team, [each.portion(index) for each in batch]))
            batch, elements = [], 0
