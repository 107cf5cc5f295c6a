"""Into a program: torch code run on values that hold no data.

    values       `Value`, which stands for a tensor or a number, and the table `LOWERINGS`
    shapes       a value's shape, in terms of its parameter's dimensions
    promotion    torch's rules for dtypes and rounding
    elementwise  the torch functions that are written with the IR's operations
    composites   those that are written with other torch functions
    reductions   those that reduce a tensor, or some of its dimensions
    views        those that change a shape, and outer products

Built-in rules compute with `Value`s directly. `fuse` adds aliasing and mutation on top, and takes
every value from the same table, so a function that is lowered here serves both.
"""

from truestep.trace import composites, views  # noqa: F401  They fill the tables.
from truestep.trace.elementwise import CASTS, POWERS
from truestep.trace.promotion import category
from truestep.trace.reductions import REDUCING
from truestep.trace.shapes import Clash, Dims, Every, ParameterShape, ShapeUse, Untraceable
from truestep.trace.values import LOWERINGS, SHAPING, Graph, Priority, Value, lower

__all__ = [
    "CASTS",
    "LOWERINGS",
    "POWERS",
    "REDUCING",
    "SHAPING",
    "Clash",
    "Dims",
    "Every",
    "Graph",
    "ParameterShape",
    "Priority",
    "ShapeUse",
    "Untraceable",
    "Value",
    "category",
    "lower",
]
