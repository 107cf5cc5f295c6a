"""A load is planned in full before anything changes, and then carried out."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truestep.checkpoint.naming import Naming
from truestep.checkpoint.report import LoadReport
from truestep.checkpoint.storage.datafile import BLOCK
from truestep.checkpoint.storage.memory import (
    DTYPE_NAMES,
    identity,
    is_addressable,
    why_unsupported,
)
from truestep.checkpoint.storage.nested import identical, tensors_in
from truestep.checkpoint.storage.pieces import NO_BLOCK, is_sharded, local_piece
from truestep.checkpoint.storage.regions import Region, Shape
from truestep.checkpoint.storage.source import Source
from truestep.checkpoint.storage.stored import InMemory, StoredTensor
from truestep.checkpoint.storage.threads import run_all
from truestep.errors import TruestepError
from truestep.names import same_values
from truestep.strides import extent, is_expanded
from truestep.torch_internals.conversion import storage_id

CAST = "To convert between dtypes, pass cast=True."

Action = Callable[[ExitStack], object]
"""Work that may fail. It first puts on the stack what would undo it."""


class Fill(NamedTuple):
    """A read of a stored tensor, or of a region of it, straight into a live one."""

    label: str
    out: Tensor
    stored: StoredTensor
    region: Region | None = None


class LoadPlan:
    """Collects the differences, and the changes that a load will make.

    An action is a call of an object's own loader. It may fail, so the actions run before the
    fills, which cannot be undone without a copy.
    """

    def __init__(
        self,
        source: Source,
        naming: Naming,
        rename: Callable[[str], str],
        partial: bool,
        cast: bool,
        grow: bool,
    ) -> None:
        self.source, self.naming, self.rename = source, naming, rename
        self.partial, self.cast, self.grow = partial, cast, grow
        self.grown: dict[int, Shape] = {}
        """By their ids, the saved shapes of the live tensors that have grown."""
        self.rank, self.ranks = 0, 1
        self.report = LoadReport(source.name, source.format, _unread=dict(source.unread))
        self.models: dict[str, str] = {}
        """From the key of each saved module to the key of the module that it is loaded into."""
        self.regrouped: dict[int, tuple[int, list[list[int]]]] = {}
        """By the id of a `param_groups` list: the saved group count, and `Pairing.origins`."""
        self.needs_weights = False
        """Whether an action may read the models' weights, which must then be filled before it."""
        self.afterwards: list[Callable[[], object]] = []
        """Work that cannot fail, for when the tensors are filled."""
        self._actions: list[tuple[str, Action]] = []
        self._fills: list[Fill] = []
        self._weight_count = 0  # of the first fills, which are those of models
        self._claims: dict[object, Fill] = {}
        self._in_memory: list[InMemory] = []
        self._problems: list[str] = []
        self._advice: dict[str, None] = {}

    def refuse(self, line: str, advice: str = "") -> None:
        """Record something that no option makes right."""
        self._problems.append(line)
        self._advice[advice] = None

    def mismatch(self, line: str, advice: str = "") -> None:
        """Record something that a partial load leaves out, and any other load refuses."""
        if self.partial:
            self.report.left.append(line)
        else:
            self.refuse(line, advice)
            self._advice["To load what matches and leave the rest, pass partial=True."] = None

    def action(self, key: str, work: Action, reads: Any) -> None:
        """Schedule work that reads the stored tensors in `reads`."""
        self.expect(reads)
        self._actions.append((key, work))

    @property
    def action_keys(self) -> list[str]:
        return [key for key, _ in self._actions]

    def expect(self, value: Any, region: Region | None = None) -> None:
        """Announce that the stored tensors in a value will be read, so that `check` covers them."""
        for _, stored in tensors_in(value):
            if isinstance(stored, InMemory):
                self._in_memory.append(stored)
            elif isinstance(stored, StoredTensor):
                stored.expect(region)

    def accepts_dtype(self, label: str, found: torch.dtype, wanted: torch.dtype) -> bool:
        """Whether the dtypes are equal or may be cast. A cast or a mismatch is recorded."""
        if found != wanted:
            found_name, wanted_name = DTYPE_NAMES[found], DTYPE_NAMES[wanted]
            if self.cast and wanted.is_complex >= found.is_complex:
                self.report.notes.append(f"{label}: cast from {found_name} to {wanted_name}")
                return True
            line = f"{label}: {found_name} in the checkpoint, but {wanted_name} here"
            self.mismatch(line, CAST)
        return found == wanted

    def fill(
        self, label: str, out: Any, stored: StoredTensor, region: Region | None = None
    ) -> None:
        """Schedule a read straight into a live tensor, or into this rank's part of one."""
        if is_sharded(out):
            if (piece := local_piece(out)) is None:
                self.refuse(f"{label}: cannot be loaded into {NO_BLOCK}")
            elif piece.data.numel():
                self.fill(label, piece.data, stored, piece.region)
            if isinstance(out, Tensor):  # even if this rank's part is empty: `moment` compares it
                self.afterwards.append(lambda: torch.autograd.graph.increment_version(out))
        elif reason := why_unsupported(out):
            self.refuse(f"{label}: cannot be loaded into {reason}")
        elif is_expanded(out):
            self.refuse(f"{label}: cannot be loaded into an expanded tensor; clone it first")
        else:
            self.expect(stored, region)
            if self.claim(fill := Fill(label, out, stored, region)):
                self._fills.append(fill)

    def mark_weights(self) -> None:
        """Note that the fills scheduled so far are the models' weights."""
        self._weight_count = len(self._fills)

    def claim(self, fill: Fill) -> bool:
        """Whether this is the first fill of its live tensor. A later one must agree with it."""
        mark = id(fill.out) if storage_id(fill.out) is None else identity(fill.out)
        first = self._claims.setdefault(mark, fill)
        if not identical(first.stored, fill.stored):
            self._refuse_conflict(first.label, fill.label)
        return first is fill

    def check(self) -> None:
        """Raise every difference in one error, or any damage to what is going to be read."""
        for fills in _overlapping(self._fills):
            for fill in _overwritten(fills):
                others = ", ".join(other.label for other in fills if other is not fill)
                self._refuse_conflict(fill.label, others)
        if self._problems:
            lines = [f"  {line}" for line in self._problems]
            headline = f"Nothing was loaded, because {self.source.name} does not match:"
            raise TruestepError("\n".join([headline, *lines, *filter(None, self._advice)]))
        self.source.verify()

    def execute(self, barrier: Callable[[], object]) -> None:
        """`barrier` waits for the other ranks, and raises if one of them has failed."""
        self._copy_overwritten_sources()
        early = self._fills[: self._weight_count] if self.needs_weights else []
        # The weights go back first, for undoing an action may read them too.
        with ExitStack() as undo, ExitStack() as undo_weights:
            for fill in early:
                before = InMemory(fill.out.detach().to("cpu", copy=True))
                undo_weights.callback(before.read_into, fill.out)
            _read(early)
            for key, action in self._actions:
                try:
                    action(undo)
                except Exception as error:
                    raise TruestepError(
                        f"Nothing was loaded, because {key!r} refused its state from "
                        f"{self.source.name}. {type(error).__name__}: {error}"
                    ) from error
                barrier()
            undo.pop_all()
            undo_weights.pop_all()
        try:
            _read(self._fills[len(early) :])
        except TruestepError as error:
            raise type(error)(
                f"{error} The file failed after it had been verified, so the objects are now "
                "partly loaded: do not use them until a load has succeeded."
            ) from error
        for work in self.afterwards:
            work()

    def _copy_overwritten_sources(self) -> None:
        """The caller's dict may hold the very tensors that are about to be written."""
        if not self._in_memory:
            return
        written = {storage_id(fill.out) for fill in self._claims.values()} - {None}
        for stored in self._in_memory:
            if storage_id(stored.tensor) in written:
                fill = self._claims.get(identity(stored.tensor))
                if fill is None or fill.stored is not stored:
                    stored.tensor = stored.tensor.clone()

    def _refuse_conflict(self, first: str, second: str) -> None:
        self.refuse(
            f"{first} and {second}: one tensor here, but they differ in the checkpoint",
            "Load into separate tensors, and then tie them.",
        )


