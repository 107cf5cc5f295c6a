"""One optimizer's life across ranks: what each step, save and load asks of the others."""

import warnings
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import repeat
from operator import attrgetter, is_not, or_
from typing import Any

from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from truestep.engine import Job, refuse_capture
from truestep.engine.survey import survey
from truestep.errors import TruestepError, TruestepWarning
from truestep.ranks import Communicator, Cut, CutTensor, digest
from truestep.shard import entries, facts
from truestep.shard.apart import Apart
from truestep.shard.holdings import Division, Holdings, Order, target
from truestep.shard.partition import can_cut
from truestep.shard.pieces import Cutter

_grad = attrgetter("grad")
_STEP = "a sharded optimizer's step"

_all: "weakref.WeakSet[Sharing]" = weakref.WeakSet()


class Sharing:
    """The engine's `Share`.

    Before any other collective of a step, the ranks agree on all that decides which collectives
    follow. A rank that fails says so in the next such vote, so nobody waits for it.
    """

    def __init__(self, optimizer: Optimizer, comm: Communicator) -> None:
        self.optimizer, self.comm = optimizer, comm
        self.team = comm
        self.holdings = Holdings(optimizer, comm)
        self.consolidated: dict[int, tuple[Tensor, int, Tensor]] | None = None
        self.is_raw = False  # Whether the optimizer's own methods may see the state as it is.
        self.around_built_in: Callable[[], AbstractContextManager[object]] = nullcontext
        self._is_loaded = False  # until the ranks have compared what they loaded
        self._damage = ""
        self._owes_vote = False
        self._key: object = None
        self._active: set[Tensor] = set()
        self._mark = self._size = 0
        self._gradients = b""
        self._compared: set[Tensor] = set()
        self._unseen: list[Tensor] = []
        self._written: Sequence[tuple[int, str]] = ()
        self._cutter = Cutter(optimizer, comm, {})
        self._apart = Apart(self.holdings, self._vote_within)
        self._course = ""
        self._bytes_sent: int | None = None
        _all.add(self)

    # A step.

    @contextmanager
    def stepping(self) -> Iterator[None]:
        was_raw, self.is_raw = self.is_raw, True
        try:
            yield
        except Exception as error:
            if self._owes_vote:
                self.vote("failure", failure=error)
            raise
        finally:
            self.is_raw, self._owes_vote = was_raw, False
            self._cutter.forget_step()

    def begin(self) -> None:
        if self._apart.is_running:
            return
        refuse_capture("a sharded step compares the ranks on the host. Step outside the graph.")
        self._owes_vote, self.consolidated, self._course = True, None, "is taken"
        self.require_intact()
        tables = entries.tables(self.optimizer)
        if entries.count_elements(tables) != self._size:
            self.holdings.cut_strays()
            self._size = entries.count_elements(tables)
        groups = self.optimizer.param_groups
        parameters = [p for group in groups for p in group["params"]]
        active = self._gradients = bytes(map(is_not, map(_grad, parameters), repeat(None)))
        if 0 in active:
            for table in tables:
                active = bytes(map(or_, active, map(bool, map(table.get, parameters))))
        layouts = survey([parameters]).numbers.tobytes()
        key = list(map(id, parameters)), [len(group["params"]) for group in groups], active, layouts
        if key != self._key:
            facts.require_shardable(self.optimizer)
            self._active = {p for p, is_active in zip(parameters, active) if is_active}
            self._unseen = [p for p in parameters if p in self._active and p not in self._compared]
            self._mark = digest(facts.of_parameters(self.optimizer), active)
            # Owners of whole tensors last, so they are chosen only once the ranks have agreed.
            if not self.holdings.division.whole_because:
                self._rearrange(self.holdings.plan(self._active))
            self._key = key

    def skip(self) -> None:
        self._course = "is skipped"
        if not self._apart.is_running:
            self.vote("skip")

    def cut(self, jobs: list[Job]) -> list[Job]:
        return self._cutter.cut(jobs)

    def agree(self, written: Sequence[tuple[int, str]]) -> None:
        self._written = written
        if self._owes_vote and not self._apart.is_running:
            self.vote("run", self._cutter.mark(written))

    def exchange(self) -> None:
        if self._written:
            self._cutter.exchange(self._written)
            self._bytes_sent = self._cutter.bytes_sent

    def inside(self) -> AbstractContextManager[object]:
        return self.around_built_in()

    def piece(self, parameter: Tensor) -> Tensor:
        cut = self.holdings.division.cuts.get(parameter)
        return parameter if cut is None else cut.piece(parameter, self.comm.rank)

    def own_part(self, parameter: Tensor, whole: Tensor) -> Tensor:
        cut = self.holdings.division.cuts.get(parameter)
        if cut is None or whole.shape != cut.shape:
            return whole
        return cut.copy_of_piece(whole, self.comm.rank)

    def whole_like(self, parameter: Tensor, entry: Tensor) -> Tensor | None:
        for path, tensor in entries.entries_of(entries.tables(self.optimizer), parameter):
            if tensor is entry and (cut := self.holdings.cut_of(parameter, path, tensor)):
                return cut.empty(cut.shape, entry.dtype, "meta")
        return None

    def replicated(self, tensors: Sequence[Tensor]) -> list[bool]:
        peers = [each for each in _all if each.comm.group is self.comm.group]
        stepped = {id(p) for each in peers for p in each.holdings.parameters}
        return [
            can_cut(t) and (id(t) in stepped or (isinstance(t, Parameter) and not t.requires_grad))
            for t in tensors
        ]

    def use_pieces(self) -> bool:
        if not self.holdings.division.whole_because:
            return False
        self._rearrange(self.holdings.plan_pieces(self._active))
        return True

    def outside(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: self._apart.call_outside(partial(closure, *args, **kwargs))

    def run_whole(self, step: Callable[[], Any], reason: str) -> Any:
        if not self._owes_vote:
            self.begin()
        self._course = f"has no kernel ({reason})"
        self.vote("whole")
        self._rearrange(self.holdings.plan(self._active, reason))
        if self.holdings.division.replicated_because:
            self._owes_vote, self._bytes_sent = False, 0
            return step()
        try:
            result = self._apart.run(step)
        except BaseException as error:
            # A closure may hold collectives of its own, in which the others now wait.
            self._owes_vote &= not self._apart.is_outside
            if self._apart.has_written:
                self._damage = f"{type(error).__name__}: {error}"
            raise
        self._owes_vote, self._bytes_sent = False, self._apart.bytes_sent
        if reason := self.holdings.division.replicated_because:
            self._warn_of_replication(reason)
        return result

    def stay_whole(self, reason: str) -> None:
        """After `gather`: never cut the state again."""
        self.holdings.division, self._key = Division(replicated_because=reason), None
        self._warn_of_replication(reason)

    def _warn_of_replication(self, reason: str) -> None:
        message = f"{type(self.optimizer).__name__} cannot be sharded, for {reason}."
        message += " Every rank holds all of its state, and takes the whole step."
        warnings.warn(message, TruestepWarning, stacklevel=3)

    def vote(self, stage: str, detail: int = 0, failure: BaseException | None = None) -> None:
        """Collective. Raises on all ranks unless they are at this stage of the same step."""
        self._owes_vote = False
        weights = facts.of_weights(self.optimizer, self._unseen) if failure is None else {}
        options = facts.of_groups(self.optimizer) | facts.of_options(self.optimizer)
        options |= self.last_load
        options["whether the state is replicated"] = bool(self.holdings.division.replicated_because)
        mark = digest(stage, detail, self._mark, self._gradients, options, weights)

        def describe() -> dict[str, object]:
            found = facts.of_parameters(self.optimizer) | facts.of_gradients(self.optimizer)
            found |= {"the step": self._course}
            return found | options | weights

        self.comm.agree(mark, describe, _STEP, failure)
        self._compared.update(self._unseen)
        self._unseen, self._is_loaded = [], False

    def _vote_within(self, detail: int) -> None:
        self._owes_vote = False
        self.comm.agree(detail, dict, _STEP)
        self._owes_vote = True

    def _rearrange(self, division: Division) -> None:
        if self.holdings.must_move(division):
            self.vote("move", digest(self.holdings.describe_pieces()))
        self.holdings.rearrange(division)
        self._owes_vote = True
        self._cutter = Cutter(self.optimizer, self.comm, division.cuts)

    def notes(self) -> list[str]:
        division = self.holdings.division
        if division.replicated_because:
            choice = f"not at all, for {division.replicated_because}"
        elif division.whole_because:
            choice = f"in whole tensors, for {division.whole_because}"
        elif self._key is None and self._bytes_sent is None:
            choice = "as its first step will decide"
        else:
            choice = "in even shares that cut through tensors"
        sizes = self.holdings.bytes_by_rank()
        held = ", ".join(f"{size:,}" for size in sizes)
        if len(sizes) > 16:
            held = f"from {min(sizes):,} to {max(sizes):,}"
        lines = [f"Sharded over {self.comm.size} ranks {choice}.", f"State bytes by rank: {held}."]
        if self._bytes_sent is not None:
            lines.append(f"Rank {self.comm.rank} sent {self._bytes_sent:,} bytes in the last step.")
        return lines

    # Between steps.

    def require_intact(self) -> None:
        if self._damage:
            raise TruestepError(
                f"An earlier step of this sharded optimizer stopped halfway ({self._damage}), and "
                "the ranks' weights and state no longer fit together. Load a checkpoint."
            )

    def trim(self) -> None:
        """Keep this rank's share of any state that is whole here. Nothing travels."""
        self._key = self.consolidated = None
        self.holdings.rearrange(self.holdings.plan(set(self.holdings.stateful())))

    def gather(self) -> None:
        """Collective. Give every rank the whole state, until the next `trim`."""
        self.holdings.rearrange(self.holdings.division.without_state())

    @contextmanager
    def raw(self) -> Iterator[None]:
        was_raw, self.is_raw = self.is_raw, True
        try:
            yield
        finally:
            self.is_raw = was_raw

    def state_dict_in_portions(self) -> Any:
        """For `ts.save`: the plain optimizer's dict, with a `CutTensor` for each piece."""
        self.require_intact()
        self.holdings.cut_strays()
        rank = self.comm.rank
        with (
            self.raw(),
            self.holdings.showing(lambda t, cut: CutTensor(t, cut, rank) if cut else t),
        ):
            try:
                return self.optimizer.state_dict()
            except (AttributeError, TypeError) as error:
                if CutTensor.__name__ not in str(error):
                    raise
                raise TruestepError(
                    f"{type(self.optimizer).__name__}.state_dict(), or a hook of it, computes with "
                    "the state's tensors, of which a rank has only pieces. Call "
                    "consolidate_state_dict() on all ranks, and save state_dict() on one."
                ) from error

    @property
    def takes_pieces(self) -> bool:
        """Whether all the state is the optimizer's own, so that a load can read just a share."""
        return len(entries.tables(self.optimizer)) == 1

    def arrival(
        self, states: Mapping[Tensor, Any], staying: Collection[Tensor], order: Order | None = None
    ) -> "Arrival":
        return Arrival(states, self.holdings.plan_arrival(states, staying, order))

    def load(self, undo: ExitStack, division: Division | None, work: Callable[..., Any]) -> None:
        """Have `work(undo)` put in state that is divided so. For whole state it is collective."""
        tables = entries.tables(self.optimizer)
        before = self.holdings.division, self._damage, self._is_loaded, list(map(dict, tables))
        inner = ExitStack()

        def put_back() -> None:
            with self.raw():
                inner.close()
            self.holdings.division, self._damage, self._is_loaded, contents = before
            self._key = None
            for table, content in zip(entries.tables(self.optimizer), contents):
                table.clear()
                table.update(content)

        undo.callback(put_back)
        if division is None and not self._damage:
            self.gather()
        self.holdings.division = division or self.holdings.division.without_state()
        self._damage, self._key, self.consolidated = "", None, None
        with self.raw():
            work(inner)
        if division is None:
            self.trim()
        self._is_loaded |= any(before[-1]) or any(entries.tables(self.optimizer))

    @property
    def last_load(self) -> dict[str, object]:
        """It is read late, for `ts.load` fills the tensors after it has put them in."""
        if not self._is_loaded:
            return {}
        return {"the load since the last step": facts.of_counters(self.optimizer)}


class Arrival:
    """How state that is being loaded will be divided."""

    def __init__(self, states: Mapping[Tensor, Any], division: Division) -> None:
        self.division = division
        self.cuts: dict[tuple[Tensor, int], Cut] = {
            (p, id(leaf)): cut
            for p, state in states.items()
            for path, leaf in entries.leaves(state, (0,))
            if (cut := target(division, p, path, leaf.shape))
        }
        """By parameter and the `id` of the arriving tensor. Any other is loaded whole."""
