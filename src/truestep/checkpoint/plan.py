"""A load is planned in full before anything changes, and then carried out."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truestep.checkpoint.naming import Naming
from truestep.checkpoint.storage.datafile import BLOCK
from truestep.checkpoint.storage.memory import DTYPE_NAMES, identity, why_unsupported
from truestep.checkpoint.storage.nested import identical, tensors_in
from truestep.checkpoint.storage.pieces import NO_BLOCK, is_sharded, local_piece
from truestep.checkpoint.storage.regions import Region
from truestep.checkpoint.storage.source import Source
from truestep.checkpoint.storage.stored import InMemory, StoredTensor
from truestep.checkpoint.storage.threads import run_all
from truestep.errors import TruestepError
from truestep.names import same_values
from truestep.torch_internals.conversion import storage_id

_PLAIN = (Tensor, torch.nn.Parameter)

Action = Callable[[ExitStack], object]
"""Work that may fail. It first puts on the stack what would undo it."""


@dataclass
class LoadReport:
    """What a load did."""

    source: str
    format: str
    restored: list[str] = field(default_factory=list)
    """The keys of the entries that were restored, in whole or in part."""
    left: list[str] = field(default_factory=list)
    """With `partial=True`, everything that was not loaded, and why."""
    unused: list[str] = field(default_factory=list)
    """The keys of saved entries that nothing was passed for."""
    notes: list[str] = field(default_factory=list)
    """What was cast, and what had to be assumed about another tool's file."""

    def __str__(self) -> str:
        lines = [f"Loaded {self.source} ({self.format})"]
        for title, keys in (("Restored", self.restored), ("Not asked for", self.unused)):
            lines += [f"{title}: {', '.join(keys)}"] if keys else []
        for title, items in (("Left", self.left), ("Notes", self.notes)):
            lines += [f"{title}:", *(f"  {item}" for item in items)] if items else []
        return "\n".join(lines)


class Fill(NamedTuple):
    label: str
    out: Tensor
    stored: StoredTensor
    region: Region | None = None