def _read(fills: list[Fill]) -> None:
    large = []
    for fill in fills:
        # Copies to a device stay on this thread, and so on the caller's stream.
        if fill.out.is_cpu and fill.out.nbytes >= BLOCK and not fill.out.is_inference():
            large.append(fill)
        else:
            fill.stored.read_into(fill.out, fill.region)
    run_all(lambda fill: fill.stored.read_into(fill.out, fill.region), large)


def _overlapping(fills: list[Fill]) -> Iterator[list[Fill]]:
    """The sets of fills whose ranges of addresses meet, as those of views of one storage do."""
    by_device = defaultdict(list)
    for fill in fills:
        if fill.out.numel() and is_addressable(fill.out):
            by_device[fill.out.device].append(fill)
    for members in by_device.values():
        clusters: list[list[Fill]] = []
        end = 0
        for fill in sorted(members, key=lambda fill: fill.out.data_ptr()):
            if fill.out.data_ptr() >= end:
                clusters.append([])
            clusters[-1].append(fill)
            end = max(end, fill.out.data_ptr() + extent(fill.out))
        yield from (cluster for cluster in clusters if len(cluster) > 1)


def _overwritten(fills: list[Fill]) -> Iterator[Fill]:
    """The overlapping fills whose values another would overwrite, found in scratch memory."""
    start = min(fill.out.data_ptr() for fill in fills) // 16 * 16
    end = max(fill.out.data_ptr() + extent(fill.out) for fill in fills)
    scratch = torch.empty(-(-(end - start) // 16) * 16, dtype=torch.uint8, device="cpu")
    views = [
        scratch.view(out.dtype).as_strided(
            out.shape, out.stride(), (out.data_ptr() - start) // out.itemsize
        )
        for _, out, _, _ in fills
    ]
    for fill, view in zip(fills, views):
        fill.stored.read_into(view, fill.region)
    for fill, view in zip(fills, views):
        if not same_values(view, fill.stored.read(region=fill.region).to(view.dtype)):
            yield fill
