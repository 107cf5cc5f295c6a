"""The context manager, its autograd hooks, and the buckets of gradients."""

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import reduce
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from truestep.backward import refusals, stale
from truestep.backward.aliases import Aliases
from truestep.backward.fused import FusedBuckets
from truestep.backward.memory import Memory
from truestep.backward.rules import RuleBuckets
from truestep.engine import Step, Stepper, name_in, refuse_aliases
from truestep.engine.clipping import Squares
from truestep.errors import PartlyUpdatedError, TruestepError
from truestep.optim import RuleOptimizer
from truestep.torch_internals.autograd import around_backward
from truestep.torch_internals.dynamo import not_compiled
from truestep.torch_internals.memory_layout import version_of
from truestep.torch_internals.step_hooks import as_a_step

# By default a bucket is this share of all gradients, up to this many bytes.
_BUCKETS = 16
_LARGEST_BUCKET = 32 << 20

_AT_THE_END = object()  # in the place of a stream

_memories: "weakref.WeakKeyDictionary[Stepper, Memory]" = weakref.WeakKeyDictionary()


class Buckets(Protocol):
    """One kind of optimizer's step. Making one checks all that can be checked without gradients."""

    def run(self, parameters: list[Tensor]) -> None:
        """Step these parameters, which have their gradients."""

    def finish(self, rest: list[Tensor], before_changes: Callable[[], None]) -> None:
        """Step the `rest`, whose gradients are from an earlier backward, and end the step."""

    def abandon(self) -> None:
        """The step has failed: give the parameters that were stepped the state that fits them."""


@contextmanager
def step_in_backward(
    optimizer: Optimizer,
    *,
    grad_norm: Tensor | float | None = None,
    bucket_bytes: int | None = None,
) -> Iterator[None]:
    """Step each parameter during backward, as soon as its gradient is complete, and free that.

    The block takes the place of `backward(); step(); zero_grad()` and gives the same bits, but the
    gradients are never all in memory at once. The optimizer's step hooks run on entry and on exit.

    Args:
        optimizer: one of `ts.optim`, a rule of your own, or an optimizer that `ts.fuse` can fuse.
        grad_norm: the norm to clip by, if the optimizer has `clip_grad_norm`. This step's own is
            not known in time; it is measured, and is `optimizer.grad_norm` after the block.
        bucket_bytes: how many bytes of gradients to collect for each update. The default is a
            sixteenth of all gradients, and at most 32 MiB.

    Raises:
        TruestepError: before anything changes, if the step needs all gradients at once. If the
            block fails after a parameter has been stepped, the error says so.

    Example:
        >>> model = nn.Linear(4, 2)
        >>> optimizer = ts.optim.AdamW(model.parameters())
        >>> loss = model(torch.ones(4)).sum()
        >>> with ts.step_in_backward(optimizer):
        ...     loss.backward()
        >>> model.weight.grad is None
        True
    """
    if bucket_bytes is not None and (type(bucket_bytes) is not int or bucket_bytes < 0):
        raise ValueError(f"Invalid bucket_bytes: {bucket_bytes!r}. Pass a whole number, 0 or more.")
    stepper = refusals.checked_stepper(optimizer, grad_norm)
    with as_a_step(optimizer), ExitStack() as stack:
        block = _Block(optimizer, stepper, grad_norm, bucket_bytes, stack)
        try:
            with block.step.writing(may_refuse=True):
                with block.hooks():
                    yield
                block.finish()
        except BaseException as error:
            block.fail(error)
            raise


