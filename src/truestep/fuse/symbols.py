"""What a recording knows about each stand-in: whose it is, what it looks like, what it holds."""

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch

from truestep.fuse.graph import SharedGraph
from truestep.fuse.shapes import Guess
from truestep.fuse.structure import Shape
from truestep.torch_internals.recording import stand_in_factory
from truestep.trace import Dims, Priority

CPU = torch.device("cpu")

Choices = Sequence[bool]  # the outcome of each branch on the data, in order


class Static(NamedTuple):
    """An argument that shapes the program, such as a norm's order, and is not passed to it."""

    value: Any
    kind: type  # so that 2 and 2.0 differ


@lru_cache(typed=True)
def static(value: Any) -> Static:
    return Static(value, type(value))


class Derived(NamedTuple):
    """The call from which a tensor has its strides. Its sizes hold for one shape of parameter."""

    call: str
    operands: tuple["TensorInfo", ...]
    args: tuple[Any, ...] = ()
    kwargs: tuple[tuple[str, Any], ...] = ()


Order = int | Derived  # see `orders.py`; a number is the field that has such strides, or:
ROW_MAJOR = -1


class TensorInfo:
    """All of a tensor but its values. Make it with `tensor_info`: equal ones are one object."""

    def __init__(
        self,
        dtype: torch.dtype,
        device: torch.device,
        shape: Shape,
        contiguous: bool,  # whether it is known to be
        requires_grad: bool,
        is_number: bool,  # it describes a Python number
        dims: Dims | None,  # its traced shape; see `shapes.py`
        guesses: frozenset[Guess],  # those that its traced shape rests on
        order: Order,
    ) -> None:
        self.dtype = dtype
        self.device = device
        self.shape = tuple(shape)
        self.contiguous = contiguous
        self.requires_grad = requires_grad
        self.is_number = is_number
        self.dims = dims
        self.guesses = guesses
        self.order = order
        self.is_single = math.prod(shape) == 1
        self.python_type = float if dtype.is_floating_point else int
        tensor = Priority.DIMENSIONED if shape else Priority.ZERO_DIM
        self.priority = Priority.NUMBER if is_number else tensor
        self.new_stand_in = stand_in_factory(dtype, device, bool(shape))

    @cache  # noqa: B019  These objects are never freed anyway.
    def replace(self, **changes: Any) -> "TensorInfo":
        names = "dtype device shape contiguous requires_grad is_number dims guesses order"
        return tensor_info(*[changes.get(name, getattr(self, name)) for name in names.split()])

    def lies_like(self, other: "TensorInfo") -> bool:
        """Whether the two have the same sizes, along the same dimensions of the parameter."""
        return self.shape == other.shape and self.dims == other.dims


_interned = cache(TensorInfo)


def tensor_info(
    dtype: torch.dtype,
    device: torch.device,
    shape: Shape,
    contiguous: bool = True,
    requires_grad: bool = False,
    is_number: bool = False,
    dims: Dims | None = None,
    guesses: frozenset[Guess] = frozenset(),
    order: Order = ROW_MAJOR,
) -> TensorInfo:
    order = ROW_MAJOR if contiguous else order
    return _interned(
        dtype, device, shape, contiguous, requires_grad, is_number, dims, guesses, order
    )


@cache
def number_info(dtype: torch.dtype) -> TensorInfo:
    return tensor_info(dtype, CPU, (), is_number=True)


class Memory:
    """A tensor's values, which its aliases share. A str in `node` says why they cannot be read."""

    __slots__ = ("field", "may_alias", "node", "used_after")

    def __init__(self, node: Any, field: int | None = None) -> None:
        self.node = node
        self.field = field  # which tensor from before the step it belongs to
        self.may_alias: list[Memory] | None = None  # all that may be this memory, itself included
        self.used_after = 0  # its owner's `changed`, when it was last read or written


def write_bit(field: int) -> int:
    return 1 << 2 * field


def data_bit(field: int) -> int:
    """For an assignment to `.data`."""
    return 2 << 2 * field


class Reshape(NamedTuple):
    """A call that gives a view or a copy, depending on the strides."""

    dims: Dims | None  # the traced shape of its input
    ndim: float  # it copies if a view would need more dimensions than this


class Owner:
    """One parameter in one run of the step. Every symbol belongs to one."""

    def __init__(self, graph: SharedGraph, shape: Shape, choices: Choices) -> None:
        self.graph = graph
        self.shape = shape
        self.choices = choices  # to be made; beyond them, a branch is not taken
        self.branches: dict[int, bool] = {}  # each condition's node so far, and its outcome
        self.path = ""  # those outcomes, as "y" and "n"
        self.scalars: list[float] = []  # the Python numbers that the step has computed with
        self.forks: list[int] = []  # for each branch, how many of those came before it
        self.memories: list[Memory] = []  # for each field
        self.parameter_id = 0  # of the parameter, or of its stand-in
        self.grad: torch.Tensor | None = None
        # In a sample: the other of its bucket's two, which is `first` too if it comes earlier.
        self.twin: Owner | None = None
        self.first: Owner | None = None
        self.member: Any = None  # its bucket and its offset there
        self.group = 0
        self.places: list[int] = []  # in the group: its own, or in a sample those of its bucket
        self.stands_for = 1  # how many parameters
        self.has_views = False
        self.made_sizes: list[Shape] = []  # of each tensor that it has made with a guessed shape
        self.has_set_data = False  # whether `.data` has been assigned on any of its tensors
        self.changed = 0  # the `write_bit` and `data_bit` of each field that has had such a change
        # For a field: each `Reshape` of it, and its node at the last one.
        self.reshaped: dict[int, tuple[frozenset[Reshape], int]] = {}
        self.traps: list[Any] = []
        self.nonnegative: set[int] = set()  # what is known of numbers on this path
        self.nonzero: set[int] = set()

    def argument(self, value: float) -> int:
        """The node by which the program gets a Python number."""
        self.scalars.append(value)
        return self.argument_at(len(self.scalars) - 1)

    def argument_at(self, index: int) -> int:
        """Two branches pass different scalars in the same places, so the name holds the path."""
        return self.graph.argument(f"{self.path}#{index}")


class Term(NamedTuple):
    """A number that one parameter gives to a total."""

    owner: Owner
    node: int
    branches: int  # how many the owner had taken by then
    scalars: int  # and how many it had used


class Symbol:
    """What one stand-in stands for."""

    __slots__ = ("info", "memory", "owner")

    def __init__(self, owner: Owner, memory: Memory, info: TensorInfo) -> None:
        self.owner = owner
        self.memory = memory
        self.info = info

    def view(self, **changes: Any) -> "Symbol":
        """The same memory under another description."""
        return Symbol(self.owner, self.memory, self.info.replace(**changes))
