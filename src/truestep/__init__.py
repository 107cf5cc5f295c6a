"""Everything that happens to a PyTorch model's weights after `backward()`."""

from truestep.errors import TruestepError, TruestepWarning
from truestep.names import ties

__version__ = "0.1.0"

__all__ = [
    "TruestepError",
    "TruestepWarning",
    "ties",
]
