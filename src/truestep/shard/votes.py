"""The all-reduce in which the ranks of a step compare what they are about to do."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from torch import Tensor

from truestep.ranks import digest
from truestep.ranks.communicator import Waiting
from truestep.shard import facts
from truestep.shard.state import ShardedState

_SUBJECT = "a sharded optimizer's step"


class Votes:
    """Before any other collective of a step, the ranks agree on all that decides which follow.

    A rank that fails while a vote `is_due` says so in that vote, so that nobody waits for it.
    """

    def __init__(self, state: ShardedState) -> None:
        self._state = state
        self.is_due = False
        self.has_loaded = False  # until the ranks have compared what they loaded
        self.has_closure = self.has_called_closure = False  # in this step
        self.before_first: Callable[[], object] | None = None  # a `Join`'s announcement, if due
        self.waiting: Waiting | None = None  # during a step
        self._has_gradient = b""
        self._parameters = 0  # a digest
        self._sampled: set[Tensor] = set()  # those whose values the ranks have compared
        self._unsampled: list[Tensor] = []

    def note_gradients(self, has_gradient: bytes) -> None:
        self._has_gradient = has_gradient

    def note_parameters(self, active: Sequence[Tensor], is_active: bytes) -> None:
        """The parameters have changed, or which of them have a gradient or state."""
        self._sampled.intersection_update(active)
        self._unsampled = [p for p in active if p not in self._sampled]
        self._parameters = digest(facts.of_parameters(self._state.optimizer), is_active)

    def last_load(self) -> dict[str, object]:
        """The fact to compare after a load. During one, `ts.load` has not filled the state yet."""
        if not self.has_loaded:
            return {}
        return {"the load since the last step": facts.of_counters(self._state.optimizer)}

    def cast(self, action: str, detail: int = 0, why: str = "") -> None:
        """Collective. Raises on all ranks unless each is at the same point of the same step.

        `action` completes "the step ...". `why` is shown with it, and is not compared.
        """
        optimizer, comm = self._state.optimizer, self._state.comm
        self._announce()
        # To read a number on a GPU is to wait for all its work, which a steady step must not do.
        may_wait = bool(self._unsampled) or self.has_loaded
        found = facts.of_groups(optimizer, may_wait) | facts.of_options(optimizer, may_wait)
        found |= self.last_load()
        found["whether the state is replicated"] = bool(self._state.partition.replicated_because)
        found |= facts.of_weights(optimizer, self._unsampled)
        # Until a closure's backward pass, a rank may have gradients of its own from `no_sync()`.
        awaits_closure = self.has_closure and not self.has_called_closure
        compared = [] if awaits_closure else self._unsampled

        def describe() -> dict[str, object]:
            step = {"the step": f"{action} ({why})" if why else action}
            gradients = facts.of_gradients(optimizer)
            values = facts.of_gradient_values(optimizer, compared)
            return facts.of_parameters(optimizer) | gradients | step | found | values

        mark = digest(action, detail, self._parameters, self._has_gradient, found, len(compared))
        self.is_due = False
        comm.agree(mark, describe, _SUBJECT, waiting=self.waiting)
        if compared and facts.gradients_differ(compared, comm):
            comm.agree(comm.rank, describe, _SUBJECT)  # It raises, as the marks differ.
        self._sampled.update(self._unsampled)
        self._unsampled, self.has_loaded = [], False

    def cast_checksum(self, checksum: int) -> None:
        """Collective. A short vote in the middle of a step, after which another is due."""
        self.is_due = False
        self._state.comm.agree(checksum, dict, _SUBJECT)
        self.is_due = True

    def report(self, failure: BaseException) -> None:
        """Make the other ranks raise, if they are on their way to a vote."""
        if self.is_due:
            self._announce()
            self.is_due = False
            with suppress(RuntimeError):  # If they are gone, this rank's own error says more.
                self._state.comm.agree(0, dict, _SUBJECT, failure, self.waiting)

    def _announce(self) -> None:
        announce, self.before_first = self.before_first, None
        if announce:
            self.is_due = False
            announce()
            self.is_due = True
