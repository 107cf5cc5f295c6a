"""Collective calls that users may forget on some ranks: an absent rank is an error, not a hang.

Ranks meet in the process group's key-value store. Unlike a collective, a wait there can be given
up without spoiling the group, and can go on in a background thread beside training.
"""

import json
import os
import secrets
import threading
import time
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from truestep import signals
from truestep.errors import DamagedCheckpointError, NoCheckpointError, TruestepError
from truestep.ranks.communicator import others_have_gone_on
from truestep.ranks.disagreement import (
    differences,
    digest,
    disagreement,
    failed_elsewhere,
    name_ranks,
)
from truestep.torch_internals.distributed import store_of, timeout_of

ARRIVAL_TIMEOUT = 300.0
"""Seconds to wait for a rank to arrive, unless the group's time-out or TRUESTEP_TIMEOUT is set."""
HEARTBEAT_TIMEOUT = 30.0
"""Seconds without a heartbeat after which a rank that has arrived counts as dead."""

_CHUNK = 1 << 22  # A TCP store refuses values of more than 8 MB.

# A caller that handles one of these must get it on every rank.
_ERROR_TYPES = {kind.__name__: kind for kind in (DamagedCheckpointError, NoCheckpointError)}

_ATTEMPT = "truestep/attempt"
_LATE = 0.02  # seconds after which a rank is not about to arrive, so that signal handlers may run


@dataclass
class _Calls:
    """A process's calls on one group.

    After a restart the store still has the keys of the earlier attempt, so all keys begin with a
    random name that rank 0 gives this one. Another rank knows that the name it has read is the
    present one only once rank 0 has met it there. torchrun's count of restarts would not do: it
    differs between machines.
    """

    attempt: str = ""
    is_usable: bool = False  # not if an earlier process in this rank's place has used the name
    is_certain: bool = False
    next_number: int = 0
    waiting_at: str = ""  # the prefix of a call whose wait a signal handler may interrupt


_calls: "weakref.WeakKeyDictionary[dist.ProcessGroup, _Calls]" = weakref.WeakKeyDictionary()


