"""Saves and loads that all ranks make together, because each holds a shard of the run."""

import time
from collections.abc import Callable, Collection, Container, Iterator, Mapping
from contextlib import ExitStack, suppress
from typing import Any, Protocol

import torch.distributed as dist
from torch import Tensor

from truestep import names
from truestep.checkpoint.inner import inner_optimizers
from truestep.checkpoint.run import kind_of
from truestep.checkpoint.storage.folder import Transaction, saving_to, transaction
from truestep.checkpoint.storage.nested import find_in, path_text, tensors_in
from truestep.checkpoint.storage.pieces import is_live_tensor
from truestep.checkpoint.storage.places import Place
from truestep.checkpoint.storage.source import Entry
from truestep.checkpoint.storage.writer import Fragment, Writer, commit
from truestep.engine import behind_proxies, stepper_of
from truestep.errors import TruestepError
from truestep.ranks import Communicator, Rendezvous
from truestep.torch_internals.distributed import is_dtensor, is_flat_parameter
from truestep.torch_internals.modules import is_fsdp1, reshard

_CHECK_INTERVAL = 0.5  # seconds of writing between two looks at whether another rank has failed


class ShardedOptimizer(Protocol):
    """What a checkpoint needs of `ts.shard`, which lies in a higher layer."""

    optimizer: Any
    comm: Communicator

    def state_dict_for_save(self, read: Callable[[Any], Any] | None = None) -> Any:
        """The plain optimizer's state dict, with a `CutTensor` for each piece."""

    def plan_load(
        self, states: Mapping[Tensor, Any], replaced: Container[Tensor], order: Any
    ) -> Any:
        """Plan how each tensor is cut, in the plan's `cuts`. None if the state must load whole."""

    def load(self, undo: ExitStack, plan: Any, work: Callable[[ExitStack], object]) -> None:
        """Call `work`, which installs state that is already cut as `plan_load` has planned."""


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def share_of(optimizer: Any) -> ShardedOptimizer | None:
    """The sharding that `ts.shard` has attached to an optimizer, if any. Looks through proxies."""
    stepper: Any = stepper_of(behind_proxies(optimizer))
    return None if stepper is None else stepper.share


def refuse_wrapped_share(optimizer: Any) -> None:
    """Raise if a wrapper such as Lookahead holds a sharded optimizer.

    The wrapper has state of its own, and assumes that the inner optimizer's state is whole.
    """
    outer = behind_proxies(optimizer)
    for share in filter(None, map(share_of, [outer, *inner_optimizers(outer).values()])):
        if share.optimizer is not outer:
            raise TruestepError(
                f"{type(outer).__name__} wraps a sharded {type(share.optimizer).__name__}. Call "
                "ts.shard on the outermost optimizer only; or, if the wrapper has no state, pass "
                "the inner one."
            )


def rendezvous_for(
    call: str, objects: Mapping[str, Any], per_rank: Collection[str] = ()
) -> Rendezvous | None:
    """Wait for the other ranks, if any of the objects needs them."""
    if not is_distributed():
        return None
    groups = {
        key: found for key, obj in objects.items() if (found := set(_process_groups(key, obj)))
    }
    if not groups and not per_rank:
        return None
    distinct = set().union(*groups.values())
    group: Any = distinct.pop() if len(distinct) == 1 else dist.group.WORLD
    why = f"{next(iter(groups))!r} is sharded" if groups else "per_rank= is given"
    return Rendezvous(group, call, f"Each has a part of its own, because {why}.")


def is_collective(objects: Mapping[str, Any]) -> bool:
    """Whether saving or loading these objects takes all ranks."""
    return any(list(_process_groups(key, obj)) for key, obj in objects.items())


def rank_and_size(rendezvous: Rendezvous | None) -> tuple[int, int]:
    """This rank and the number of ranks, as entries that differ by rank count them."""
    if rendezvous is not None:
        return rendezvous.rank, rendezvous.size
    if is_distributed():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def require_same_entries(
    rendezvous: Rendezvous, entries: Mapping[str, Entry], facts: Mapping[str, object]
) -> None:
    """Raise unless all ranks save the same names and shapes."""
    found: dict[str, object] = {key: entry.kind for key, entry in entries.items()}
    for key, entry in entries.items():
        if entry.kind != "object":
            is_compared = is_dtensor if entry.kind == "value" else is_live_tensor
            for path, tensor in find_in(entry.state, is_compared, (key,)):
                found[path_text(path)] = f"{tensor.dtype} {tuple(tensor.shape)}"
        if entry.kind == "optimizer":
            for label, record in entry.state["parameters"].items():
                found[f"{key}/{label}"] = f"{record['dtype']} {tuple(record['shape'])}"
    rendezvous.require_same({**facts, **found})


