"""Other people's optimizers, unchanged, on generated kernels.

At each step the optimizer's own `step` runs on stand-ins that hold no data, and what it does to
them becomes a program. To follow a step, read from the top:

    fusing     `ts.fuse`, which gives the optimizer a subclass with our `step`
    named      `ts.Fused`, which does the same from a class name in a config file
    stepper    runs the recorded step, or else the `fallback`; `closures` handles the closure
    planner    records the step on `samples` of the parameters, or where that will not do, on all
    buckets    sorts the parameters into buckets by their state's `structure` and their `layouts`
    paths      runs the step once for each outcome of its branches on the data
    sandbox    is one such run, on `inputs`. `watch` keeps its Python from changing anything
    queries    are passes that store nothing, and give a run the totals over all parameters
    recorder   turns the run's torch `calls` into nodes of a `graph`. Tensors are `symbols`, what
               `.item()` gives are `numbers`, and `traps` says where those would make Python raise
    lowering   finds the node and the shape of one call's result
    shapes     says which of the parameter's dimensions a row, a column or a view lies along
    traces     reads what the run has done to each parameter
    merging    makes one program of the traces of all paths, with the `synonyms` among their numbers
    assignments
               bind the program to real tensors, and write the Python state afterwards
    orders     give new tensors the strides that the original step would give them
    held       keeps memory right that the step gives up, and that other code or its `aliases` hold
    storage    keeps the state in fewer bytes, with `stored_members` and `switches`
    errors     are the ways in which a recording ends early
"""

from truestep.fuse.fusing import drop_narrow_state, fuse, use_kernels_at_any_cost, use_plain_form
from truestep.fuse.named import Fused

__all__ = ["Fused", "drop_narrow_state", "fuse", "use_kernels_at_any_cost", "use_plain_form"]
