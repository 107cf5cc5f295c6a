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
from truestep.ranks.disagreement import differences, digest, failed_elsewhere, name_ranks
from truestep.torch_internals.distributed import store_of, timeout_of

PATIENCE = 300.0
"""Seconds to wait for a rank to arrive, unless the group's time-out or TRUESTEP_TIMEOUT is set."""
SILENCE = 30.0
"""Seconds after which a rank that has arrived, and whose heart beats no more, counts as dead."""

_CHUNK = 1 << 22  # A TCP store refuses values of more than 8 MB.

# A caller that handles one of these must get it on every rank.
_KINDS = {kind.__name__: kind for kind in (DamagedCheckpointError, NoCheckpointError)}

_next_number: "weakref.WeakKeyDictionary[dist.ProcessGroup, int]" = weakref.WeakKeyDictionary()


class Rendezvous:
    """One collective call. Making it waits for all ranks; rank 0 then collects and answers.

    Use it as a context. If a rank leaves it by an exception, the others raise at their next
    `exchange`. Once all have arrived there is no time limit, as long as they live.
    """

    def __init__(self, group: "dist.ProcessGroup", call: str, advice: str = "") -> None:
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self._call, self._store = call, store_of(group)
        self._patience = _patience(group)
        self._silence = min(SILENCE, max(self._patience, 2.0))
        self._round = 0
        self._is_over = threading.Event()
        self._pulses: dict[int, tuple[int, float]] = {}
        self._arrive(group, advice)
        self._heart = threading.Thread(target=self._beat, name="truestep-heartbeat", daemon=True)
        self._heart.start()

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
            self._heart.join()

    @contextmanager
    def reporting_errors(self) -> Iterator["Rendezvous"]:
        """A part of the call that ends the rendezvous only if it fails."""
        try:
            yield self
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise

    prelude = reporting_errors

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
        texts = {"the call": self._call} | {key: str(value) for key, value in facts.items()}
        if self.exchange(digest(sorted(texts.items())), lambda marks: len(set(marks)) > 1):
            lines = self.exchange(texts, differences)
            self._end(f"The ranks disagree in {self._call}:" + "".join(f"\n  {x}" for x in lines))

    def _arrive(self, group: "dist.ProcessGroup", advice: str) -> None:
        store, deadline = self._store, time.monotonic() + self._patience
        verdict = b""
        while verdict != b"met":
            number = _next_number.get(group, 0)
            _next_number[group] = number + 1
            self._prefix = prefix = f"truestep/{number}/"
            if store.check([prefix + "verdict"]):
                continue  # The others gave that one up while this rank was elsewhere.
            store.add(f"{prefix}pulse/{self.rank}", 1)
            if store.add(prefix + "count", 1) == self.size:
                store.compare_set(prefix + "verdict", "", "met")
            for _ in _polling():
                if store.check([prefix + "verdict"]) or time.monotonic() > deadline:
                    break
            verdict = store.compare_set(prefix + "verdict", "", "given up")
            absent = [] if verdict == b"met" else self._absent()
            if absent:
                raise TruestepError(
                    f"{self._call} must be called on all {self.size} ranks, and "
                    f"{name_ranks(absent)} did not come within {self._patience:g} s. {advice} "
                    "To wait longer, set TRUESTEP_TIMEOUT to a number of seconds."
                )

    def _absent(self) -> list[int]:
        pulses = (f"{self._prefix}pulse/{rank}" for rank in range(self.size))
        return [rank for rank, key in enumerate(pulses) if not self._store.check([key])]

    def _beat(self) -> None:
        with suppress(RuntimeError):  # If the store is gone, the waiting thread finds out too.
            while not self._is_over.wait(self._silence / 10):
                self._store.add(f"{self._prefix}pulse/{self.rank}", 1)

    def _await(self, key: str, rank: int) -> None:
        try:
            for _ in _polling():
                if self._store.check([self._prefix + key]):
                    return
                self.raise_if_failed()
                pulse, now = self._store.add(f"{self._prefix}pulse/{rank}", 0), time.monotonic()
                if self._pulses.get(rank, (None,))[0] != pulse:
                    self._pulses[rank] = pulse, now
                elif now - self._pulses[rank][1] > self._silence:
                    raise TruestepError(
                        f"Rank {rank} has given no sign of life in {self._call} for "
                        f"{self._silence:g} s; it has probably been killed."
                    )
        except dist.DistError as error:
            raise TruestepError(f"{self._call} lost touch with the other ranks: {error}") from error

    def raise_if_failed(self) -> None:
        if self._store.check([self._prefix + "failure"]):
            rank, text = json.loads(self._store.get(self._prefix + "failure"))
            self._end(
                failed_elsewhere("this call of " + self._call, {rank: text}), text.partition(":")[0]
            )

    def _end(self, message: str, kind: str = "") -> None:
        """Raise what all ranks know."""
        self._leave()
        raise _KINDS.get(kind, TruestepError)(message)

    def _report(self, error: BaseException) -> None:
        if not self._is_over.is_set():
            text = json.dumps([self.rank, f"{type(error).__name__}: {error}"[: _CHUNK // 8]])
            with suppress(RuntimeError):
                self._store.compare_set(self._prefix + "failure", "", text)
            self._leave()

    def _leave(self) -> None:
        """Rank 0 may host the store, so it stays a moment until the others have read its word."""
        self._is_over.set()
        deadline = time.monotonic() + 2
        with suppress(RuntimeError):
            self._store.add(self._prefix + "left", 1)
            for _ in _polling() if self.rank == 0 else ():
                if self._store.add(self._prefix + "left", 0) == self.size:
                    self._tidy()
                    break
                if time.monotonic() > deadline:
                    break

    def _tidy(self) -> None:
        keys = [f"pulse/{rank}" for rank in range(self.size)] + ["count", "left"]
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


def _patience(group: "dist.ProcessGroup") -> float:
    given = os.environ.get("TRUESTEP_TIMEOUT")
    if not given:
        return min(PATIENCE, timeout_of(group) or PATIENCE)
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