def write_together(
    rendezvous: Rendezvous,
    writer: Writer,
    folder: Place,
    after: int,
    check: Callable[[Transaction], None],
) -> None:
    """Each rank writes its files. Rank 0 commits once it has heard from all, if `check` allows."""
    if rendezvous.rank == 0:
        with transaction(folder, after) as current:
            check(current)
            rendezvous.exchange(answer=lambda _: current.save_id)
            fragments: list[Fragment] = []

            def collect(found: list[Fragment]) -> None:
                fragments.extend(found)
                current.await_files([file["name"] for part in found for file in part["files"]])
                check(current)

            rendezvous.exchange(_write(rendezvous, writer, folder, current.save_id), collect)
            rendezvous.exchange(answer=lambda _: commit(current, fragments))
        return
    save_id = rendezvous.exchange()
    with ExitStack() as undo, saving_to(folder, "All ranks must be able to write to it. "):
        # The mount of an object store shows a folder to other machines only once it has a file.
        for new in reversed(folder.make()):
            undo.callback(new.remove_if_empty)
        undo.callback(_delete_own_files, folder, save_id, rendezvous.rank)
        rendezvous.exchange(_write(rendezvous, writer, folder, save_id))
        undo.pop_all()  # Until this rank has entered the next exchange, nothing can be committed.
    rendezvous.exchange()


def _delete_own_files(folder: Place, save_id: str, rank: int) -> None:
    with suppress(OSError):
        for name, file in folder.children().items():
            if name.startswith(f"truestep-{save_id}-{rank:05}-"):
                file.unlink()


def _write(rendezvous: Rendezvous, writer: Writer, folder: Place, save_id: str) -> Fragment:
    last = time.monotonic()

    def check_others(*_: int) -> None:
        nonlocal last
        if time.monotonic() - last > _CHECK_INTERVAL:
            rendezvous.raise_if_failed()
            last = time.monotonic()

    fragment = writer.write(folder, save_id, check_others)
    rendezvous.raise_if_failed()
    return fragment


def _process_groups(key: str, obj: Any) -> Iterator[Any]:
    """The process groups over which an object is sharded. FSDP2 is made to show its shards."""
    kind = kind_of(obj)
    tensors: list[Any] = []
    if kind == "average":
        if (comm := obj._checkpoint_comm()) is not None:
            yield comm.group
        obj, kind = obj._checkpoint_model(), "module"
    if kind == "module":
        modules = [module for _, module in names.named_modules(obj)]
        if any(map(is_fsdp1, modules)):
            raise _fsdp1_error(key)
        reshard(modules)
        tensors = list(names.named_tensors(obj).values())
    elif kind == "optimizer":
        refuse_wrapped_share(obj)
        if (share := share_of(obj)) is not None:
            yield share.comm.group
        tensors = [p for group in obj.param_groups for p in group["params"]]
    elif kind == "value":
        with suppress(RecursionError):  # The save explains what is wrong with such a value.
            tensors = [tensor for _, tensor in tensors_in(obj)]
    # On a module inside an FSDP1 wrapper, flat parameters are the only sign of FSDP1.
    if any(map(is_flat_parameter, tensors)):
        raise _fsdp1_error(key)
    for tensor in filter(is_dtensor, tensors):
        mesh = tensor.device_mesh
        if not all(placement.is_replicate() for placement in tensor.placements):
            is_part = mesh.ndim == 1 and mesh.size() < dist.get_world_size()
            yield mesh.get_group() if is_part else dist.group.WORLD


def _fsdp1_error(key: str) -> TruestepError:
    return TruestepError(
        f"{key!r} is under FullyShardedDataParallel (FSDP1), which hides the parameters in flat "
        "ones, so they cannot be saved or loaded by name. Use torch.distributed.fsdp.fully_shard."
    )
