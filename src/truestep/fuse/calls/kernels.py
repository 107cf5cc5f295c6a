"""The kernels behind torch's `fused=True`, as the arithmetic that they do on each tensor.

They compute 16-bit tensors in float32, and round only what they store. Each function below takes
one parameter's tensors in that precision, and returns the new parameter and state.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from truestep.fuse.calls.table import handles, subject
from truestep.fuse.recorder import Arguments, Keywords, Recorder
from truestep.program import HALF_DTYPES, compute_dtype
from truestep.torch_internals.recording import FUSED

Update = Callable[[Tensor, Tensor, list[Tensor], Any, Keywords], list[Tensor]]


def _adam(
    decoupled: bool, param: Tensor, grad: Tensor, state: list[Tensor], step: Any, options: Keywords
) -> list[Tensor]:
    lr, beta1, beta2, decay = (options[key] for key in ("lr", "beta1", "beta2", "weight_decay"))
    if not decoupled:
        grad = _with_decay(param, grad, options)
    elif decay != 0:
        param = param * (1 - lr * decay)
    exp_avg = state[0].lerp(grad, 1 - beta1)
    squares = [(state[1] * beta2).addcmul(grad, grad, value=1 - beta2)]
    if options["amsgrad"]:
        squares.append(state[2].maximum(squares[0]))
    denominator = squares[-1].sqrt() / (1 - beta2**step) ** 0.5 + options["eps"]
    return [param.addcdiv(exp_avg, denominator, value=-lr / (1 - beta1**step)), exp_avg, *squares]


def _sgd(
    param: Tensor, grad: Tensor, state: list[Tensor], _: Any, options: Keywords
) -> list[Tensor]:
    grad, momentum = _with_decay(param, grad, options), options["momentum"]
    if momentum == 0:
        return [param.add(grad, alpha=-options["lr"])]
    buffer = grad
    if not options["is_first_step"]:
        buffer = (state[0] * momentum).add(grad, alpha=1 - options["dampening"])
    direction = grad.add(buffer, alpha=momentum) if options["nesterov"] else buffer
    return [param.add(direction, alpha=-options["lr"]), buffer]


def _adagrad(
    param: Tensor, grad: Tensor, state: list[Tensor], step: Any, options: Keywords
) -> list[Tensor]:
    grad = _with_decay(param, grad, options)
    total = state[0].addcmul(grad, grad)
    rate = options["lr"] / (1 + (step - 1) * options["lr_decay"])
    return [param.addcdiv(grad, total.sqrt() + options["eps"], value=-rate), total]


def _with_decay(param: Tensor, grad: Tensor, options: Keywords) -> Tensor:
    decay = options["weight_decay"]
    return grad.add(param, alpha=decay) if decay != 0 else grad


# Each kernel's update, and how many lists it takes. Of more than three, the last has the steps.
_KERNELS: dict[str, tuple[Update, int]] = {
    f"{FUSED}adam_": (partial(_adam, False), 6),
    f"{FUSED}adamw_": (partial(_adam, True), 6),
    f"{FUSED}sgd_": (_sgd, 3),
    f"{FUSED}adagrad_": (_adagrad, 4),
}


@handles(*_KERNELS)
def kernel(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> None:
    update, count = _KERNELS[name]
    lists = [tensors for tensors in args if tensors]
    if len(args) != count or not all(args[:2]) or len(set(map(len, lists))) != 1:
        recorder.stop(f"it calls {name} with lists that are unequal, or are passed by name")
    with recorder:
        options = {key: x.item() if isinstance(x, Tensor) else x for key, x in kwargs.items()}
        if options.get("found_inf") == 1:
            return
        for tensors in map(list, zip(*lists)):
            step = tensors.pop().item() if count > 3 else None
            _require_plain_arithmetic(recorder, name, tensors)
            _step(update, tensors, step, options)


def _require_plain_arithmetic(recorder: Recorder, name: str, tensors: list[Tensor]) -> None:
    param, *others = (subject(recorder, (tensor,)).info for tensor in tensors)
    if any((other.dtype, other.shape) != (param.dtype, param.shape) for other in others):
        recorder.stop(f"it calls {name} on tensors that differ in dtype or shape")
    if param.dtype in HALF_DTYPES and param.device.type == "cpu" and "adam" not in name:
        recorder.stop(
            f"on a CPU, what {name} does to a {param.dtype} element depends on its place in the "
            "tensor; leave out fused=True"
        )


def _step(update: Update, tensors: list[Tensor], step: Any, options: Keywords) -> None:
    param, grad, *state = tensors = [tensor.detach() for tensor in tensors]
    if param.dtype in HALF_DTYPES:
        param, grad, *state = (tensor.to(compute_dtype(tensor.dtype)) for tensor in tensors)
    if options.get("grad_scale") is not None:
        grad = grad / options["grad_scale"]
        tensors[1].copy_(grad)
    new = update(param, -grad if options["maximize"] else grad, state, step, options)
    for tensor, value in zip([tensors[0], *tensors[2:]], new):
        tensor.copy_(value)
