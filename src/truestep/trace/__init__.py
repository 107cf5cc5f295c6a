"""Into a program: torch code run on values that hold no data."""

from truestep.trace.lowering import LOWERINGS
from truestep.trace.values import Graph, Rank, Untraceable, Value

__all__ = ["LOWERINGS", "Graph", "Rank", "Untraceable", "Value"]
