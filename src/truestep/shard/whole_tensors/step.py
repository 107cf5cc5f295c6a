"""Running an optimizer's own step on state of which each tensor is on one rank."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from truestep.engine import stepper_of, with_inner
from truestep.ranks import Cut, spreading
from truestep.shard import entries
from truestep.shard.partition import Partition, can_cut, single_numbers
from truestep.shard.planning import choose_owners
from truestep.shard.state import ShardedState
from truestep.shard.whole_tensors.dispatch import RunOnOwner, tensors_among
from truestep.strides import byte_range
from truestep.torch_internals.operators import has_one_user

# Calls that reach a tensor's memory without an operator: to read it, or to hand it out.
_READERS = {"tolist", "item", "tensor", "as_tensor", "asarray", "new_tensor", "new"}
_READERS |= {"__float__", "__int__", "__bool__", "__index__", "__complex__", "__format__"}
_READERS |= {"__repr__", "__deepcopy__", "__reduce_ex__"}
_EXPOSERS = {"data_ptr", "const_data_ptr", "numpy", "__array__", "__dlpack__", "untyped_storage"}
_EXPOSERS |= {"storage", "share_memory_", "apply_", "map_", "map2_"}
_DIFFERENTIATORS = {"backward", "grad"}  # Their graph holds this rank's own data.
_KNOWN_CODE = {"torch", "numpy", "optree", *sys.stdlib_module_names}
# An extension reads memory unseen, and watching for one doubles a step's time. The first step may
# only create the state, so the second is watched too.
_WATCHED_STEPS = 2


class WholeTensorStep:
    """Runs an optimizer's own step under `RunOnOwner`, and keeps only this rank's state of it."""

    def __init__(self, state: ShardedState, vote: Callable[[int], None]) -> None:
        self._state, self._vote = state, vote
        self._result_metas: dict[str, Any] = {}
        self._steps_taken = 0
        self.bytes_sent = 0
        self.has_written = self.is_in_closure = False
        self._mode: RunOnOwner | None = None
        self._watchers = ExitStack()

    @property
    def is_running(self) -> bool:
        return self._mode is not None

    def run(self, step: Callable[[], Any]) -> Any:
        mode = self._mode = RunOnOwner(self._state.comm, self._vote, self._result_metas)
        self.is_in_closure = False
        absent = self._restore_shapes(mode)
        try:
            if any(map(stepper_of, with_inner(self._state.optimizer)[1:])):
                mode.replicate("it wraps an optimizer whose kernels take whole tensors")
            with self._watchers:
                self._resume(mode)
                result = step()
            self._drop_others_state(mode)
            trained = (p for p in self._state.parameters if p.grad is not None)
            if not mode.replicated_because and (parts := single_numbers(trained)):
                spreading(mode.comm, parts).run()
        except BaseException:
            self._result_metas.clear()  # The ranks may have stopped at different points.
            for tensor in absent if not mode.replicated_because else ():
                tensor.data = tensor.new_empty(0)
            raise
        finally:
            self._mode = None
            self.has_written, self.bytes_sent = mode.has_written, mode.bytes_sent
            if mode.replicated_because:
                reasons = self._state.partition.whole_because, mode.replicated_because
                self._state.partition = Partition(*reasons)
            # No tensor may outlive the step without memory: to print one would crash.
            for block, _ in mode.blocks.held().values():
                block.allocate()
        self._steps_taken += 1
        return result

    def call_closure(self, closure: Callable[[], Any]) -> Any:
        """From within the step: a call that needs the weights, and runs on every rank."""
        mode = self._mode
        if mode is None or self.is_in_closure:
            return closure()
        self._watchers.close()
        parameters = self._state.parameters
        mode.fetch_tensors([*parameters, *(p.grad for p in parameters if p.grad is not None)])
        self.is_in_closure = True
        result = closure()
        self.is_in_closure = False
        self._resume(mode)
        return result

    def _resume(self, mode: RunOnOwner) -> None:
        self._pin_weights(mode)
        self._watchers.enter_context(self._watching(mode))

    @contextmanager
    def _watching(self, mode: RunOnOwner) -> Iterator[None]:
        def watch_calls(frame: object, event: str, function: Any) -> None:
            module = getattr(function, "__module__", None) if event == "c_call" else None
            if isinstance(module, str) and module.partition(".")[0] not in _KNOWN_CODE:
                mode.replicate(f"its step calls native code, {module}.{function.__name__}")

        watches_calls = self._steps_taken < _WATCHED_STEPS and sys.getprofile() is None
        with torch.compiler.set_stance("force_eager"), _DirectAccess(mode), mode:
            if watches_calls:
                sys.setprofile(watch_calls)
            try:
                yield
            finally:
                if watches_calls:
                    sys.setprofile(None)

    def _pin_weights(self, mode: RunOnOwner) -> None:
        """Give each parameter and its gradient an owner. A closure may have made new gradients."""
        state, partition = self._state, self._state.partition
        active = {p for p in state.parameters if p.grad is not None or p in partition.owners}
        partition.owners = choose_owners(state, active)
        mode.blocks.pin(
            (tensor, owner)
            for p, owner in partition.owners.items()
            for tensor in (p, p.grad)
            if tensor is not None and can_cut(tensor)
        )

    def _restore_shapes(self, mode: RunOnOwner) -> list[Tensor]:
        """Give the others' state its shape again, with no memory. Returns those tensors."""
        absent = []
        for _, _, tensor, cut in list(self._state.walk()):
            if cut is None:
                continue
            is_here = cut.first == mode.comm.rank
            if not is_here:
                tensor.data = cut.empty(cut.shape, tensor.dtype, tensor.device)
                absent.append(tensor)
            elif not _is_laid_out(tensor, cut):
                tensor.data = cut.copy_of_piece(tensor, cut.first)
            block = mode.blocks.add(tensor, cut.first, cut.first, is_pinned=False)
            if not is_here:
                block.release()
        return absent

    def _drop_others_state(self, mode: RunOnOwner) -> None:
        """Bring all ranks up to date on everything but the state that one of them can keep."""
        state = self._state
        if mode.replicated_because:
            return
        found = [(p, path, tensor) for p, path, tensor, _ in state.walk()]
        uses = Counter(map(id, [t for *_, t in found] + [*entries.beside_state(state.optimizer)]))
        candidates = {}
        for p, path, tensor in found:
            if p in state.partition.owners and can_cut(tensor):
                known = mode.blocks.of(tensor)
                block = known[0] if known else mode.blocks.add(tensor, None, None, is_pinned=True)
                if uses[id(tensor)] == 1 and _fills(tensor, block.end):
                    candidates[block.serial] = p, path, tensor, block
        alone = [serial for serial, (_, _, t, _) in candidates.items() if has_one_user(t)]
        state.partition.kept = {p: {} for p in state.partition.owners}
        for serial in sorted(mode.fetch_all_but(alone)):
            p, path, tensor, block = candidates[serial]
            holder = state.partition.owners[p] if block.holder is None else block.holder
            state.partition.kept[p][path] = Cut.whole(tensor, holder)
            if holder != mode.comm.rank:
                tensor.data = tensor.new_empty(0)


class _DirectAccess(TorchFunctionMode):
    """Catches the calls that reach a tensor's memory unseen by the dispatch mode."""

    def __init__(self, mode: RunOnOwner) -> None:
        super().__init__()
        self._mode = mode

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in _READERS:
            self._mode.fetch_tensors(tensors_among((args, kwargs)))
        elif name in _EXPOSERS:
            self._mode.replicate(f"its step reaches a tensor's memory with {name}()")
        elif name in _DIFFERENTIATORS:
            self._mode.replicate("its step runs a backward pass")
        return func(*args, **(kwargs or {}))


def _fills(tensor: Tensor, size: int) -> bool:
    """Whether it is all of a storage of that many bytes, and no part of a graph."""
    return byte_range(tensor) == (0, size) and tensor.nbytes == size and not tensor.requires_grad


def _is_laid_out(tensor: Tensor, cut: Cut) -> bool:
    """Whether it is exactly as the other ranks will make theirs."""
    strides = cut.empty(cut.shape, tensor.dtype, "meta").stride()
    return tensor.stride() == strides and _fills(tensor, tensor.untyped_storage().nbytes())
