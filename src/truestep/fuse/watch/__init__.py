"""Running a step's Python so that it changes nothing, and seeing how it treats its parameters.

Each function that the step calls is run from rewritten bytecode, in which loads, stores, calls and
loops go through hooks. So nothing is done and then undone, and no other thread sees a thing.

    rewriting   puts the hooks in; `carried` says which local variables need them
    run         is what the hooks share during one run of the step
    shadow      holds the step's writes to objects from outside, in `notes` and `arrays`
    changes     are those writes and the step's output, to be made once, after the kernels
    early       is what a step has read before its closure, which must not change it
    loops       watches the loops over parameters, for whatever tells one from another
    items, attributes, operators, iteration, calling
                are the hooks. They call each other, as Python's own operations do
    handlers    is the table of our versions of Python's functions, in `library` and `iterables`
    lending     gives native code what it may see of the step's objects
    natives     says which functions can be called as they are, and `effects` deals with the rest
"""

from truestep.fuse.watch import calling, iterables, library  # noqa: F401  They fill the tables.
from truestep.fuse.watch.run import Run

__all__ = ["Run"]
