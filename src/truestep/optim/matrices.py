"""What a rule can do with a whole matrix: any torch function of it, and orthogonalisation."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from truestep.optim.rule import plain
from truestep.program.calls import Call
from truestep.torch_internals.distributed import is_dtensor
from truestep.torch_internals.libraries import cpu_multiplies_bfloat16
from truestep.trace import Priority, Untraceable, Value

COEFFICIENTS = (3.4445, -4.775, 2.0315)

# An iteration on the Gram matrix multiplies its rounding errors by the square of the gain. Up to
# this gain, float32 keeps them below those of the bfloat16 input.
_GRAM_GAIN = 500


def on_matrices(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Let a rule call a function that no kernel can compute, such as one with matrix products.

    The rule passes a tensor of the parameter's shape, and then any hyperparameters. The function
    gets a stack of such tensors, of shape `(count, rows, columns)`, where `rows` is the parameter's
    first dimension and `columns` is all the others. It must treat each matrix by itself, and return
    the same shape. The rule gets the result in the shape and dtype that it passed.
    """

    @functools.wraps(function)
    def call(update: Any, *args: Any, **kwargs: Any) -> Any:
        if update.ndim < 2:
            raise ValueError(
                f"{function.__name__} takes matrices, but got the shape {tuple(update.shape)}."
            )
        if isinstance(update, Value):
            return _traced(function, update, args, tuple(kwargs.items()))
        if is_dtensor(update):  # in a rule that is no program, where every rank makes the call
            whole = call(update.full_tensor(), *args, **kwargs)
            return update.from_local(whole, update.device_mesh).redistribute(
                placements=update.placements
            )
        if not update.numel():
            return update
        stack = update.clone(memory_format=torch.contiguous_format).view(1, len(update), -1)
        result = Call(function, update.dtype, args, tuple(kwargs.items()))(stack, iter(()))
        return result.to(update.dtype).reshape(update.shape)

    return call


def _traced(function: Callable[..., Tensor], update: Value, *arguments: Any) -> Value:
    graph, inputs = update.graph, [update.node]
    own = graph.shape().own()
    if graph.dims_of(update) not in (own, (own[0], graph.shape().merge(own[1:]))):
        raise Untraceable(f"it calls {function.__name__} on another shape than the parameter's")

    def taken(value: Any) -> Any:
        if isinstance(value, Value) and graph.nodes[value.node].op == "argument":
            inputs.append(value.node)
            return ...
        if isinstance(value, Value | Tensor):
            raise Untraceable(
                f"it passes {function.__name__} more than numbers and hyperparameters"
            )
        return tuple(map(taken, value)) if isinstance(value := plain(value), tuple) else value

    call = Call(function, update.dtype, *taken(arguments))
    node = graph.node("call", tuple(inputs), graph.nodes[update.node].dtype, call)
    return Value(graph, node, update.dtype, Priority.DIMENSIONED, update.dims)


def orthogonalize(
    update: Tensor, coefficients: Sequence[float] = COEFFICIENTS, steps: int = 5, eps: float = 1e-7
) -> Tensor:
    """For rules: the matrix with its singular values brought near 1, by Newton-Schulz iterations.

    The matrix is rounded to bfloat16 and divided by its norm, or by `eps` if that is larger. Each
    step is `X = a * X + (b * G + c * G @ G) @ X`, with `G = X @ X.T` and the three `coefficients`.
    """
    return newton_schulz(update.bfloat16(), coefficients, steps, eps).to(update.dtype)


@on_matrices
def newton_schulz(stack: Tensor, coefficients: Sequence[float], steps: int, eps: float) -> Tensor:
    short, long = sorted(stack.shape[1:])
    # A thin matrix takes a fifth of the operations in float32, and is too small for bfloat16 tiles.
    is_thin = short <= 64 and long >= 8 * short
    if stack.is_cpu and (is_thin or not cpu_multiplies_bfloat16()):
        stack = stack.float()
    stack = stack / torch.linalg.vector_norm(stack, dim=(1, 2), keepdim=True).clamp(min=eps)
    is_tall = stack.shape[1] > stack.shape[2]
    if stack.dtype == torch.float32 and 2 * long > 3 * short:
        together = _steps_within_gain(coefficients[0])
        for done in range(0, steps, together):
            gram = stack.mT @ stack if is_tall else stack @ stack.mT
            factor = _factor(gram, coefficients, min(together, steps - done))
            stack = stack @ factor.mT if is_tall else factor @ stack
        return stack
    (a, b, c), wide = coefficients, stack.mT if is_tall else stack
    for _ in range(steps):
        gram = wide @ wide.mT
        wide = wide.baddbmm(gram.baddbmm(gram, gram, beta=b, alpha=c), wide, beta=a)
    return wide.mT if is_tall else wide


def _steps_within_gain(slope: float) -> int:
    return max(1, int(math.log(_GRAM_GAIN) / math.log(max(abs(slope), 2))))


def _factor(gram: Tensor, coefficients: Sequence[float], steps: int) -> Tensor:
    """What these steps multiply an oblong matrix by, found from its small Gram matrix alone."""
    a, b, c = coefficients
    diagonal = a * torch.eye(gram.shape[1], dtype=gram.dtype, device=gram.device)
    total = step = gram.baddbmm(gram, gram, beta=b, alpha=c) + diagonal
    for _ in range(steps - 1):
        gram = step @ gram @ step
        step = gram.baddbmm(gram, gram, beta=b, alpha=c) + diagonal
        total = step @ total
    return total
