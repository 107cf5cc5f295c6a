"""Collective calls that users may forget on some ranks: an absent rank is an error, not a hang.

Ranks meet in the process group's key-value store. Unlike a collective, a wait there can be given
up without spoiling the group, and can go on in a background thread beside training.
"""

import json
import os
import threading
import time
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch.distributed as dist

from truestep.errors import DamagedCheckpointError, NoCheckpointError, TruestepError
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

_next_number: "weakref.WeakKeyDictionary[dist.ProcessGroup, int]" = weakref.WeakKeyDictionary()


class Rendezvous:
    """One collective call. Making it waits for all ranks; rank 0 then collects and answers.

    Use it as a context. If a rank leaves it by an exception, the others raise at their next
    `exchange`. Once all have arrived there is no time limit, as long as they live.
    """

    def __init__(self, group: "dist.ProcessGroup", call: str, advice: str = "") -> None:
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self._call, self._store = call, store_of(group)
        self._arrival_timeout = _arrival_timeout(group)
        self._heartbeat_timeout = min(HEARTBEAT_TIMEOUT, max(self._arrival_timeout, 2.0))
        self._round = 0
        self._is_over = threading.Event()
        self._last_beats: dict[int, tuple[int, float]] = {}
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

    def _arrive(self, group: "dist.ProcessGroup", advice: str) -> None:
        """Calls are numbered. The last rank to come marks one as met, or a time-out as given up."""
        store, deadline = self._store, time.monotonic() + self._arrival_timeout
        outcome = b""
        while outcome != b"met":
            number = _next_number.get(group, 0)
            _next_number[group] = number + 1
            self._prefix = prefix = f"truestep/{number}/"
            if store.check([prefix + "outcome"]):
                continue  # The others gave that one up while this rank was elsewhere.
            store.add(f"{prefix}beats/{self.rank}", 1)
            if store.add(prefix + "count", 1) == self.size:
                store.compare_set(prefix + "outcome", "", "met")
            for _ in _polling():
                if store.check([prefix + "outcome"]) or time.monotonic() > deadline:
                    break
            outcome = store.compare_set(prefix + "outcome", "", "given up")
            absent = [] if outcome == b"met" else self._absent()
            if absent:
                raise TruestepError(
                    f"{self._call} must be called on all {self.size} ranks, and "
                    f"{name_ranks(absent)} did not come within {self._arrival_timeout:g} s. "
                    f"{advice} To wait longer, set TRUESTEP_TIMEOUT to a number of seconds."
                )

    def _absent(self) -> list[int]:
        keys = (f"{self._prefix}beats/{rank}" for rank in range(self.size))
        return [rank for rank, key in enumerate(keys) if not self._store.check([key])]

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
        """Raise what all ranks know."""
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


def _polling() -> Iterator[None]:
    """A blocking wait would hold the store's connection, which other threads need."""
    pause = 0.0005
    while True:
        yield
        time.sleep(pause)
        pause = min(pause * 1.3, 0.2)
