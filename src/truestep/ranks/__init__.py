"""What processes do together, whatever the tensors are for. Read in this order:

- `cuts`: which rank holds which piece of a tensor. Nothing is communicated.
- `communicator`: a process group, and the small collectives of a step.
- `transfer`, `gathering`: how pieces reach other ranks, by gloo and on devices.
- `collecting`: bringing a tensor together on one rank, for work that needs all of it.
- `rendezvous`: calls that users may forget on some ranks, such as a save, which must not hang.
- `disagreement`: the wording of errors about ranks that differ.
"""

from truestep.ranks.collecting import Box, Collecting, Spread, block
from truestep.ranks.communicator import Communicator
from truestep.ranks.cuts import Cut, CutTensor, assign_owners, cut_evenly, divide, outermost_first
from truestep.ranks.disagreement import digest
from truestep.ranks.rendezvous import Rendezvous
from truestep.ranks.transfer import Transfer, assemble, batches, recut, spreading

__all__ = [
    "Box",
    "Collecting",
    "Communicator",
    "Cut",
    "CutTensor",
    "Rendezvous",
    "Spread",
    "Transfer",
    "assemble",
    "assign_owners",
    "batches",
    "block",
    "cut_evenly",
    "digest",
    "divide",
    "outermost_first",
    "recut",
    "spreading",
]
