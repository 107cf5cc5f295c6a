"""A process group's store, time-out and gloo twin, a DTensor's local part, and who reads state."""

import itertools
import math
import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from truestep.torch_internals.callers import is_called_from

Shape = tuple[int, ...]


def store_of(group: "dist.ProcessGroup") -> "dist.Store":
    """The store in which this group's ranks found each other. Its keys are the group's own."""
    return dist.distributed_c10d._get_process_group_store(group)


def timeout_of(group: "dist.ProcessGroup") -> float | None:
    """The seconds that the group waits in a collective, if its back end tells."""
    for device in group._device_types:
        options = getattr(group._get_backend(device), "options", None)
        if timeout := getattr(options, "_timeout", None):
            return float(timeout.total_seconds())
    return None


def gloo_group_beside(group: Any, prefix: str) -> "dist.ProcessGroup":
    """Create a gloo group with the same ranks in the same order. All of them must call this.

    `dist.new_group` will not do, because the ranks outside the group would have to call it too.
    """
    store = dist.PrefixStore(prefix, store_of(group))
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    timeout = timedelta(seconds=timeout_of(group) or 1800)
    host, kind = dist.ProcessGroup(store, rank, size), dist.ProcessGroup.BackendType.GLOO
    gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
    host._set_default_backend(kind)
    host._register_backend(torch.device("cpu"), kind, gloo)
    known = dist.distributed_c10d._world.pg_group_ranks
    known[host] = known[group]
    return host


def is_dtensor(value: object) -> bool:
    # Importing the class takes long, and no DTensor exists before someone has.
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return kind is not None and isinstance(value, kind)


def local_part(tensor: Any) -> torch.Tensor:
    """A DTensor's own memory on this rank; always the same object, and outside of autograd.

    Any other tensor comes back as it is.
    """
    local: torch.Tensor = tensor._local_tensor if is_dtensor(tensor) else tensor
    return local


def with_local_part(tensor: Any, local: torch.Tensor) -> torch.Tensor:
    """The inverse of `local_part`: a DTensor like this one, if it is one, around `local`."""
    return type(tensor)(local, tensor._spec, requires_grad=False) if is_dtensor(tensor) else local


def spec_of(tensor: Any) -> Any:
    """A hashable value that is equal for DTensors with equal meshes, placements and shapes."""
    return tensor._spec


def local_box(tensor: Any) -> tuple[Shape, Shape] | None:
    """The offsets and sizes of a DTensor's local part, if that is one block of the whole."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    mesh, placements = tensor.device_mesh, tensor.placements
    if any(placement.is_partial() for placement in placements):
        return None
    for index, placement in enumerate(placements):
        # A strided shard, as FSDP2 makes over tensor parallelism, is one block only if the later
        # dimensions of the mesh split it by just its factor.
        if (factor := getattr(placement, "split_factor", 1)) > 1:
            later = range(index + 1, len(placements))
            same_dim = [d for d in later if getattr(placements[d], "dim", None) == placement.dim]
            if factor != math.prod(map(mesh.size, same_dim)):
                return None
    sizes, offsets = compute_local_shape_and_global_offset(tensor.shape, mesh, placements)
    if tuple(sizes) != tuple(local_part(tensor).shape) and local_part(tensor).numel():
        return None
    for placement in placements:
        if getattr(placement, "split_factor", 1) > 1 and local_part(tensor).numel():
            dim = placement.dim
            # torch 2.9 computes offsets for an uneven strided shard that are not where it cuts.
            if _local_indices(tensor, dim) != list(range(offsets[dim], offsets[dim] + sizes[dim])):
                return None
    return tuple(offsets), tuple(local_part(tensor).shape)


def all_boxes(
    shape: Shape, mesh: Any, placements: Any, only: int | None = None
) -> list[tuple[Shape, Shape]]:
    """As `local_box`, for such a DTensor on each rank in the mesh's order, or on `only` one."""
    from torch.distributed.tensor._utils import _compute_local_shape_and_global_offset as compute

    coordinates = list(itertools.product(*map(range, mesh.shape)))
    chosen = coordinates if only is None else [coordinates[only]]
    found = (compute(shape, mesh.shape, list(at), placements) for at in chosen)
    return [(tuple(offsets), tuple(sizes)) for sizes, offsets in found]


def group_of_mesh(mesh: Any) -> Any:
    """A process group of all its ranks. One may have to be made, which is collective."""
    if mesh.ndim > 1 and mesh.size() == dist.get_world_size():
        return dist.group.WORLD
    return (mesh if mesh.ndim == 1 else mesh._flatten()).get_group()


def _local_indices(tensor: Any, dim: int) -> list[int]:
    """The indices along `dim` that torch gives this rank when it cuts such a tensor."""
    from torch.distributed.tensor import Replicate, distribute_tensor

    shape = [-1 if d == dim else 1 for d in range(tensor.ndim)]
    indices = torch.arange(tensor.shape[dim], device="cpu").view(shape)
    placements = [p if getattr(p, "dim", None) == dim else Replicate() for p in tensor.placements]
    cut = distribute_tensor(indices, tensor.device_mesh, placements, src_data_rank=None)
    found: list[int] = local_part(cut).flatten().tolist()
    return found


def is_flat_parameter(tensor: torch.Tensor) -> bool:
    """Whether FSDP1 has made this parameter, or has made it a view of one of its own."""
    return any(getattr(tensor, mark, False) for mark in ("_is_flat_param", "_fsdp_flattened"))


def is_prepared_by_accelerate() -> bool:
    """Whether accelerate is wrapping an optimizer, and so loads the state dict that it takes."""
    return is_called_from("accelerate.optimizer", "__init__")


def is_read_by_distributed_checkpoint() -> bool:
    """Whether `get_optimizer_state_dict` asks for a state dict, as it does on all ranks at once."""
    return is_called_from("torch.distributed.checkpoint.state_dict", "_get_optim_state_dict")
