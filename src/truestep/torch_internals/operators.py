"""What a dispatch mode can learn about an operator of torch without running it on data."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes

__all__ = [
    "TorchDispatchMode",
    "Traits",
    "has_one_user",
    "is_operator",
    "results_in_place",
    "traits_of",
    "without_dispatch_modes",
    "written_by",
]


class Traits(NamedTuple):
    name: str
    is_composite: bool  # made of other operators, which `decompose` calls
    is_view: bool
    reshapes: bool  # changes an argument's sizes or strides in place
    changes_storage: bool  # resizes or replaces its storage as well
    is_predictable: bool  # torch's own, not random, and its results' shapes follow from shapes
    is_over_lists: bool  # treats the items of its lists one by one
    returns_written: bool  # its results, if any, are the arguments that it writes
    has_out: bool
    is_random: bool
    is_collective: bool  # of torch.distributed
    writes: tuple[tuple[int, str], ...]


@cache
def traits_of(operator: Any) -> Traits:
    schema, tags, name = operator._schema, set(operator.tags), operator.overloadpacket.__name__
    writes = [(i, a) for i, a in enumerate(schema.arguments) if _is_written(a)]
    returns_written = bool(writes) and all(map(_is_written, schema.returns))
    returns_tensors = all("Tensor" in str(result.type) for result in schema.returns)
    erratic = {torch.Tag.nondeterministic_seeded, torch.Tag.dynamic_output_shape}
    erratic.add(torch.Tag.data_dependent_output)
    is_ours = operator.namespace == "aten"
    return Traits(
        str(operator),
        is_ours and operator.has_kernel_for_dispatch_key("CompositeImplicitAutograd"),
        operator.is_view or name in ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"),
        torch.Tag.inplace_view in tags,
        is_ours and name.startswith(("set_", "resize", "_resize")),
        is_ours
        and not tags & erratic
        and (returns_written or (not writes and returns_tensors and bool(schema.returns))),
        is_ours and name.startswith(("_foreach_", "_fused_")),
        returns_written,
        any(argument.kwarg_only for _, argument in writes),
        torch.Tag.nondeterministic_seeded in tags,
        "c10d" in operator.namespace,
        tuple((index, argument.name) for index, argument in writes),
    )


def is_operator(function: object) -> bool:
    """Whether it comes from `torch.ops`, as one overload or as all of them."""
    return hasattr(function, "_schema") or hasattr(function, "_qualified_op_name")


def written_by(traits: Traits, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that a call writes: tensors, or lists of them."""
    return [args[index] if index < len(args) else kwargs.get(name) for index, name in traits.writes]


def results_in_place(operator: Any, written: list[Any]) -> Any:
    """What an operator that `returns_written` would return."""
    count = len(operator._schema.returns)
    return None if count == 0 else written[0] if count == 1 else tuple(written[:count])


def has_one_user(tensor: Tensor) -> bool:
    """Whether no other tensor is a view of this one's storage."""
    storage = tensor.untyped_storage()
    return bool(torch._C._storage_Use_Count(storage._cdata) == 2)  # `storage` counts too.


def _is_written(argument: Any) -> bool:
    return argument.alias_info is not None and bool(argument.alias_info.is_write)
