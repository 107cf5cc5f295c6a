"""`EMA`: running averages of a model's tensors, held by name."""

import weakref
from collections import OrderedDict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from truestep import names, signals
from truestep.average.adoption import Adoption
from truestep.average.applying import refuse_if_applied, restoring
from truestep.average.attaching import Attachment
from truestep.average.packing import pack, require_fit, unpack, values_by_entry
from truestep.average.schedule import Clock, Decay, Schedule, checked_count
from truestep.average.store import Entry, Store, outside_inference_mode
from truestep.average.updating import Updater
from truestep.engine import behind_proxies
from truestep.errors import TruestepError, warn
from truestep.ranks import Communicator
from truestep.torch_internals.dynamo import not_compiled

_NO_COUNT = (
    "The averages come without their update count, and this EMA's schedule depends on it. "
    "Set ema.updates before loading them."
)

_all: "weakref.WeakSet[EMA]" = weakref.WeakSet()


class EMA:
    """An exponential moving average of a model's weights, to evaluate and export in their place.

    Each update is::

        average = average + (1 - decay) * (weight - average)

    The first update copies the weights, and until then the average is the live model. Averages
    are kept in float32 at least, and are matched to the model's tensors by name.

    Args:
        model: The module to average. It is not copied.
        decay: A number from 0 to 1; a function of the number of updates so far; "equal" for a
            plain mean (SWA); or a list of these, to keep several averages in one pass.
        warmup: Limit the decay to `(1 + updates) / (warmup + updates)`. 10 is usual, and 0 is off.
        start: How many steps pass before the first update.
        every: From then on, update once in this many steps.
        trainable_only: Leave out frozen parameters, and buffers unless they are averaged.
        buffers: Whether to "copy" or "average" buffers. Integers and bools are always copied.
        device: Where to keep the averages. By default they follow the model.
        capturable: Count on the model's device, so that `update()` can be in a CUDA graph.

    Example:
        >>> model = nn.Linear(1, 1, bias=False)
        >>> _ = nn.init.zeros_(model.weight)
        >>> optimizer = ts.optim.SGD(model.parameters(), lr=1.0)
        >>> ema = ts.EMA(model, decay=0.5).attach(optimizer)
        >>> for _ in range(2):
        ...     model.weight.grad = -torch.ones(1, 1)
        ...     optimizer.step()
        >>> with ema.applied():
        ...     print(model.weight.item())
        1.5
        >>> model.weight.item()
        2.0
    """

    def __init__(
        self,
        model: nn.Module,
        decay: Decay | Sequence[Decay] = 0.999,
        *,
        warmup: float = 0,
        start: int = 0,
        every: int = 1,
        trainable_only: bool = False,
        buffers: Literal["copy", "average"] = "copy",
        device: torch.device | str | int | None = None,
        capturable: bool = False,
    ) -> None:
        schedule = Schedule.of(decay, warmup, start, every)
        if buffers not in ("copy", "average"):
            raise ValueError(f'Invalid buffers: {buffers!r}. Pass "copy" or "average".')
        if device is not None:
            device = torch.empty(0, device=device).device  # "cuda" becomes "cuda:0".
        count = len(schedule.decays)
        self._store = Store(model, count, trainable_only, buffers == "average", device)
        if not self._store.entries:
            raise ValueError(
                f"The model has no {'trainable ' * trainable_only}tensor to average. "
                "Create the EMA once the model has one."
            )
        self._clock = Clock(schedule)
        self._updater = Updater(self._store, self._clock, capturable)
        self._attachment: Attachment | None = None
        self._optimizer: Optimizer | None = None
        _all.add(self)

    @property
    def updates(self) -> int:
        """How many updates there have been. Set it to go on from averages made elsewhere."""
        if self._attachment is not None:
            self._attachment.catch_up()
        return self._clock.read()[1]

    @updates.setter
    def updates(self, count: int) -> None:
        count = checked_count("updates", count, 0)
        self._refresh()
        self._clock.set(self._clock.schedule.steps_for(count), count)

    @not_compiled
    def update(self) -> None:
        """Count one step, and move the averages toward the weights if an update is due."""
        if self._attachment is not None:
            warn(
                "This EMA is attached, so every optimizer step updates it already. Leave out "
                "ema.update(), or call ema.detach()."
            )
        self._updater.update()

    def attach(self, optimizer: Optimizer) -> "EMA":
        """Update after each step of `optimizer` that is not skipped. Returns the EMA.

        With an optimizer from `ts.optim` or `ts.fuse`, that happens in the step's own pass.
        """
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"expected a torch.optim.Optimizer, but got {type(optimizer).__name__}")
        optimizer = behind_proxies(optimizer)
        if self._attachment is None:
            self._attachment, self._optimizer = Attachment(self._updater, optimizer), optimizer
        elif optimizer is not self._optimizer:
            raise TruestepError(
                "This EMA is attached to another optimizer, and would count each step twice. "
                "Attach it only to the one that steps last, or call ema.detach() first."
            )
        return self

    def detach(self) -> None:
        """Stop following the optimizer."""
        if self._attachment is not None:
            self._attachment.remove()
            self._attachment = self._optimizer = None

    @contextmanager
    def applied(self, index: int = 0) -> Iterator[None]:
        """Put the averages into the model for the length of a `with` block, to evaluate or save it.

        The live weights come back afterwards, even after an exception. Inside the block, it is an
        error to step an optimizer or to update an EMA of these weights.

        Args:
            index: Which average to use, if there are several decays.
        """
        self._check_index(index)
        self._follow()
        if self.updates:
            self._wait_for_ranks("ema.applied()")
        with restoring(self._store.model, self._store.by_name, self._store.device):
            self._write_to_model(index)
            yield

    def copy_to_model(self, index: int = 0) -> None:
        """Overwrite the model's weights with the averages. `index` chooses among several decays."""
        self._check_index(index)
        self._follow()
        self._refuse_if_applied("copy the averages into the model")
        if self.updates:
            self._wait_for_ranks("ema.copy_to_model()")
        with signals.held():
            self._write_to_model(index)

    def adopt(self) -> Adoption:
        """Accept a deliberate change of the model's names, shapes or trainable parameters.

        Returns the names that were `kept`, `added`, `reshaped` and `dropped`.
        """
        self._refuse_if_applied("adopt a new structure")
        adoption = self._store.adopt()
        if self.updates:
            self._store.allocate()
        return adoption

    def __iter__(self) -> Iterator[str]:
        return iter(self._store.by_name)

    def __getitem__(self, key: str | tuple[str, int]) -> Tensor:
        """The average under a name: `ema["weight"]`, or `ema["weight", 1]` for the second decay."""
        name, index = self._parse(key)
        self._follow()
        entries = self._store.needed_for(name)
        self._make_readable(entries)
        self._store.wait_for_ranks(entries, "ema[name]")
        return self._store.full_averages(entries, index)[entries[0]]

    def __setitem__(self, key: str | tuple[str, int], value: Tensor) -> None:
        """Overwrite an average. Before the first update, this counts as the first."""
        name, index = self._parse(key)
        require_fit(self._store, {name: value})
        shape = self._store.shapes[name]
        names.require_match({name: shape}, {name: value}, ("the average", "the value"))
        self._refresh()
        with outside_inference_mode():
            entry = self._store.by_name[name]
            entry.average(index).copy_(entry.shard_of(value))
        self._checkpoint_commit({})

    def state_dict(self, index: int = 0) -> "OrderedDict[str, Tensor]":
        """The averages under the model's own names, so that a model can load them.

        `index` chooses among several decays. The counts and the other decays are stored in the
        dict's metadata, which `torch.save` keeps.
        """
        self._check_index(index)
        self._refresh()
        self._wait_for_ranks("ema.state_dict()")
        averages = [self._store.named(number) for number in range(self._store.count)]
        return pack(averages, index % self._store.count, self._counts())

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """Resume from `state_dict()`, or start every average from a plain dict of weights.

        A tied tensor needs only one of its names. The dict may also hold tensors that are not
        averaged, if they have the model's values. If a name or a shape does not fit, this raises
        and changes nothing.
        """
        averages, counts = unpack(state_dict) or ([state_dict] * self._store.count, {})
        problems = self._checkpoint_check(counts)
        if len(averages) != self._store.count:
            problems.append(
                f"The dict has {len(averages)} decays, the EMA {self._store.count}. Create the EMA "
                "with as many, or pass dict(state_dict) to start all from the one that it shows."
            )
        if problems:
            raise TruestepError(" ".join(problems))
        self._follow()
        values = [values_by_entry(self._store, named) for named in averages]
        if not counts and not self.updates:
            warn(
                "The averages come without their update count, so it starts again at 1. With a "
                "constant decay that changes no result. Set ema.updates first to keep it."
            )
        self._store.allocate()
        with signals.held(), outside_inference_mode():
            # Backwards, so that a copy, which serves every decay, ends with the first's values.
            for index, incoming in reversed(list(enumerate(values))):
                for entry, value in zip(self._store.entries, incoming):
                    entry.average(index).copy_(entry.shard_of(value))
            self._checkpoint_commit(counts)

    def __repr__(self) -> str:
        decays = ", ".join(getattr(d, "__name__", repr(d)) for d in self._clock.schedule.decays)
        return f"EMA({len(self._store.entries)} tensors, decay {decays}, {self.updates} updates)"

    def __getstate__(self) -> dict[str, Any]:
        """A copy is not attached, as a copied optimizer has no hooks."""
        return vars(self) | {"_attachment": None, "_optimizer": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _all.add(self)

    # What ts.save and ts.load call.

    def _checkpoint_state(self, for_save: bool = False) -> dict[str, Any]:
        self._refuse_if_applied("save or load the EMA")
        self._refresh()
        averages = [self._store.named_shards(index, for_save) for index in range(self._store.count)]
        return {"model": self._store.model, "averages": averages, "values": self._counts()}

    def _checkpoint_model(self) -> nn.Module:
        return self._store.model

    def _checkpoint_optimizer(self) -> Optimizer | None:
        return self._optimizer

    def _checkpoint_comm(self) -> Communicator | None:
        self._follow()
        return self._store.comm

    def _checkpoint_check(self, values: Mapping[str, Any]) -> list[str]:
        if "updates" not in values:
            return [_NO_COUNT] if self._clock.schedule.needs_count and not self.updates else []
        return [
            f"The saved count of {key} is {values[key]!r}, not a whole number of 0 or more. "
            "Load the weights as a plain dict, after setting ema.updates."
            for key in ("steps", "updates")
            if key in values and not (isinstance(values[key], int) and values[key] >= 0)
        ]

    def _checkpoint_commit(self, values: Mapping[str, Any], restart: Iterable[str] = ()) -> None:
        if entries := [self._store.by_name[name] for name in restart]:
            self._store.restart(entries)
        steps, updates = self._clock.read()
        if "updates" in values:
            updates = values["updates"]
            self._clock.set(values.get("steps", self._clock.schedule.steps_for(updates)), updates)
        else:
            self._clock.set(steps, max(updates, 1))

    def _counts(self) -> dict[str, int]:
        return dict(zip(("steps", "updates"), self._clock.read()))

    def _follow(self) -> None:
        if self._attachment is not None:
            self._attachment.connect()
            self._attachment.catch_up()
        self._store.follow()

    def _refresh(self) -> None:
        self._follow()
        self._make_readable(self._store.entries)

    def _make_readable(self, entries: Sequence[Entry]) -> None:
        """Until the first update, the averages are the live values."""
        if self.updates:
            self._store.allocate()
        else:
            self._store.restart(entries)

    def _wait_for_ranks(self, call: str) -> None:
        self._store.wait_for_ranks(self._store.entries, call)

    @torch.no_grad()
    def _write_to_model(self, index: int) -> None:
        if self.updates:
            self._store.allocate()
            # Parameters last, because a copied buffer may be a view of one in another dtype.
            for entry, average in self._store.gather(self._store.entries[::-1], index):
                names.write(entry.live, average)
            torch.clear_autocast_cache()  # It keeps 16-bit copies of weights, whatever is written.

    def _parse(self, key: str | tuple[str, int]) -> tuple[str, int]:
        name, index = key if isinstance(key, tuple) else (key, 0)
        self._check_index(index)
        if isinstance(name, str) and name not in self._store.by_name:
            name = names.state_dict_names(self._store.model, [name])[name]
        if name not in self._store.by_name:
            raise KeyError(f"the EMA has no average under the name {name!r}; see list(ema)")
        return name, index

    def _check_index(self, index: int) -> None:
        if not isinstance(index, int) or not -self._store.count <= index < self._store.count:
            raise IndexError(
                f"there is no decay {index!r}: the EMA has {self._store.count}, counted from 0"
            )

    def _refuse_if_applied(self, action: str) -> None:
        refuse_if_applied((entry.live for entry in self._store.entries), action)


def follow_move(moved: Container[int]) -> None:
    """Have each EMA of a tensor with one of these ids follow now, to free the old device."""
    for ema in list(_all):
        if any(id(entry.live) in moved for entry in ema._store.entries):
            ema._updater.forget()
            with suppress(TruestepError):  # Its next use raises the same error.
                ema._store.follow()