class LoadPlan:
    """Collects differences and pending changes.

    Steps may fail, so they run before the fills, which cannot be undone without a copy.
    """

    def __init__(
        self,
        source: Source,
        naming: Naming,
        rename: Callable[[str], str],
        partial: bool,
        cast: bool,
    ) -> None:
        self.source, self.naming, self.rename = source, naming, rename
        self.partial, self.cast = partial, cast
        self.rank, self.ranks = 0, 1
        self.report = LoadReport(source.name, source.format)
        self.regrouped: dict[int, tuple[int, list[list[int]]]] = {}
        """By the id of a `param_groups` list: the saved group count, and each one's origins."""
        self.models: dict[str, str] = {}
        """From the key of each saved module to the key of the module that it is loaded into."""
        self.needs_weights = False
        """Whether a step may read the models' weights, which must then be in place before it."""
        self._weights = 0
        self.afterwards: list[Callable[[], object]] = []
        """Work that cannot fail, for when the tensors are in place."""
        self._steps: list[tuple[str, Action]] = []
        self._fills: list[Fill] = []
        self._claims: dict[object, tuple[str, StoredTensor]] = {}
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

    def step(self, key: str, work: Action, reads: Any) -> None:
        """Schedule work that reads the stored tensors in `reads`."""
        self.expect(reads)
        self._steps.append((key, work))

    @property
    def step_keys(self) -> list[str]:
        return [key for key, _ in self._steps]

    def expect(self, value: Any) -> None:
        for _, stored in tensors_in(value):
            if isinstance(stored, StoredTensor):
                stored.expect()

    def accepts_dtype(self, label: str, found: torch.dtype, wanted: torch.dtype) -> bool:
        if found != wanted:
            found_name, wanted_name = DTYPE_NAMES[found], DTYPE_NAMES[wanted]
            if self.cast and wanted.is_complex >= found.is_complex:
                self.report.notes.append(f"{label}: cast from {found_name} to {wanted_name}")
                return True
            line = f"{label}: {found_name} in the checkpoint, but {wanted_name} here"
            self.mismatch(line, "To convert between dtypes, pass cast=True.")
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
                if isinstance(out, Tensor):
                    self.afterwards.append(lambda: torch.autograd.graph.increment_version(out))
        elif reason := why_unsupported(out):
            self.refuse(f"{label}: cannot be loaded into {reason}")
        elif 0 in out.stride() and any(n > 1 and not s for n, s in zip(out.shape, out.stride())):
            self.refuse(f"{label}: cannot be loaded into an expanded tensor; clone it first")
        else:
            stored.expect(region)
            if self.claim(label, out, stored):
                self._fills.append(Fill(label, out, stored, region))

    def mark_weights(self) -> None:
        """All fills so far are of models' tensors."""
        self._weights = len(self._fills)

    def fill_new(self, out: Tensor, stored: StoredTensor, region: Region | None = None) -> None:
        """Schedule, from within a step, an expected read into a tensor that it has just made."""
        self._fills.append(Fill("", out, stored, region))

    def claim(self, label: str, out: Tensor, stored: StoredTensor) -> bool:
        """Whether this is the first value for a tensor. Any later one must be the same."""
        mark = id(out) if type(out) not in _PLAIN or out.is_sparse else identity(out)
        if mark not in self._claims:
            self._claims[mark] = label, stored
            return True
        if not identical(self._claims[mark][1], stored):
            self._conflict(self._claims[mark][0], label)
        return False

    def check(self) -> None:
        """Raise every difference in one error, or any damage to what is going to be read."""
        for fills in _overlapping(self._fills):
            self._check_views(fills)
        if self._problems:
            lines = [f"  {line}" for line in self._problems]
            headline = f"Nothing was loaded, because {self.source.name} does not match:"
            raise TruestepError("\n".join([headline, *lines, *filter(None, self._advice)]))
        self.source.verify()

    def execute(self, in_step: Callable[[], object] | None = None) -> None:
        """`in_step` waits for the other ranks, and raises if one of them has failed."""
        in_step = in_step or (lambda: None)
        early = self._fills[: self._weights] if self.needs_weights else []
        # The weights go back first, for undoing a step may read them too.
        with ExitStack() as undo, ExitStack() as undo_weights:
            for fill in early:
                before = InMemory(fill.out.detach().to("cpu", copy=True))
                undo_weights.callback(before.read_into, fill.out)
            _read(early)
            for key, work in self._steps:
                try:
                    work(undo)
                except Exception as error:
                    raise TruestepError(
                        f"Nothing was loaded, because {key!r} refused its state from "
                        f"{self.source.name}. {type(error).__name__}: {error}"
                    ) from error
                in_step()
            undo.pop_all()
            undo_weights.pop_all()
        _read(self._fills[len(early) :])
        for work_after in self.afterwards:
            work_after()

    def _conflict(self, first: str, second: str) -> None:
        self.refuse(f"{first} and {second}: one tensor here, but they differ in the checkpoint")

    def _check_views(self, fills: list[Fill]) -> None:
        """Rehearse writes to overlapping views in scratch memory, to see that they agree."""
        start = min(fill.out.data_ptr() for fill in fills) // 16 * 16
        size = -(-(max(_end(fill.out) for fill in fills) - start) // 16) * 16
        scratch = torch.empty(size, dtype=torch.uint8, device="cpu")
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
                self._conflict(fill.label, ", ".join(f.label for f in fills if f is not fill))


def _read(fills: list[Fill]) -> None:
    def read(fill: Fill) -> None:
        fill.stored.read_into(fill.out, fill.region)

    # The caller's dict may hold the very tensors that are about to be written.
    if held := [(fill.stored, fill.out) for fill in fills if isinstance(fill.stored, InMemory)]:
        written = {storage_id(fill.out) for fill in fills} - {None}
        for stored, out in held:
            if storage_id(stored.tensor) in written and identity(stored.tensor) != identity(out):
                stored.tensor = stored.tensor.clone()
    large = []
    for fill in fills:
        # Copies to a device stay on this thread, and so on the caller's stream.
        if fill.out.is_cpu and fill.out.nbytes >= BLOCK and not fill.out.is_inference():
            large.append(fill)
        else:
            read(fill)
    run_all(read, large)


def _overlapping(fills: list[Fill]) -> Iterator[list[Fill]]:
    by_device = defaultdict(list)
    for fill in fills:
        if fill.out.numel() and fill.out.device.type in ("cpu", "cuda"):
            by_device[fill.out.device].append(fill)
    for members in by_device.values():
        cluster: list[Fill] = []
        end = 0
        for fill in sorted(members, key=lambda fill: fill.out.data_ptr()):
            if fill.out.data_ptr() >= end:
                if len(cluster) > 1:
                    yield cluster
                cluster = []
            cluster.append(fill)
            end = max(end, _end(fill.out))
        if len(cluster) > 1:
            yield cluster


def _end(tensor: Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.data_ptr() + tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.data_ptr() + (last + 1) * tensor.itemsize
