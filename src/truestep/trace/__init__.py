"""Into a program: torch code run on values that hold no data.

    values       `Value`, which stands for a tensor or a number, and the table `LOWERINGS`
    promotion    torch's rules for dtypes and rounding
    elementwise  the torch functions that are written with the IR's operations
    composites   those that are written with other torch functions
    reductions   those that make one number of a tensor

Built-in rules compute with `Value`s directly. `fuse` adds aliasing and mutation on top, and takes
every value from the same table, so a function that is lowered here serves both.
"""

from truestep.trace import composites  # noqa: F401  It adds to LOWERINGS.
from truestep.trace.elementwise import CASTS, POWERS
from truestep.trace.promotion import category
from truestep.trace.reductions import REDUCING
from truestep.trace.values import LOWERINGS, Graph, Priority, Untraceable, Value, lower

__all__ = [
    "CASTS",
    "LOWERINGS",
    "POWERS",
    "REDUCING",
    "Graph",
    "Priority",
    "Untraceable",
    "Value",
    "category",
    "lower",
]
