"""Other people's optimizers, unchanged, on generated kernels.

Each step, the optimizer's own `step` runs on stand-ins that hold no data:

    cohorts       sorts the parameters into classes of alike ones, by their `forms`
    stage         runs the step on a cast of them, and undoes its `changes` to its `surroundings`
    recorder      turns the step's torch `calls` into nodes; `symbols` and `numbers` carry them
    endings       reads what a run has made of each parameter
    exploration   repeats that for each branch on the data
    updates       merges the branches into one program
    planner       checks, on the real parameters, that the stand-ins told the truth
    tasks         binds a program to real tensors, and writes the state afterwards
    stepping      runs all this, or the original step; `invocation` minds the closure
"""

from truestep.fuse.fusing import fuse

__all__ = ["fuse"]