class _Block:
    """One step."""

    def __init__(
        self,
        optimizer: Optimizer,
        stepper: Stepper,
        norm: Tensor | float | None,
        bucket_bytes: int | None,
        stack: ExitStack,
    ) -> None:
        self._optimizer, self._stepper = optimizer, stepper
        self._memory = _memories.get(stepper) or _memories.setdefault(stepper, Memory())
        self._trained = trained = [p for p in self._parameters() if p.requires_grad]
        stack.enter_context(refusals.claiming(optimizer, trained))
        refusals.check_parameters(optimizer, trained, self._memory)
        refuse_aliases(optimizer, trained, self._memory.alias_checker)
        self._groups = _settings(optimizer)
        if bucket_bytes is None:
            bucket_bytes = min(sum(map(_bytes, trained)) // _BUCKETS, _LARGEST_BUCKET)
        self._bucket_bytes = bucket_bytes
        self._lock = threading.Lock()  # autograd has a thread for each device
        self._waiting: dict[object, list[Tensor]] = defaultdict(list)  # for each stream
        self._waiting_bytes: dict[object, int] = defaultdict(int)
        self._complete: set[int] = set()
        self._stepped: list[Tensor] = []
        self._runs = 0
        self._squares: list[Squares] = []
        self._aliases = Aliases(())
        self._stale = stale.Marks(optimizer)
        self._failure: BaseException | None = None

        # Where the norm is only measured, any number will do to clip by.
        self.step = Step(optimizer, stepper, 0.0 if norm is None and stepper.needs_norm else norm)
        for extension in stepper.extensions:
            extension.begin()
        self._buckets: Buckets
        with torch.no_grad():
            if isinstance(optimizer, RuleOptimizer):
                self._buckets = RuleBuckets(optimizer, self.step, self._memory)
            else:
                self._buckets = FusedBuckets(optimizer, self.step, self._memory)
        stack.callback(setattr, stepper, "is_in_backward", False)
        stepper.is_in_backward = True

    def _parameters(self) -> list[Tensor]:
        return [p for group in self._optimizer.param_groups for p in group["params"]]

    @contextmanager
    def hooks(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self._stale.clear)
            for parameter in self._trained:
                stack.enter_context(parameter.register_post_accumulate_grad_hook(self._collect))
            stack.enter_context(around_backward(self._backward))
            yield

    @contextmanager
    def _backward(self, losses: Any, create_graph: bool) -> Iterator[None]:
        refusals.check_backward(losses, create_graph)
        # Some wrappers are made in the first forward pass, which may be inside the block.
        refusals.refuse_ddp(self._optimizer, self._trained, self._memory)
        self._aliases = Aliases(losses)
        try:
            yield
            self._run_waiting()
        except BaseException as error:
            self._failure = error  # in case the caller catches it inside the block
            raise
        finally:
            self._aliases = Aliases(())
            self._stale.clear()

    @not_compiled
    def _collect(self, parameter: Tensor) -> None:
        with self._lock:
            if parameter.grad is None:
                return
            if id(parameter) in self._complete:
                raise TruestepError(
                    f"{name_in(self._optimizer, parameter)} has had a second gradient in one "
                    "step_in_backward, after its first was taken as complete. Call backward once "
                    "in the block, after any others; and checkpoint with use_reentrant=False."
                )
            self._complete.add(id(parameter))
            if self._aliases.are_read_later(parameter):
                self._waiting[_AT_THE_END].append(parameter)
                return
            # A gradient can be read without waiting only on the stream that has computed it.
            stream = None if parameter.is_cpu else _current_stream(parameter.device)
            self._waiting[stream].append(parameter)
            self._waiting_bytes[stream] += _bytes(parameter)
            if self._waiting_bytes[stream] >= self._bucket_bytes:
                del self._waiting_bytes[stream]
                bucket = self._waiting.pop(stream)
                self._run(bucket, self._buckets.run)
                self._stale.mark(bucket)

    def _run_waiting(self) -> None:
        waiting = [p for bucket in self._waiting.values() for p in bucket]
        self._waiting.clear()
        self._waiting_bytes.clear()
        if waiting:
            self._run(waiting, self._buckets.run)

    def _run(self, bucket: list[Tensor], run: Callable[[list[Tensor]], None]) -> None:
        bucket = [p for p in bucket if p.grad is not None]
        # Each bucket has engines of its own, whose plans and tables serve it again next step.
        self.step.engine, norm_engine = self._memory.engines[self._runs]
        self._runs += 1
        with torch.no_grad():
            if bucket:
                self._refuse_changed_groups()
            if bucket and self._stepper.needs_norm:
                gradients: Any = [p.grad for p in bucket]
                self._squares.append(
                    self._stepper.measure([self._optimizer], [(bucket, gradients)], norm_engine)
                )
            run(bucket)
        self._stepped += bucket
        for parameter in bucket:
            parameter.grad = None

    def _refuse_changed_groups(self) -> None:
        if not _are_same(_settings(self._optimizer), self._groups):
            raise TruestepError(
                "The optimizer's param_groups have changed inside step_in_backward, so its "
                "parameters would not all get the same step. Change them before or after the block."
            )

    def finish(self) -> None:
        if self._failure is not None and self._stepped:
            raise self._failure
        self._run_waiting()
        for parameter in self._stepped:
            if parameter.grad is not None:
                raise TruestepError(
                    f"{name_in(self._optimizer, parameter)} was given a gradient again after it "
                    "had been stepped, as by a wrapper that averages gradients between processes. "
                    "Use backward() and step() with it."
                )
        rest = [p for p in self._parameters() if p.grad is not None]
        self._run(rest, lambda rest: self._buckets.finish(rest, self._refuse_changed_groups))
        if self._stepper.needs_norm:
            squares = self._squares or [self._stepper.measure([self._optimizer], [])]
            self.step.norm = reduce(Squares.plus, squares).norm()

    def fail(self, error: BaseException) -> None:
        """Raise in the place of `error`, if the step is half taken."""
        self._failure = None
        if not self.step.has_run:
            return
        self._buckets.abandon()
        message = (
            f"The weights are partly updated: step_in_backward had stepped {len(self._stepped)} "
            f"of {len(self._trained)} parameters, and the step was not finished. Load a checkpoint."
        )
        if not isinstance(error, Exception):
            vars(error).setdefault("__notes__", []).append(message)
            return
        # With its own type, an out-of-memory error could be caught and the step repeated.
        raise PartlyUpdatedError(f"{message} The cause: {type(error).__name__}: {error}") from error


def _bytes(parameter: Tensor) -> int:
    """Of a DTensor's whole, so that all ranks make the same buckets."""
    return parameter.numel() * parameter.itemsize


def _current_stream(device: torch.device) -> object:
    is_accelerator = device.type == getattr(torch.accelerator.current_accelerator(), "type", None)
    return torch.accelerator.current_stream(device) if is_accelerator else device


def _settings(optimizer: Optimizer) -> list[Any]:
    """The groups' values, where a tensor counts with its version, since `fill_` changes an lr."""
    return [
        (value, version_of(value)) if isinstance(value, Tensor) else (value, None)
        for group in optimizer.param_groups
        for value in group.values()
    ]


def _are_same(found: list[Any], known: list[Any]) -> bool:
    return len(found) == len(known) and all(
        version == known_version and (value is was or (type(value) is float and value == was))
        for (value, version), (was, known_version) in zip(found, known)
    )
