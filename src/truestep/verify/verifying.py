"""`ts.verify` and its report."""

from dataclasses import dataclass

import torch

from truestep.explain import Report
from truestep.verify.comparison import Difference, compare, is_identical
from truestep.verify.trials import Factory, exact_run, feasible_trial, isolated, narrow_state_note


@dataclass(frozen=True)
class Verification:
    """What `verify` found. It prints as a table."""

    difference: Difference | None  # the first
    steps: int
    fused_steps: int  # those in which every updated element went through a generated kernel
    reasons: tuple[str, ...]  # why some step was not fused
    notes: tuple[str, ...]
    _last_step: Report
    _errors: dict[str, tuple[float, float]]  # by tensor: the plain and the fused run's largest

    @property
    def ok(self) -> bool:
        return self.difference is None

    @property
    def fused_fraction(self) -> float:
        return self._last_step.fused_fraction

    def __str__(self) -> str:
        lines = [f"{'tensor':14}{'plain error':>13}{'fused error':>13}"]
        lines += [f"{name:14}{a:13.1e}{b:13.1e}" for name, (a, b) in self._errors.items()]
        lines.append(f"{self.fused_steps} of {self.steps} steps were fused.")
        lines += [f"Not fused: {reason}" for reason in self.reasons]
        verdict = "The same." if self.ok else f"NOT the same: {self.difference}."
        return "\n".join([*lines, *self.notes, verdict])

    __repr__ = __str__


def verify(
    factory: Factory,
    reference: Factory | None = None,
    *,
    steps: int = 24,
    device: torch.device | str = "cpu",
) -> Verification:
    """Check that an optimizer fuses, and that it then gives the same result.

    This trains with `factory(params)` and `ts.fuse(factory(params))` side by side, on the same
    gradients. The tensors differ in shape and scale, and the run includes zero weights, missing
    gradients, a schedule, and a save and resume. Weights, gradients, state and groups are compared
    after each step.

    In float32, the fused run may be twice as far from a float64 run as the plain run gets, plus
    eps times the largest value. In float64, it may be off by 1e-12 of that value. 8-bit and
    bfloat16 state are left out of this comparison, and a note says how much they change.

    Args:
        factory: An optimizer's class, or a function that builds one for a list of parameters.
        reference: Builds the plain optimizer, if you want to compare with a different one.
        steps: How many steps to compare.
        device: Where to run them.

    Returns:
        A report that prints as a table. `ok` says whether the results are the same, `difference`
        where they first differ, and `fused_fraction` how much ran on kernels.

    Example:
        >>> report = ts.verify(torch.optim.SGD, steps=3)
        >>> report.ok, report.fused_fraction
        (True, 1.0)
    """
    if steps < 1:
        raise ValueError(f"Invalid steps: {steps}. There must be at least one.")
    with isolated():
        trial, plain, notes = feasible_trial(
            reference or factory, steps, torch.device(device), by_value=reference is not None
        )
        fused = trial.run(factory, torch.float32, fused=True)
        # If every step fell back to the original and gave the same bits, no float64 run is needed.
        ran_original = all(report.backend == "original" for report in fused.reports)
        exact, is_wide = None, False
        if not (ran_original and all(map(is_identical, plain, fused.snapshots))):
            exact, is_wide = exact_run(trial, reference or factory, plain, notes)
        found, errors = compare(plain, fused.snapshots, exact)
        if exact is not None and is_wide:
            wide = trial.run(factory, torch.float64, fused=True).snapshots
            found += compare(exact, wide, None, wide=True)[0]
        if any(fused.asks_for_narrow_state):
            notes.append(narrow_state_note(trial, factory))
    return Verification(
        min(found, key=lambda difference: difference.step, default=None),
        steps,
        sum(report.fused_fraction == 1 or not report.tensors for report in fused.reports),
        tuple(dict.fromkeys(reason for report in fused.reports for reason in report.reasons)),
        tuple(notes),
        fused.reports[-1],
        errors,
    )
