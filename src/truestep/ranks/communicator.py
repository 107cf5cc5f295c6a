"""A process group as a step uses it, and its small collectives: checks and reductions."""

import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from truestep.errors import TruestepError
from truestep.ranks.disagreement import differences, disagreement, failed_elsewhere
from truestep.torch_internals.distributed import gloo_group_beside

Waiting = Callable[[], AbstractContextManager[object]]
"""Makes the context in which a rank waits for one that is late, such as `signals.released`."""

# A rank that is later than this is not about to come, so there is time for a signal handler.
_LATE = timedelta(milliseconds=20)

_hosts: "weakref.WeakKeyDictionary[Any, dist.ProcessGroup]" = weakref.WeakKeyDictionary()
# For each group, the all-reduce whose wait a signal handler may be interrupting, or has ended.
_waits: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Communicator:
    """A process group, as this rank sees it. A tensor travels from the device that it is on."""

    group: "dist.ProcessGroup"
    rank: int
    size: int
    devices: tuple[str, ...]  # the kinds whose tensors `group` carries, other than by gloo
    host: "dist.ProcessGroup | None"  # the same ranks, for what is in the host's memory

    @classmethod
    def of(cls, group: "dist.ProcessGroup") -> "Communicator":
        backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
        devices = tuple(kind for kind, name in backends.items() if name != "gloo")
        host = group if backends.get("cpu") in ("gloo", "fake") else _hosts.get(group)
        return cls(group, dist.get_rank(group), dist.get_world_size(group), devices, host)

    def with_host(self, prefix: str) -> "Communicator":
        """Collective. If need be a gloo group is made, under these unused keys of the store."""
        if self.host is not None:
            return self
        try:
            host = _hosts[self.group] = gloo_group_beside(self.group, prefix)
        except RuntimeError as error:
            raise TruestepError(
                f"The ranks compare their steps over gloo, which could not connect them: {error}\n"
                "Set GLOO_SOCKET_IFNAME to the network interface that joins the machines."
            ) from error
        return replace(self, host=host)

    def carries(self, device: torch.device) -> bool:
        """Whether the group has collectives for this device, as NCCL has for a GPU."""
        return device.type in self.devices

    def require_idle(self, call: str) -> None:
        """Refuse a call that would put its collectives out of order with an unfinished one."""
        if self.group in _waits:
            raise TruestepError(
                f"{call} needs the other ranks, but a sharded step is waiting for them, or was "
                "interrupted in that wait. In a signal handler, call ts.save, or set a flag for "
                "the training loop."
            )

    def highest(self, numbers: Sequence[int], waiting: Waiting | None = None) -> list[int]:
        """The maximum of each number over the ranks. It does not wait for any device."""
        values = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        work: Any = dist.all_reduce(values, dist.ReduceOp.MAX, self.host, async_op=True)
        if waiting is not None and not _ends_soon(work):
            _waits[self.group] = work
            with waiting():
                while not _ends_soon(work):  # Python runs no handler during a wait in C.
                    pass
            del _waits[self.group]
        work.wait()
        return values.tolist()

    def agree(
        self,
        mark: int,
        facts: Callable[[], Mapping[str, object]],
        subject: str,
        failure: BaseException | None = None,
        waiting: Waiting | None = None,
    ) -> None:
        """Raise on every rank unless all have the same `mark`, and none has a `failure`.

        The error lists the `facts` that differ. A rank that has failed raises its own error.
        """
        highest, lowest, failed = self.highest([mark, -mark, failure is not None], waiting)
        if failed:
            failures = self.gather(failure and f"{type(failure).__name__}: {failure}")
            if failure is None:
                raise TruestepError(failed_elsewhere(subject, dict(enumerate(failures))))
        elif highest != -lowest:
            found = self.gather({key: str(value) for key, value in facts().items()})
            lines = differences(found) or [
                "they did not run the same operations, as when a step branches on its rank to make "
                "collectives of its own"
            ]
            raise TruestepError(disagreement(subject, lines))

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        found = [None] * self.size
        dist.all_gather_object(found, value, self.host)
        return found

    def combine(self, totals: torch.Tensor, folds: Sequence[str]) -> None:
        """Replace each column of float64 totals by its "add", "maximum" or "minimum" over ranks."""
        # Columns are taken one by one: an index list would go to a GPU in a copy that waits.
        columns = totals.unbind(1)
        if sums := [column for column, fold in zip(columns, folds) if fold == "add"]:
            for column, total in zip(sums, self._reduced(sums, dist.ReduceOp.SUM)):
                column.copy_(total)
        signs = {"maximum": 1, "minimum": -1}
        if extremes := [(c, signs[fold]) for c, fold in zip(columns, folds) if fold != "add"]:
            # A back end's maximum may drop a NaN, and torch's does not.
            parts = [column * sign for column, sign in extremes]
            parts += [part.isnan().to(part.dtype) for part in parts]
            values, nans = self._reduced(parts, dist.ReduceOp.MAX).chunk(2)
            for (column, sign), value, is_nan in zip(extremes, values, nans):
                column.copy_((value * sign).masked_fill(is_nan > 0, math.nan))

    def all_to_all(self, line: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        """Send each rank its run of `line`. Returns the runs that they sent here, end to end."""
        outgoing, group = self._routed(line)
        incoming = outgoing.new_empty(sum(received))
        dist.all_to_all_single(incoming, outgoing, received, sent, group)
        return incoming.to(line.device)

    def _reduced(self, vectors: list[torch.Tensor], op: Any) -> torch.Tensor:
        stacked, group = self._routed(torch.stack(vectors))
        dist.all_reduce(stacked, op, group)
        return stacked.to(vectors[0].device)

    def _routed(self, tensor: torch.Tensor) -> tuple[torch.Tensor, "dist.ProcessGroup"]:
        """The tensor on a device from which it can travel, and the group that takes it."""
        if self.carries(tensor.device):
            return tensor, self.group
        # Without a host group these are offloaded DTensors, whose mesh has chosen the device.
        if self.host is None:
            return tensor.to(self.devices[0]), self.group
        return tensor.cpu(), self.host


def others_have_gone_on(group: "dist.ProcessGroup") -> bool:
    """Whether the ranks that a step was waiting for have come, while a handler keeps this one."""
    return group in _waits and bool(_waits[group].is_completed())


def _ends_soon(work: Any) -> bool:
    with suppress(RuntimeError):  # The last `wait` raises a real failure again.
        return bool(work.wait(_LATE))
    return bool(work.is_completed())
