"""A sharded optimizer's steps, saves and loads, as the engine and the checkpoints ask for them."""

import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import chain, compress, repeat
from operator import attrgetter, is_not, or_
from typing import Any

from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from truestep import signals
from truestep.engine import Changing, Job, Stepped, name_in, refuse_capture, stepped_groups
from truestep.engine.survey import Survey, survey
from truestep.errors import TruestepError, warn
from truestep.optim import RuleOptimizer
from truestep.program import Program
from truestep.ranks import Communicator, CutTensor, digest
from truestep.shard import entries, planning
from truestep.shard.even_shares import EvenShareStep
from truestep.shard.partition import Partition, can_cut
from truestep.shard.planning import IncomingState, Order
from truestep.shard.state import ShardedState
from truestep.shard.votes import Votes
from truestep.shard.whole_tensors import WholeTensorStep
from truestep.torch_internals.distributed import is_dtensor, is_flat_parameter

_grad = attrgetter("grad")

_by_group: "weakref.WeakKeyDictionary[Any, list[weakref.ref[Sharding]]]"
_by_group = weakref.WeakKeyDictionary()


class Sharding:
    """The engine's `Share`, which documents the methods of a step."""

    def __init__(self, optimizer: Optimizer, comm: Communicator) -> None:
        self.comm = comm
        self.state = ShardedState(optimizer, comm)
        self.votes = Votes(self.state)
        # By the id of each entry of the state: the entry, its version then, and its whole.
        self.consolidated: dict[int, tuple[Tensor, int, Tensor]] | None = None
        self.is_raw = False  # whether the optimizer's own methods may see the state as it is
        self.is_stepping = False
        self.around_built_in: Callable[[], AbstractContextManager[object]] = nullcontext
        self._even_step = EvenShareStep(self.state)
        self._whole_step = WholeTensorStep(self.state, self.votes.cast_checksum)
        self._active: set[Tensor] = set()  # the parameters that have a gradient or state
        self._planned_for: object = None  # all that the partition depends on
        self._elements = 0  # of the state; another number shows that it has been edited
        self._survey = Survey(b"", b"")  # of the parameters, in this step
        self._interruption = ""  # the error that stopped a step halfway
        self._bytes_sent: int | None = None
        self.number = len(_by_group.setdefault(comm.group, []))  # the same on every rank
        _by_group[comm.group].append(weakref.ref(self))

    @property
    def optimizer(self) -> Optimizer:
        return self.state.optimizer

    # A step.

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Around the optimizer's `step`, with signals held."""
        votes, was_stepping = self.votes, self.is_stepping
        self.comm.require_idle("A sharded step")
        try:
            self.is_stepping, votes.waiting = True, self.paused
            with self.raw():
                yield
        except Exception as error:
            votes.report(error)
            raise
        finally:
            votes.is_due = votes.has_closure = votes.has_called_closure = False
            self.is_stepping, votes.waiting, votes.before_first = was_stepping, None, None
            self._even_step.forget_jobs()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Around a closure or a wait. Signal handlers may run, and see no step under way."""
        with self.raw(False), self.around_built_in(), signals.released():
            yield

    def begin(self, groups: list[Stepped]) -> None:
        if self._whole_step.is_running:
            return
        refuse_capture("a sharded step compares the ranks on the host. Step outside the graph.")
        self.votes.is_due, self.consolidated = True, None
        self._refuse_if_interrupted()
        optimizer = self.optimizer
        parameters = list(chain.from_iterable(group["params"] for group in optimizer.param_groups))
        is_active = b"\1" * len(parameters)
        if sum(len(stepped) for stepped, _ in groups) < len(parameters):
            is_active = bytes(map(is_not, map(_grad, parameters), repeat(None)))
        self.votes.note_gradients(is_active)
        for table in entries.tables(optimizer) if 0 in is_active else ():
            is_active = bytes(map(or_, is_active, map(bool, map(table.get, parameters))))
        self._survey = survey([parameters])
        sizes = [len(group["params"]) for group in optimizer.param_groups]
        key = list(map(id, parameters)), sizes, is_active, self._survey.layouts
        # A built-in step calls `cut_whole_entries` once it has found a tensor that is no piece.
        if key != self._planned_for or not isinstance(optimizer, RuleOptimizer):
            self._cut_if_edited()
        if key != self._planned_for:
            self._plan(parameters, is_active)
            self._planned_for = key

    def _plan(self, parameters: list[Tensor], is_active: bytes) -> None:
        """The parameters have changed, or their layouts, or which have a gradient or state."""
        require_shardable(self.optimizer)
        self.state.refuse_reassigned_pieces()
        self.state.forget_former()
        active = list(compress(parameters, is_active))
        self._active = set(active)
        self.votes.note_parameters(active, is_active)
        # A whole tensor keeps its rank, so `run_whole` assigns those once the ranks have voted.
        if not self.state.partition.whole_because:
            self._repartition(planning.for_step(self.state, self._active))

    def skip(self) -> None:
        if not self._whole_step.is_running:
            self.votes.cast("is skipped")

    def cut(self, jobs: list[Job]) -> list[Job]:
        if not isinstance(self.optimizer, RuleOptimizer):
            # Since `begin`, a step that assigns `.data` may have given a parameter new memory.
            self._survey = survey([[p for g in self.optimizer.param_groups for p in g["params"]]])
        return self._even_step.cut(jobs, self._survey)

    def agree(self, written: Sequence[tuple[int, str]] | None) -> None:
        self._even_step.written = written or ()
        if self.votes.is_due and not self._whole_step.is_running:
            action = "measures its tensors" if written is None else "is taken"
            self.votes.cast(action, self._even_step.digest())
            self.votes.is_due = written is None
        if written is None:
            self._even_step.forget_jobs()

    def exchange(self) -> None:
        if not self._even_step.written:
            return
        try:
            self._bytes_sent = self._even_step.exchange()
        except BaseException as error:
            self._interruption = f"{type(error).__name__}: {error}"
            raise

    def inside(self) -> AbstractContextManager[object]:
        return self.around_built_in()

    def replicated(self, tensors: Sequence[Tensor]) -> list[bool]:
        peers = [each for each in shardings_on(self.comm.group) if each is not None]
        stepped = {id(p) for each in peers for p in each.state.parameters}
        return [
            can_cut(t) and (id(t) in stepped or (isinstance(t, Parameter) and not t.requires_grad))
            for t in tensors
        ]

    def use_pieces(self, programs: Iterable[tuple[Program | None, list[Tensor]]]) -> bool:
        is_news, before = self.state.declare(programs), self.state.partition
        if before.whole_because:
            self._repartition(planning.back_to_even_shares(self.state, self._active))
            return True
        if is_news:
            self._repartition(planning.for_step(self.state, self._active))
        return is_news and not self.state.partition.divides_like(before)

    def outside(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            self.votes.has_called_closure = True
            return self._whole_step.call_closure(partial(closure, *args, **kwargs))

        self.votes.has_closure = True
        return call

    def run_whole(self, step: Callable[[], Any], reason: str) -> Any:
        if not self.votes.is_due:
            self.begin(stepped_groups(self.optimizer))
        self._cut_if_edited()
        self.votes.cast("has no kernel", why=reason)
        self._repartition(planning.for_step(self.state, self._active, reason))
        if self.state.partition.replicated_because:
            self.votes.is_due, self._bytes_sent = False, 0
            with Changing(self.optimizer, may_refuse=True):
                return step()
        whole_step = self._whole_step
        try:
            with Changing(self.optimizer, has_written=lambda: whole_step.has_written):
                result = whole_step.run(step)
        except BaseException as error:
            # A closure may hold collectives of its own, in which the others now wait.
            self.votes.is_due &= not whole_step.is_in_closure
            if whole_step.has_written:
                self._interruption = f"{type(error).__name__}: {error}"
            raise
        self.votes.is_due, self._bytes_sent = False, whole_step.bytes_sent
        if self.state.partition.replicated_because:
            self._warn_of_replication()
        return result

    def notes(self) -> list[str]:
        partition = self.state.partition
        if partition.replicated_because:
            choice = f"not at all, because {partition.replicated_because}"
        elif partition.whole_because:
            choice = f"in whole tensors, because {partition.whole_because}"
        elif self._planned_for is None and self._bytes_sent is None:
            choice = "as its first step will decide"
        else:
            choice = "in even shares that cut through tensors"
        sizes = self.state.bytes_by_rank()
        held = ", ".join(f"{size:,}" for size in sizes)
        if len(sizes) > 16:
            held = f"from {min(sizes):,} to {max(sizes):,}"
        lines = [f"Sharded over {self.comm.size} ranks {choice}.", f"State bytes by rank: {held}."]
        if self._bytes_sent is not None:
            lines.append(f"Rank {self.comm.rank} sent {self._bytes_sent:,} bytes in the last step.")
        return lines

    def _cut_if_edited(self) -> None:
        tables = entries.tables(self.optimizer)
        if entries.count_elements(tables) != self._elements:
            self.state.cut_whole_entries()
            self._elements = entries.count_elements(tables)

    def _repartition(self, partition: Partition) -> None:
        if self.state.must_communicate(partition):
            self.votes.cast("moves the state", digest(self.state.describe_pieces()))
        self.state.repartition(partition)
        self.votes.is_due = True
        self._even_step = EvenShareStep(self.state)

    def _warn_of_replication(self) -> None:
        reason = self.state.partition.replicated_because
        warn(
            f"{type(self.optimizer).__name__} cannot be sharded, because {reason}. Every rank "
            "holds all of its state, and takes the whole step. The result is right, but saves no "
            "memory; rewrite that part, or leave out ts.shard."
        )

    # Between steps.

    @contextmanager
    def raw(self, is_raw: bool = True) -> Iterator[None]:
        """In here, the optimizer's methods are those of its unsharded class."""
        was_raw, self.is_raw = self.is_raw, is_raw
        try:
            yield
        finally:
            self.is_raw = was_raw

    def prepare_to_read(self) -> None:
        """Before the state is saved or gathered: every entry is as the partition says."""
        self._refuse_if_interrupted()
        self.state.refuse_reassigned_pieces()
        self.state.cut_whole_entries()

    def keep_own_share(self) -> None:
        """Drop the other ranks' share of any state that is whole here. Nothing travels."""
        self._planned_for = self.consolidated = None
        self.state.repartition(planning.for_step(self.state, set(self.state.with_state())))

    def gather(self) -> None:
        """Collective. Give every rank the whole state, until the next `keep_own_share`."""
        self.state.repartition(self.state.partition.without_state())

    def stay_replicated(self, reason: str) -> None:
        """After `gather`: never cut the state again."""
        self.state.partition, self._planned_for = Partition(replicated_because=reason), None
        self._warn_of_replication()

    def state_dict_for_save(self, read: Callable[[Any], Any] | None = None) -> Any:
        """The plain optimizer's dict, or `read(optimizer)`, with a `CutTensor` for each piece."""
        self.prepare_to_read()
        rank = self.comm.rank
        with self.raw(), self.state.showing(lambda t, cut: CutTensor(t, cut, rank) if cut else t):
            try:
                return read(self.optimizer) if read else self.optimizer.state_dict()
            except (AttributeError, TypeError) as error:
                if CutTensor.__name__ not in str(error):
                    raise
                raise TruestepError(
                    f"{type(self.optimizer).__name__}.state_dict(), or a hook of it, computes with "
                    "the state's tensors, of which a rank has only pieces. Call "
                    "consolidate_state_dict() on all ranks, and save state_dict() on one."
                ) from error

    def plan_load(
        self, states: Mapping[Tensor, Any], replaced: Container[Tensor], order: Order | None = None
    ) -> IncomingState | None:
        """How to cut these whole states, which take the place of those of `replaced`.

        None if inner optimizers have state too, so that the load must be of whole tensors.
        """
        if len(entries.tables(self.optimizer)) != 1:
            return None
        staying = [p for p in self.state.with_state() if p not in replaced]
        return planning.for_load(self.state, states, staying, order)

    def load(self, undo: ExitStack, plan: IncomingState | None, work: Callable[..., Any]) -> None:
        """Call `work(undo)`, which installs state that is cut as `plan` says.

        Without a plan it installs whole tensors, which are cut afterwards. That is collective.
        """
        state, votes = self.state, self.votes
        self.comm.require_idle("A load into a sharded optimizer")
        before = state.partition, self._interruption, votes.has_loaded
        contents = list(map(dict, entries.tables(self.optimizer)))
        undo_work = ExitStack()

        def put_back() -> None:
            with self.raw():
                undo_work.close()
            state.partition, self._interruption, votes.has_loaded = before
            self._planned_for = None
            for table, content in zip(entries.tables(self.optimizer), contents):
                table.clear()
                table.update(content)

        undo.callback(put_back)
        if plan is None and not self._interruption:
            self.gather()
        state.partition = plan.partition if plan else state.partition.without_state()
        self._interruption, self._planned_for, self.consolidated = "", None, None
        with self.raw():
            work(undo_work)
        if plan is None:
            self.keep_own_share()
        votes.has_loaded |= any(contents) or any(entries.tables(self.optimizer))

    def _refuse_if_interrupted(self) -> None:
        if self._interruption:
            raise TruestepError(
                f"A step of this sharded optimizer stopped halfway ({self._interruption}), and the "
                "ranks' weights and state no longer fit together. Load a checkpoint."
            )


def shardings_on(group: Any) -> list[Sharding | None]:
    """All that were ever made on a process group, by `number`. None where the optimizer is gone."""
    found = (reference() for reference in _by_group.get(group, ()))
    return [each if each and each.state.reference() is not None else None for each in found]


def require_shardable(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        if group.get("differentiable"):
            raise TruestepError(
                "A differentiable step cannot be sharded: autograd does not follow weights from "
                "rank to rank. Leave out ts.shard or differentiable=True."
            )
        for p in group["params"]:
            if is_dtensor(p):
                raise TruestepError(
                    f"{name_in(optimizer, p)} is a DTensor, so its state is sharded already, as "
                    "under FSDP2. Leave out ts.shard: ts.optim and ts.fuse take DTensors."
                )
            if is_flat_parameter(p):
                raise TruestepError(
                    f"{name_in(optimizer, p)} belongs to FullyShardedDataParallel (FSDP1), which "
                    "shards the state itself. Leave out ts.shard, or use DistributedDataParallel."
                )
