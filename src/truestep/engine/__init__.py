"""Binds programs to real tensors, checks them, and launches.

A `job` is a program with the tensors of some parameters, its members. `stepper` joins clipping and
weight averages to an optimizer's jobs, and hands them to the `engine`, which returns a `plan`.

The engine takes a `survey` of each tensor's `layout`, and finds or makes the `tables` for those
layouts. `alike` sorts members by layout, `fit` checks each sort against the program, and `members`
joins those that one back end can run together. A `launcher` gives each stage to that back end,
`order` runs the stages, and `overlap` checks the addresses.

`changes` knows which tensors a step has half updated, and `watching` sees when other code has taken
the place of `optimizer.step`. The other files each serve one option.
"""

from truestep.backends import GENERATED
from truestep.engine.calls import cost_of_call
from truestep.engine.capture import WARM_UP, is_capturing, refuse_capture
from truestep.engine.changes import Changing, why_not_whole
from truestep.engine.engine import Engine, forced_backend
from truestep.engine.fit import BadTensor, Refused
from truestep.engine.job import Job, Outcome, Pieces
from truestep.engine.layout import PLAIN_TYPES, Layout, describe
from truestep.engine.optimizers import (
    Stepped,
    around_closures,
    behind_proxies,
    name_in,
    parameter_names,
    refuse_aliases,
    stepped_groups,
    with_inner,
)
from truestep.engine.plan import Plan
from truestep.engine.share import AverageShare, Combining, Share, StateShare, combining
from truestep.engine.stepper import Step, Stepper, grad_norm, stepper_of
from truestep.engine.subclasses import one_for_each_class
from truestep.engine.watching import (
    StepAttribute,
    forwarding,
    is_own_step,
    is_watched,
    keep_watching,
    own_step,
    takes_own_step,
    unwatched,
    watch,
)

__all__ = [
    "GENERATED",
    "PLAIN_TYPES",
    "WARM_UP",
    "AverageShare",
    "BadTensor",
    "Changing",
    "Combining",
    "Engine",
    "Job",
    "Layout",
    "Outcome",
    "Pieces",
    "Plan",
    "Refused",
    "Share",
    "StateShare",
    "Step",
    "StepAttribute",
    "Stepped",
    "Stepper",
    "around_closures",
    "behind_proxies",
    "combining",
    "cost_of_call",
    "describe",
    "forced_backend",
    "forwarding",
    "grad_norm",
    "is_capturing",
    "is_own_step",
    "is_watched",
    "keep_watching",
    "name_in",
    "one_for_each_class",
    "own_step",
    "parameter_names",
    "refuse_aliases",
    "refuse_capture",
    "stepped_groups",
    "stepper_of",
    "takes_own_step",
    "unwatched",
    "watch",
    "why_not_whole",
    "with_inner",
]
