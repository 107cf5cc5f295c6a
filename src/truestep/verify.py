"""Running an optimizer plain, fused and in float64, to see whether they are the same."""

import copy
import math
import random
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from truestep.engine import with_inner
from truestep.explain import Report, explain
from truestep.fuse import fuse, use_kernels_at_any_cost, use_plain_form
from truestep.torch_internals.optimizers import FORM_OPTIONS

Factory = Callable[[list[torch.nn.Parameter]], Optimizer]
Snapshot = dict[tuple[str, str], Any]  # by tensor and key

# Each one's shape and scale. Some shapes repeat, and sizes lie on both sides of a vector's width.
_TENSORS = {
    "weight": ((17, 19), 1.0),
    "small_weight": ((17, 19), 0.01),
    "idle_weight": ((17, 19), 0.3),
    "zero_bias": ((67,), 0.0),
    "bias": ((67,), 0.1),
    "late_bias": ((67,), 3.0),
    "kernel": ((4, 3, 3, 2), 0.2),
    "gain": ((5,), 1.0),
}
_FLOAT32_EPS = torch.finfo(torch.float32).eps
FLOAT64_ERROR = 1e-12
ERROR_WITHOUT_FLOAT64 = 64  # in units of eps, for an optimizer that fails in float64


@dataclass(frozen=True)
class Difference:
    tensor: str
    key: str  # "data", "grad", or a key of the tensor's state
    step: int
    description: str

    def __str__(self) -> str:
        return f"{self.key} of {self.tensor} differs at step {self.step}: {self.description}"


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
    eps times the largest value. In float64, it may be off by 1e-12 of that value.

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
    with _isolated():
        trial, plain, notes = _feasible_trial(reference or factory, steps, torch.device(device))
        fused = trial.run(factory, torch.float32, fused=True)
        # If every step fell back to the original and gave the same bits, no float64 run is needed.
        ran_original = all(report.backend == "original" for report in fused.reports)
        exact, is_wide = None, False
        if not (ran_original and all(map(_is_identical, plain, fused.snapshots))):
            exact, is_wide = _exact_run(trial, reference or factory, plain, notes)
        found, errors = _compare(plain, fused.snapshots, exact)
        if exact is not None and is_wide:
            wide = trial.run(factory, torch.float64, fused=True).snapshots
            found += _compare(exact, wide, None, wide=True)[0]
    return Verification(
        min(found, key=lambda difference: difference.step, default=None),
        steps,
        sum(report.fused_fraction == 1 or not report.tensors for report in fused.reports),
        tuple(dict.fromkeys(reason for report in fused.reports for reason in report.reasons)),
        tuple(notes),
        fused.reports[-1],
        errors,
    )


class _Run(NamedTuple):
    snapshots: list[Snapshot]
    reports: list[Report]


class _Trial(NamedTuple):
    steps: int
    device: torch.device
    resumes: bool
    drops_gradients: bool
    matrices_only: bool
    closure: bool = False

    def run(
        self,
        factory: Factory,
        dtype: torch.dtype,
        fused: bool = False,
        mode: AbstractContextManager[Any] | None = None,
    ) -> _Run:
        """`mode` is entered around the optimizer's own code."""
        mode = mode or nullcontext()
        torch.set_default_dtype(dtype)
        torch.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        generator = torch.Generator().manual_seed(1)

        def draw(shape: tuple[int, ...], scale: float) -> torch.Tensor:
            values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
            return (values * scale).to(self.device, dtype)

        def start() -> Optimizer:
            with mode:
                optimizer = factory(list(tensors.values()))
            if not isinstance(optimizer, Optimizer):
                raise TypeError(f"The factory must return an Optimizer, but gave {optimizer!r}.")
            getattr(optimizer, "train", lambda: None)()
            if fused:
                use_kernels_at_any_cost(fuse(optimizer))
                return optimizer
            for each in with_inner(optimizer):
                use_plain_form(each)
            return optimizer

        tensors = {
            name: torch.nn.Parameter(draw(shape, scale))
            for name, (shape, scale) in _TENSORS.items()
            if len(shape) == 2 or not self.matrices_only
        }
        optimizer, run = start(), _Run([], [])
        rates = [group.get("lr") for group in optimizer.param_groups]
        for step in range(1, self.steps + 1):
            if self.resumes and step == self.steps // 2 + 1:
                saved, optimizer = copy.deepcopy(optimizer.state_dict()), start()
                with mode:
                    optimizer.load_state_dict(saved)
            for group, rate in zip(optimizer.param_groups, rates):
                if type(rate) is float:
                    group["lr"] = rate * min(step / 3, 1 - step / (2 * self.steps))
            for index, (name, tensor) in enumerate(tensors.items()):
                gradient = draw(tensor.shape, 0.05 * (1 + index % 3))
                missing = {"idle_weight": step % 5 == 0, "late_bias": step < 3}.get(name)
                tensor.grad = None if missing and self.drops_gradients else gradient
            closures: list[Any] = [_closure(list(tensors.values()))] if self.closure else []
            with mode:
                optimizer.step(*closures)
            run.snapshots.append(_snapshot(optimizer, tensors))
            if fused:
                run.reports.append(explain(optimizer))
        return run


