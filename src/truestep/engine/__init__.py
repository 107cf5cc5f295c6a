"""Binds programs to real tensors, checks them, and launches."""

from truestep.backends import GENERATED
from truestep.engine.binding import Misfit, Refused
from truestep.engine.capture import is_capturing, refuse_capture
from truestep.engine.engine import Engine, Ready, forced_backend
from truestep.engine.job import Chain, Job, Outcome, Pieces, Recipe, Template
from truestep.engine.share import Share
from truestep.engine.stepper import (
    Rider,
    Step,
    Stepper,
    grad_norm,
    name_in,
    parameter_names,
    stepper_of,
    with_gradients,
)

__all__ = [
    "GENERATED",
    "Chain",
    "Engine",
    "Job",
    "Misfit",
    "Outcome",
    "Pieces",
    "Ready",
    "Recipe",
    "Refused",
    "Rider",
    "Share",
    "Step",
    "Stepper",
    "Template",
    "forced_backend",
    "grad_norm",
    "is_capturing",
    "name_in",
    "parameter_names",
    "refuse_capture",
    "stepper_of",
    "with_gradients",
]