class Rendezvous:
    """One collective call. Making it waits for all ranks; rank 0 then collects and answers.

    Use it as a context. If a rank leaves it by an exception, the others raise at their next
    `exchange`. Once all have arrived there is no time limit, as long as they live.
    """

    def __init__(self, group: "dist.ProcessGroup", call: str, advice: str = "") -> None:
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self._call, self._store = call, store_of(group)
        self._calls = _calls.setdefault(group, _Calls())
        if dist.get_backend(group) == "fake":  # torch's imitation, in which no other rank exists
            self.rank, self.size, self._store, self._calls = 0, 1, dist.HashStore(), _Calls()
        self._arrival_timeout = _arrival_timeout(group)
        self._heartbeat_timeout = min(HEARTBEAT_TIMEOUT, max(self._arrival_timeout, 2.0))
        self._round = 0
        self._is_over = threading.Event()
        self._last_beats: dict[int, tuple[int, float]] = {}
        with signals.held():
            self._arrive(group, advice)
        self._heartbeat = threading.Thread(
            target=self._send_heartbeats, name="truestep-heartbeat", daemon=True
        )
        self._heartbeat.start()

    def __enter__(self) -> "Rendezvous":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """The last exchange, so that no rank goes on as if the call had worked when it has not."""
        try:
            if error is not None:
                self._report(error)
            elif not self._is_over.is_set():
                self.exchange()
                self._leave()
        finally:
            self._is_over.set()
            self._heartbeat.join()

    @contextmanager
    def reporting_errors(self) -> Iterator["Rendezvous"]:
        """Around a part of the call that ends the rendezvous only if it fails."""
        try:
            yield self
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise

    def exchange(self, value: Any = None, answer: Callable[[list[Any]], Any] | None = None) -> Any:
        """Hand in a JSON value, and get what rank 0's `answer` makes of the values of all ranks."""
        self._round += 1
        if self.rank:
            self._put(f"{self._round}/{self.rank}", value)
            self._await(f"{self._round}/0", 0)
            return self._take(f"{self._round}/0")
        values = [value]
        for rank in range(1, self.size):
            self._await(f"{self._round}/{rank}", rank)
            values.append(self._take(f"{self._round}/{rank}", delete=True))
        self.raise_if_failed()
        reply = answer(values) if answer else None
        self._put(f"{self._round}/0", reply)
        return reply

    def require_same(self, facts: Mapping[str, object]) -> None:
        """Raise on all ranks, naming the differences, unless the call and the facts print alike."""
        texts = {"the call": self._call} | {key: str(value) for key, value in facts.items()}
        if self.exchange(digest(sorted(texts.items())), lambda marks: len(set(marks)) > 1):
            lines = self.exchange(texts, differences)
            self._raise_on_all(disagreement(self._call, lines))

    @property
    def unused_prefix(self) -> str:
        """Keys of the store that begin with this belong to this call alone."""
        return self._prefix + "other"

    def _arrive(self, group: "dist.ProcessGroup", advice: str) -> None:
        """Calls are numbered. Each ends as met, given up after a time-out, or withdrawn."""
        store, calls = self._store, self._calls
        if calls.waiting_at and _settle(store, calls.waiting_at, "withdrawn") == "met":
            raise TruestepError(
                f"{self._call} was called from a signal handler while the other ranks are in an "
                "earlier call. Set a flag in the handler, and call it from the training loop."
            )
        start, self._prefix = time.monotonic(), ""
        try:
            for pause in _pauses():
                is_overdue = time.monotonic() > start + self._arrival_timeout
                outcome = self._look(is_overdue)
                if outcome == "met":
                    calls.is_certain = True
                    return
                absent = self._absent() if outcome == "given up" else []
                if absent:
                    raise TruestepError(
                        f"{self._call} must be called on all {self.size} ranks, and "
                        f"{name_ranks(absent)} did not come within {self._arrival_timeout:g} s. "
                        f"{advice} To wait longer, set TRUESTEP_TIMEOUT to a number of seconds."
                    )
                if others_have_gone_on(group):
                    raise TruestepError(
                        f"{self._call} interrupts a sharded step that the other ranks have gone on "
                        "with. Set a flag in the handler, and call it from the training loop."
                    )
                if outcome:
                    self._prefix = ""
                    continue
                calls.waiting_at = self._prefix
                with signals.released() if time.monotonic() > start + _LATE else nullcontext():
                    time.sleep(pause)
        except BaseException as error:
            with suppress(RuntimeError):
                if self._prefix and _settle(store, self._prefix, "withdrawn") == "met":
                    self._report(error)
            raise
        finally:
            calls.waiting_at = ""

    def _look(self, is_overdue: bool) -> str:
        """Enter the next call if this rank is in none. Returns its outcome, if it has one."""
        store, calls = self._store, self._calls
        if not calls.is_certain and self._learn_attempt():
            self._prefix = ""
        if not calls.is_usable:
            return "given up" if is_overdue else ""
        while not self._prefix:
            prefix = f"truestep/{calls.attempt}/{calls.next_number}/"
            calls.next_number += 1
            if not store.check([prefix + "outcome"]):  # or it ended while this rank was elsewhere
                self._prefix = prefix
                store.add(f"{prefix}beats/{self.rank}", 1)
                if store.add(prefix + "count", 1) == self.size and calls.is_certain:
                    return _settle(store, prefix, "met")
        may_decide = self.rank == 0 and not calls.is_certain
        if may_decide and store.add(self._prefix + "count", 0) == self.size:
            return _settle(store, self._prefix, "met")
        if is_overdue or store.check([self._prefix + "outcome"]):
            return _settle(store, self._prefix, "given up")
        return ""

    def _learn_attempt(self) -> bool:
        """Read the name of this attempt, which rank 0 chooses. True if it has changed."""
        store, calls = self._store, self._calls
        if self.rank == 0 and not calls.attempt:
            store.set(_ATTEMPT, secrets.token_hex(8))
        attempt = store.get(_ATTEMPT).decode() if store.check([_ATTEMPT]) else ""
        if attempt == calls.attempt:
            return False
        calls.attempt, calls.next_number = attempt, 0
        calls.is_usable = store.add(f"truestep/{attempt}/seen/{self.rank}", 1) == 1
        return True

    def _absent(self) -> list[int]:
        if not self._prefix:
            return [0]
        keys = (f"{self._prefix}beats/{rank}" for rank in range(self.size))
        absent = [rank for rank, key in enumerate(keys) if not self._store.check([key])]
        return absent or ([] if self._calls.is_certain or self.rank == 0 else [0])

    def _send_heartbeats(self) -> None:
        with suppress(RuntimeError):  # If the store is gone, the waiting thread finds out too.
            while not self._is_over.wait(self._heartbeat_timeout / 10):
                self._store.add(f"{self._prefix}beats/{self.rank}", 1)

    def _await(self, key: str, rank: int) -> None:
        try:
            for _ in _polling():
                if self._store.check([self._prefix + key]):
                    return
                self.raise_if_failed()
                beats, now = self._store.add(f"{self._prefix}beats/{rank}", 0), time.monotonic()
                if self._last_beats.get(rank, (None,))[0] != beats:
                    self._last_beats[rank] = beats, now
                elif now - self._last_beats[rank][1] > self._heartbeat_timeout:
                    raise TruestepError(
                        f"Rank {rank} has given no sign of life in {self._call} for "
                        f"{self._heartbeat_timeout:g} s; it has probably been killed. "
                        "Look in its log, and restart the job."
                    )
        except dist.DistError as error:
            raise TruestepError(
                f"{self._call} lost touch with the other ranks: {error}\n"
                "Look in their logs, and restart the job."
            ) from error

    def raise_if_failed(self) -> None:
        """Raise if any rank has left this call by an exception."""
        if self._store.check([self._prefix + "failure"]):
            rank, text = json.loads(self._store.get(self._prefix + "failure"))
            self._raise_on_all(
                failed_elsewhere("this call of " + self._call, {rank: text}), text.partition(":")[0]
            )

    def _raise_on_all(self, message: str, kind: str = "") -> None:
        """Leave the call and raise, where every rank is known to do the same."""
        self._leave()
        raise _ERROR_TYPES.get(kind, TruestepError)(message)

    def _report(self, error: BaseException) -> None:
        if not self._is_over.is_set():
            text = json.dumps([self.rank, f"{type(error).__name__}: {error}"[: _CHUNK // 8]])
            with suppress(RuntimeError):
                self._store.compare_set(self._prefix + "failure", "", text)
            self._leave()

    def _leave(self) -> None:
        """Rank 0 may host the store, so it stays a moment until the others have read its answer."""
        self._is_over.set()
        deadline = time.monotonic() + 2
        with suppress(RuntimeError):
            self._store.add(self._prefix + "left", 1)
            for _ in _polling() if self.rank == 0 else ():
                if self._store.add(self._prefix + "left", 0) == self.size:
                    self._delete_keys()
                    break
                if time.monotonic() > deadline:
                    break

    def _delete_keys(self) -> None:
        keys = [f"beats/{rank}" for rank in range(self.size)] + ["count", "left"]
        keys += [f"{number}/0{end}" for number in range(1, self._round + 1) for end in ("", ".0")]
        for key in keys:
            self._store.delete_key(self._prefix + key)

    def _put(self, key: str, value: Any) -> None:
        content = zlib.compress(json.dumps(value).encode(), 1)
        starts = range(0, len(content), _CHUNK)
        for index, start in enumerate(starts):
            self._store.set(f"{self._prefix}{key}.{index}", content[start : start + _CHUNK])  # type: ignore[arg-type]
        self._store.set(self._prefix + key, str(len(starts)))

    def _take(self, key: str, delete: bool = False) -> Any:
        key = self._prefix + key
        chunks = [f"{key}.{index}" for index in range(int(self._store.get(key)))]
        content = b"".join(map(self._store.get, chunks))
        for each in [key, *chunks] if delete else ():
            self._store.delete_key(each)
        return json.loads(zlib.decompress(content))


def _arrival_timeout(group: "dist.ProcessGroup") -> float:
    given = os.environ.get("TRUESTEP_TIMEOUT")
    if not given:
        return min(ARRIVAL_TIMEOUT, timeout_of(group) or ARRIVAL_TIMEOUT)
    with suppress(ValueError):
        if float(given) > 0:
            return float(given)
    raise TruestepError(f"TRUESTEP_TIMEOUT is {given!r}; it must be a number of seconds above 0.")


def _settle(store: "dist.Store", prefix: str, outcome: str) -> str:
    """Give a call this outcome unless it has one. Returns the one that it has."""
    return store.compare_set(prefix + "outcome", "", outcome).decode()


def _pauses() -> Iterator[float]:
    """Growing pauses for polling. A blocking wait would keep other threads from the store."""
    pause = 0.0005
    while True:
        yield pause
        pause = min(pause * 1.3, 0.2)


def _polling() -> Iterator[None]:
    for pause in _pauses():
        yield
        time.sleep(pause)
