"""Conventions of torch's optimizers and schedulers that their documentation does not state."""

from collections.abc import Mapping
from typing import Any

# The group options that choose how a step is run, and not what it computes.
FORM_OPTIONS = ("foreach", "fused", "capturable", "differentiable")

# State that stays on the CPU unless `counters_on_device`, so that reading it waits for no device.
HOST_COUNTERS = ("step", "mu_product")

# State of one number with a dtype of its own. Beside a 0-d parameter, only the key tells it.
COUNTERS = (*HOST_COUNTERS, "eta", "mu")

# Keys of a scheduler's state dict: its last learning rates, the states of the schedulers inside
# it, the lists with one item for each parameter group, and the lists that count something else.
SCHEDULER_LAST_LR = "_last_lr"
SCHEDULER_CHILDREN = "_schedulers"
SCHEDULER_GROUP_LISTS = frozenset(
    {"base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums"}
)
SCHEDULER_OTHER_LISTS = frozenset({"_milestones", "_schedule_phases"})


def counters_on_device(group: Mapping[str, Any]) -> bool:
    """Whether a group keeps `step` and the like beside its parameters."""
    return bool(group.get("capturable") or group.get("fused"))
