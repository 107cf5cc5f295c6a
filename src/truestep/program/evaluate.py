"""Computing a program's nodes with plain torch."""

from collections.abc import Callable, Sequence

import torch

from truestep.program.ir import BLOCK, Node, Program
from truestep.program.operations import OPERATIONS, REDUCTIONS

WITHOUT_FLOAT64 = {"mps"}


def has_float64(device: torch.device) -> bool:
    if device.type == "xpu":
        return bool(torch.xpu.get_device_properties(device).has_fp64)
    return device.type not in WITHOUT_FLOAT64


def scalar_device(device: torch.device) -> torch.device:
    """Where the float64 arithmetic for tensors on `device` is done."""
    return device if has_float64(device) else torch.device("cpu")


def held_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """The dtype in which `device` holds a value of `dtype`."""
    return torch.float32 if dtype == torch.float64 and not has_float64(device) else dtype


def compute(node: Node, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
    """An elementwise node's value from its inputs' values."""
    if node.op == "cast":
        return inputs[0].to(node.dtype)
    if node.op == "bitcast":
        return inputs[0].view(node.dtype)
    if node.op == "round":
        return inputs[0].to(node.attribute).to(node.dtype)
    return OPERATIONS[node.op].torch(*inputs)


def block_maxima(values: torch.Tensor) -> torch.Tensor:
    """An entry for each block of a vector. `each_element` makes the `block_max` node of it."""
    if lacking := -len(values) % BLOCK:
        values = torch.cat([values, values[-1:].expand(lacking)])
    return values.reshape(-1, BLOCK).amax(1)


def each_element(blocks: torch.Tensor, count: int) -> torch.Tensor:
    """For each of `count` elements, the entry of its block."""
    return blocks[:, None].expand(-1, BLOCK).reshape(-1)[:count]


def fold(op: str, values: torch.Tensor, dim: int = -1) -> torch.Tensor:
    """Combine the partial results of the reduction `op` along a dimension."""
    folds = {"add": torch.sum, "maximum": torch.amax, "minimum": torch.amin}
    return folds[REDUCTIONS[op].fold](values, dim)  # type: ignore[operator]


class Scalars:
    """The scalar nodes of a program for many tensors at once, computed on demand on one device.

    A value is 0-d where it is the same for all tensors, and otherwise has an entry for each.
    `leaf(number)` gives a load, an argument, `numel` or a reduction, as a tensor or a number.
    """

    def __init__(
        self, program: Program, device: torch.device, leaf: Callable[[int], torch.Tensor | float]
    ) -> None:
        self._program = program
        self._device = device
        self._leaf = leaf
        self._values: dict[int, torch.Tensor] = {}

    def __getitem__(self, number: int) -> torch.Tensor:
        if number not in self._values:
            self._values[number] = self._compute(number)
        return self._values[number]

    def _compute(self, number: int) -> torch.Tensor:
        node = self._program.nodes[number]
        if node.op == "constant" or (node.inputs and node.op not in REDUCTIONS):
            return self.further(node)
        return self._tensor(self._leaf(number), node)

    def further(self, node: Node) -> torch.Tensor:
        """A constant, or an operation on the program's nodes, that need not be in the program."""
        if node.op == "constant":
            return self._tensor(float.fromhex(node.attribute), node)
        return compute(node, [self[i] for i in node.inputs])

    def _tensor(self, value: torch.Tensor | float, node: Node) -> torch.Tensor:
        if isinstance(value, torch.Tensor):
            return to_device(value, self._device).to(node.dtype)
        # A fill, unlike a copy from the host, can be captured in a CUDA graph.
        return torch.full((), value, dtype=torch.float64, device=self._device).to(node.dtype)


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`tensor` on `device`, without waiting for a CUDA device that it goes to."""
    if device.type != "cuda":
        return tensor.to(device)
    # Pinned memory would be read only when the device gets there, and may have changed by then.
    source = tensor.clone() if tensor.is_cpu and tensor.is_pinned() else tensor
    return source.to(device, non_blocking=True)
