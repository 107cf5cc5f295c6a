"""What processes do together: cutting tensors among them, moving the pieces, and agreeing."""

from truestep.ranks.cuts import Cut, Portion, cut_evenly, deal_whole
from truestep.ranks.meeting import Meeting
from truestep.ranks.route import Route, assemble, recut
from truestep.ranks.team import Team, differences, digest

__all__ = [
    "Cut",
    "Meeting",
    "Portion",
    "Route",
    "Team",
    "assemble",
    "cut_evenly",
    "deal_whole",
    "differences",
    "digest",
    "recut",
]
