"""`truestep bench OPTIMIZER`: the user's optimizer as it is, beside each way of using truestep."""

import gc
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

import truestep as ts
from truestep.checkpoint import tensors_in
from truestep.cli import display, targets
from truestep.cli.measure import Shape, interleave, peak_memory
from truestep.engine import stepper_of

# The packages whose classes have a drop-in replacement of the same name in `ts.optim`.
_REPLACED = ("torch", "prodigyopt")


class Variant(NamedTuple):
    label: str
    build: Callable[[list[Tensor]], Optimizer]
    dtype: torch.dtype
    in_backward: bool = False


class _Gradient(torch.autograd.Function):
    """A loss whose gradient is a copy of `noise`, and which needs no other memory."""

    @staticmethod
    def forward(context: Any, param: Tensor, noise: Tensor) -> Tensor:
        context.noise = noise
        return param.new_zeros(())

    @staticmethod
    def backward(context: Any, *_: Tensor) -> tuple[Tensor, None]:
        return context.noise.clone(), None


class Training:
    """Parameters and an optimizer for them, without a model."""

    def __init__(self, variant: Variant, shapes: Sequence[Shape], noise: Tensor) -> None:
        self._noise = [noise[1 : math.prod(shape) + 1].view(shape) for shape in shapes]
        self.params = [noise[: math.prod(s)].view(s).clone().requires_grad_() for s in shapes]
        self.optimizer, self._in_backward = variant.build(self.params), variant.in_backward
        getattr(self.optimizer, "train", lambda: None)()  # A schedule-free one needs it.

    def backward(self) -> None:
        torch.stack(list(map(_Gradient.apply, self.params, self._noise))).sum().backward()

    def iterate(self) -> None:
        if self._in_backward:
            with ts.step_in_backward(self.optimizer):
                self.backward()
        else:
            self.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()


def run(
    factory: "partial[Optimizer]",
    shapes: Sequence[Shape],
    dtype: torch.dtype,
    device: torch.device,
    rounds: int,
) -> Iterator[dict[str, Any]]:
    """One result for the optimizer as it is, and one for each variant."""
    generator = torch.Generator(device).manual_seed(0)
    noise = torch.empty(max(map(math.prod, shapes)) + 1, device=device)
    noise.uniform_(-0.05, 0.05, generator=generator)

    def start(variant: Variant) -> tuple[Training, dict[str, Any]]:
        values = noise.to(variant.dtype)
        gc.collect()
        with peak_memory(device) as memory:
            training = Training(variant, shapes, values)
            training.iterate()
            training.iterate()
        state = {id(t): t for _, t in tensors_in(list(training.optimizer.state.values()))}
        return training, {
            "step": variant.label,
            "elements": sum(map(math.prod, shapes)),
            "state_bytes": sum(tensor.nbytes for tensor in state.values()),
            "peak_bytes": memory.peak,
        }

    name = getattr(factory.func, "__name__", "your optimizer")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ts.TruestepWarning)  # The table gives the reasons.
        with targets.reporting_errors(f"{name} could not be run"):
            plain, result = start(Variant(f"{name}, as it is", factory, dtype))
            yield result | _time({"own": plain}, device, rounds)
        for variant in _variants(factory, name, plain.optimizer, dtype):
            try:
                ours, result = start(variant)
                if not variant.in_backward:  # There the step has no time of its own.
                    result |= _time({"plain": plain, "own": ours}, device, rounds)
                del ours
            except Exception as error:
                result = {"step": variant.label, "error": targets.describe_error(error)}
            yield result


def _variants(
    factory: "partial[Optimizer]", name: str, plain: Optimizer, dtype: torch.dtype
) -> Iterator[Variant]:
    """A label that starts with "+" is the variant before it, with one more change."""
    kind = type(plain)

    def fused(params: list[Tensor], **options: Any) -> Optimizer:
        return ts.fuse(factory(params), **options)

    best: Callable[..., Optimizer] = factory
    if not isinstance(plain, ts.optim.RuleOptimizer):
        yield Variant(f"ts.fuse({name})", best := fused, dtype)
    is_replaced = kind.__module__.partition(".")[0] in _REPLACED and name in ts.optim.__all__
    if is_replaced and kind is factory.func:
        best = partial(getattr(ts.optim, name), **factory.keywords)
        yield Variant(f"ts.optim.{name}", best, dtype)
    best = partial(best, state_dtype="int8")
    yield Variant('+ state_dtype="int8"', best, dtype)
    if dtype.itemsize > 2:
        best, dtype = partial(best, stochastic_rounding=True, master_weights=False), torch.bfloat16
        yield Variant("+ bfloat16 weights, stochastic_rounding", best, dtype)
    yield Variant("+ ts.step_in_backward", best, dtype, in_backward=True)


def _time(trainings: dict[str, Training], device: torch.device, rounds: int) -> dict[str, Any]:
    def renew_gradients(label: str) -> None:
        for training in trainings.values():
            training.optimizer.zero_grad()
        trainings[label].backward()

    steps = {label: each.optimizer.step for label, each in trainings.items()}
    times = interleave(steps, rounds, warm_up=1, before=renew_gradients, device=device)
    for training in trainings.values():
        training.optimizer.zero_grad()
    result: dict[str, Any] = {"seconds": times["own"]}
    result["speed_up"] = times.get("plain", times["own"]) / times["own"]
    if stepper_of(optimizer := trainings["own"].optimizer):
        report = ts.explain(optimizer)
        result |= {"backend": report.backend, "reasons": report.reasons}
    return result


def print_results(results: list[dict[str, Any]]) -> None:
    header = ["", "step ms", "speed-up", "state", "peak memory", "bytes a parameter", "back end"]
    rows = [
        [
            r["step"],
            f"{r['seconds'] * 1000:.2f}" if "seconds" in r else "",
            f"{r['speed_up']:.1f}x" if "seconds" in r else "",
            display.size(r["state_bytes"]),
            display.size(r["peak_bytes"]),
            f"{r['peak_bytes'] / r['elements']:.1f}",
            r.get("backend", ""),
        ]
        for r in results
        if "error" not in r
    ]
    display.print_table(header, rows, right=header[1:-1])
    print("Peak memory is that of the weights, gradients, state and the step's temporaries.")
    for reason in dict.fromkeys(reason for r in results for reason in r.get("reasons", ())):
        print(f"No kernel ran, because {display.text(reason)}")
    for r in results:
        if "error" in r:
            print(f"Could not run {r['step'].removeprefix('+ ')}: {display.text(r['error'])}")
