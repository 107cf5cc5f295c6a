"""The types of the optimizers' `**options`, so that an editor can list and check them.

`RuleOptimizer` says what each option does. A class that copies torch's signature names some options
itself, and takes the type that has the remaining ones.
"""

from typing import Literal, TypedDict

import torch


class StorageOptions(TypedDict, total=False):
    state_dtype: Literal["int8", "bfloat16", "float32"] | torch.dtype | None
    master_weights: bool | Literal["split"]
    stochastic_rounding: bool
    rounding_seed: int


class GroupOptions(StorageOptions, total=False):
    """The options that each parameter group may set for itself."""

    maximize: bool
    foreach: bool | None
    fused: bool | None
    capturable: bool
    differentiable: bool


class Extras(StorageOptions, total=False):
    """The options that no optimizer in torch has."""

    clip_grad_norm: float | None
    skip_nonfinite: bool


class ExtrasAndFused(Extras, total=False):
    fused: bool | None


class ExtrasAndCapturable(Extras, total=False):
    capturable: bool


class ExtrasAndForms(ExtrasAndFused, ExtrasAndCapturable, total=False):
    differentiable: bool


class Options(GroupOptions, Extras):
    """All options."""