def _closure(tensors: list[torch.nn.Parameter]) -> Callable[[], torch.Tensor]:
    """A closure whose gradients are the present ones, plus a small multiple of the weights."""
    slopes = [(p, p.grad.clone()) for p in tensors if p.grad is not None]

    def closure() -> torch.Tensor:
        with torch.enable_grad():
            loss = torch.stack([(p * (slope + 0.05 * p)).sum() for p, slope in slopes]).sum()
            for (p, _), gradient in zip(slopes, torch.autograd.grad(loss, [p for p, _ in slopes])):
                p.grad = gradient
        return loss.detach()

    return closure


def _feasible_trial(
    factory: Factory, steps: int, device: torch.device
) -> tuple[_Trial, list[Snapshot], list[str]]:
    """The hardest trial that the plain optimizer gets through, its run, and what was left out."""
    hardest = _Trial(steps, device, resumes=True, drops_gradients=True, matrices_only=False)
    easier = {
        "": hardest,
        "a save and resume": hardest._replace(resumes=False),
        "missing gradients": hardest._replace(drops_gradients=False),
        "tensors that are not matrices": hardest._replace(matrices_only=True),
        "no closure": hardest._replace(closure=True),
        "missing gradients or a resume": hardest._replace(resumes=False, drops_gradients=False),
    }
    errors = []
    for without, trial in easier.items():
        try:
            snapshots = trial.run(factory, torch.float32).snapshots
        except Exception as error:
            errors.append(error)
            continue
        notes = [f"The plain optimizer fails with {without} ({errors[0]})."] if errors else []
        return trial, snapshots, notes
    raise errors[0]


@contextmanager
def _isolated() -> Iterator[None]:
    """Keep the caller's random generators and default dtype as they are."""
    dtype, python, numpy = torch.get_default_dtype(), random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count())), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        torch.set_default_dtype(dtype)
        random.setstate(python)
        np.random.set_state(numpy)


class _Widening(TorchFunctionMode):
    """Gives float64 wherever the code asks for float32."""

    was_needed = False

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.Tensor.float:
            func, args = torch.Tensor.to, (*args, torch.float32)
        keywords = {key: self._widened(value) for key, value in (kwargs or {}).items()}
        return func(*map(self._widened, args), **keywords)

    def _widened(self, argument: Any) -> Any:
        self.was_needed |= argument is torch.float32
        return torch.float64 if argument is torch.float32 else argument


def _exact_run(
    trial: _Trial, factory: Factory, plain: list[Snapshot], notes: list[str]
) -> tuple[list[Snapshot] | None, bool]:
    """Run the plain optimizer wholly in float64, as the reference for errors.

    Also returns whether float64 weights alone give that result. Problems are added to `notes`.
    """
    widening = _Widening()
    try:
        exact = trial.run(factory, torch.float64, mode=widening).snapshots
    except Exception as error:
        notes.append(f"It does not run in float64 ({error}), so it was judged without.")
        return None, False
    if _is_identical(plain[-1], exact[-1]):
        notes.append("Its float64 run is no more precise, so it was judged without.")
        return None, False
    is_wide = not any(map(_holds_narrow_tensors, exact))
    if is_wide and widening.was_needed:
        try:
            unwidened = trial.run(factory, torch.float64).snapshots
            is_wide = not _compare(exact, unwidened, None, wide=True)[0]
        except Exception:
            is_wide = False
    if not is_wide:
        notes.append("It has less precision than float64 weights, so only float32 was compared.")
    return exact, is_wide


class _Values(NamedTuple):
    kind: str  # its type, and a tensor's dtype and shape
    eps: float
    numbers: np.ndarray


def _snapshot(optimizer: Optimizer, tensors: dict[str, torch.nn.Parameter]) -> Snapshot:
    snapshot: Snapshot = {}
    inner = [(f"{type(each).__name__}.", each) for each in with_inner(optimizer)[1:]]
    for name, tensor in tensors.items():
        for prefix, each in [("", optimizer), *inner]:
            for key, value in each.state.get(tensor, {}).items():
                _note(snapshot, name, f"{prefix}{key}", value)
        _note(snapshot, name, "data", tensor)
        _note(snapshot, name, "grad", tensor.grad)
    for index, group in enumerate(optimizer.param_groups):
        for key in group.keys() - {"params", *FORM_OPTIONS}:
            _note(snapshot, f"group {index}", key, group[key])
    return snapshot


