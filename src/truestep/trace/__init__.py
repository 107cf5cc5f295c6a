"""Into a program: torch code run on values that hold no data."""

from truestep.trace import composites, lowering, reductions  # noqa: F401  They fill LOWERINGS.
from truestep.trace.lowering import POWERS
from truestep.trace.values import LOWERINGS, Graph, Rank, Untraceable, Value, lower

__all__ = ["LOWERINGS", "POWERS", "Graph", "Rank", "Untraceable", "Value", "lower"]
