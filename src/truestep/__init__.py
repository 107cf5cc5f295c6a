"""Everything that happens to a PyTorch model's weights after `backward()`."""

from truestep import optim
from truestep.average import EMA, NameMatchedAveragedModel
from truestep.backward import step_in_backward
from truestep.checkpoint import latest, load, save
from truestep.engine import grad_norm
from truestep.errors import TruestepError, TruestepWarning
from truestep.explain import explain
from truestep.fuse import Fused, fuse
from truestep.move import keep_ties, materialize, move
from truestep.names import ties
from truestep.shard import shard
from truestep.verify import verify

__version__ = "0.1.0"

__all__ = [
    "EMA",
    "Fused",
    "NameMatchedAveragedModel",
    "TruestepError",
    "TruestepWarning",
    "explain",
    "fuse",
    "grad_norm",
    "keep_ties",
    "latest",
    "load",
    "materialize",
    "move",
    "optim",
    "save",
    "shard",
    "step_in_backward",
    "ties",
    "verify",
]
