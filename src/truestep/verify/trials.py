"""The training runs that `verify` compares."""

import copy
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from truestep.engine import with_inner
from truestep.explain import Report, explain
from truestep.fuse import drop_narrow_state, fuse, use_kernels_at_any_cost, use_plain_form
from truestep.precision.options import SMALLEST
from truestep.verify.comparison import (
    Snapshot,
    compare,
    holds_narrow_tensors,
    is_identical,
    movement,
    take_snapshot,
)

Factory = Callable[[list[torch.nn.Parameter]], Optimizer]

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


class Run(NamedTuple):
    weights: dict[str, torch.Tensor]  # before the first step
    snapshots: list[Snapshot]
    reports: list[Report]
    asks_for_narrow_state: list[bool]  # for each optimizer that was built


class Trial(NamedTuple):
    steps: int
    device: torch.device
    resumes: bool
    drops_gradients: bool
    matrices_only: bool
    closure: bool = False
    by_value: bool = False  # see `take_snapshot`
    narrows: bool = False  # whether a `state_dtype` that approximates stays on
    rows: int = 1  # a factor on each tensor's first size

    def run(
        self,
        factory: Factory,
        dtype: torch.dtype,
        fused: bool = False,
        mode: AbstractContextManager[Any] | None = None,
    ) -> Run:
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
            optimizer = fuse(optimizer) if fused else optimizer
            for each in () if self.narrows else with_inner(optimizer):
                run.asks_for_narrow_state.append(drop_narrow_state(each))
            if fused:
                use_kernels_at_any_cost(optimizer)
                return optimizer
            for each in with_inner(optimizer):
                use_plain_form(each)
            return optimizer

        tensors = {
            name: torch.nn.Parameter(draw((shape[0] * self.rows, *shape[1:]), scale))
            for name, (shape, scale) in _TENSORS.items()
            if len(shape) == 2 or not self.matrices_only
        }
        run = Run({name: tensor.detach().clone() for name, tensor in tensors.items()}, [], [], [])
        optimizer = start()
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
            run.snapshots.append(take_snapshot(optimizer, tensors, self.by_value))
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


def feasible_trial(
    factory: Factory, steps: int, device: torch.device, by_value: bool
) -> tuple[Trial, list[Snapshot], list[str]]:
    """The hardest trial that the plain optimizer gets through, its run, and what was left out."""
    hardest = Trial(
        steps, device, resumes=True, drops_gradients=True, matrices_only=False, by_value=by_value
    )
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


def narrow_state_note(trial: Trial, factory: Factory) -> str:
    """How far a narrow state takes the weights, on tensors that are large enough for 8 bits."""
    large = trial._replace(rows=SMALLEST // 64)
    runs = [large._replace(narrows=x).run(factory, torch.float32, True) for x in (False, True)]
    full, narrow = (movement(run.weights, run.snapshots[-1]) for run in runs)
    error = np.linalg.norm(narrow - full) / (np.linalg.norm(full) or 1)
    return (
        "Its state_dtype approximates, so it was compared without that option. With it, on larger "
        f"tensors, the change in the weights is off by {error:.2%}."
    )


@contextmanager
def isolated() -> Iterator[None]:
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


def exact_run(
    trial: Trial, factory: Factory, plain: list[Snapshot], notes: list[str]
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
    if is_identical(plain[-1], exact[-1]):
        notes.append("Its float64 run is no more precise, so it was judged without.")
        return None, False
    is_wide = not any(map(holds_narrow_tensors, exact))
    if is_wide and widening.was_needed:
        try:
            unwidened = trial.run(factory, torch.float64).snapshots
            is_wide = not compare(exact, unwidened, None, wide=True)[0]
        except Exception:
            is_wide = False
    if not is_wide:
        notes.append("It has less precision than float64 weights, so only float32 was compared.")
    return exact, is_wide
