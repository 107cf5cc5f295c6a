"""Running a step's Python so that it changes nothing, and seeing how it treats its parameters.

Each function that the step calls is run from rewritten bytecode, in which loads, stores, calls and
loops go through hooks. So nothing is done and then undone, and no other thread sees a thing.

    library, iterables, output
                are our versions of Python's functions, listed in `handlers`
    changes     are the step's writes and its output, to be made once, after the kernels
    early       is what a step has read before its closure, which must not change it
    calling, operators, attributes, methods, items, iteration
                are the hooks, which `rewriting` puts in; `carried` says which locals need them
    tensors, arrays, effects
                deal with calls of torch, of numpy, and of whatever `natives` does not list as pure
    lending     gives native code what it may see of the step's objects
    either      is the `max` of a number and a tensor, which is the one or the other
    members     finds a class's special methods
    run         is what the hooks share during one run of the step, with the calls it has `deferred`
    shadow      holds the step's writes to objects from outside, in `notes` and `array_drafts`
    ledger      keeps the `totals` over parameters, and `mode` those among them that are tensors;
                `differences` finds a step that subtracts the last step's total from this one's
    files       are those that a step writes to, which are opened only when it is taken
    loops       watches the loops over parameters, for whatever tells one from another
    reasons     are what the user is told when a step pays or falls back

Each file imports only from those below it. A hook that meets a special method calls it through
`Run.invoke`.
"""

from truestep.fuse.watch import calling, iterables, library, output  # noqa: F401  They fill the tables.
from truestep.fuse.watch.run import Run

__all__ = ["Run"]