def _note(snapshot: Snapshot, name: str, key: str, value: Any) -> None:
    if isinstance(value, torch.Tensor):
        eps = torch.finfo(value.dtype).eps if value.dtype.is_floating_point else 0.0
        dense = value.to_dense() if value.is_sparse else value
        dense = dense.float() if dense.dtype == torch.bfloat16 else dense
        numbers = dense.numpy(force=True).astype(np.float64).ravel()
        snapshot[name, key] = _Values(f"{value.dtype} {tuple(value.shape)}", eps, numbers)
    elif type(value) is float:
        snapshot[name, key] = _Values("float", 0.0, np.array([value]))
    elif isinstance(value, (dict, list, tuple, deque)):
        snapshot[name, key] = f"a {type(value).__name__} of {len(value)}"
        for index, item in enumerate(value.values() if isinstance(value, dict) else value):
            _note(snapshot, name, f"{key}[{index}]", item)
    else:
        plain = value is None or isinstance(value, (int, str))
        snapshot[name, key] = repr(value) if plain else f"a {type(value).__name__}"


def _holds_narrow_tensors(snapshot: Snapshot) -> bool:
    return any(isinstance(v, _Values) and v.eps > FLOAT64_ERROR for v in snapshot.values())


def _is_identical(left: Snapshot, right: Snapshot) -> bool:
    def bits(value: Any) -> Any:
        return value.numbers.tobytes() if isinstance(value, _Values) else value

    return left.keys() == right.keys() and all(bits(left[k]) == bits(right[k]) for k in left)


def _distance(left: np.ndarray, right: np.ndarray) -> float:
    """The largest difference. NaN is as far as can be from anything but NaN."""
    if left is right or left.tobytes() == right.tobytes():
        return 0.0
    largest = float(abs(left - right).max())
    if math.isnan(largest):
        equal = (left == right) | (np.isnan(left) & np.isnan(right))
        largest = float(np.where(equal, 0.0, abs(left - right)).max())
    return math.inf if math.isnan(largest) else largest


class _Measure(NamedTuple):
    step: int
    scale: float  # the largest value
    plain: float  # the errors of the two runs
    fused: float
    slack: float  # as a share of the largest value
    is_single: bool


def _compare(
    plain: list[Snapshot], fused: list[Snapshot], exact: list[Snapshot] | None, wide: bool = False
) -> tuple[list[Difference], dict[str, tuple[float, float]]]:
    """The first difference for each tensor and key, and the largest errors of the weights.

    `exact` is the float64 run that the two are measured against. `wide` says that they are float64.
    """
    prefix = "in float64, " if wide else ""
    found: list[Difference] = []
    measures: dict[tuple[str, str], list[_Measure]] = {}
    for step, (expected, actual) in enumerate(zip(plain, fused), 1):
        for place in [*expected, *(place for place in actual if place not in expected)]:
            want, got = expected.get(place, "nothing"), actual.get(place, "nothing")
            if place[0].startswith("group") and not (place in expected and place in actual):
                continue  # two classes need not have the same options
            kinds = [getattr(each, "kind", each) for each in (want, got)]
            if kinds[0] != kinds[1]:
                found.append(Difference(*place, step, f"{prefix}it is {kinds[1]}, not {kinds[0]}"))
            elif isinstance(want, _Values):
                truth = exact[step - 1].get(place) if exact else None
                measures.setdefault(place, []).append(_measure(step, want, got, truth, wide))
    for place, series in measures.items():
        # One step's error may be small by luck, so the plain run is held to its worst step. A
        # single number is lucky far more often, so there the same key of other tensors counts too.
        samples = list(series)
        if series[0].is_single:
            peers = (m for (_, key), each in measures.items() if key == place[1] for m in each)
            samples += [m for m in peers if m.is_single]
        shares = [m.plain / m.scale for m in samples if m.scale and m.plain < math.inf]
        worst = max(shares, default=0)
        for m in series:
            allowed = 2 * max(m.plain, worst * m.scale) + m.slack * m.scale
            if m.fused > allowed:
                text = f"{prefix}its error is {m.fused:.3g}, where {allowed:.3g} is allowed"
                found.append(Difference(*place, m.step, text))
                break
    errors = {
        name: (max(m.plain for m in series), max(m.fused for m in series))
        for (name, key), series in measures.items()
        if key == "data"
    }
    return found, errors


def _measure(step: int, want: _Values, got: _Values, truth: Any, wide: bool) -> _Measure:
    eps = max(want.eps, _FLOAT32_EPS)
    has_truth = isinstance(truth, _Values) and truth.numbers.shape == want.numbers.shape
    numbers = truth.numbers if has_truth else want.numbers
    scale = float(abs(numbers).max(initial=0.0))
    if not math.isfinite(scale):
        scale = float(abs(numbers[np.isfinite(numbers)]).max(initial=0.0))
    slack = FLOAT64_ERROR if wide else eps if has_truth else ERROR_WITHOUT_FLOAT64 * eps
    errors = _distance(want.numbers, numbers), _distance(got.numbers, numbers)
    return _Measure(step, scale, *errors, slack, numbers.size == 1)
