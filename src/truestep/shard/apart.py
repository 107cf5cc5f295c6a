"""A step that is no program, such as Muon's: each rank holds the state of whole tensors."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from truestep.engine import stepper_of
from truestep.ranks import Cut
from truestep.shard import entries
from truestep.shard.blocks import extent
from truestep.shard.holdings import Division, Holdings
from truestep.shard.partition import can_cut, whole_shares
from truestep.shard.placing import Placing
from truestep.torch_internals.operators import has_one_user, tensors_among

# Calls that reach a tensor's memory without an operator: to read it, or to hand it out.
_READERS = {"tolist", "item", "tensor", "as_tensor", "asarray", "new_tensor", "new"}
_READERS |= {"__float__", "__int__", "__bool__", "__index__", "__complex__", "__format__"}
_READERS |= {"__repr__", "__deepcopy__", "__reduce_ex__"}
_EXPOSERS = {"data_ptr", "const_data_ptr", "numpy", "__array__", "__dlpack__", "untyped_storage"}
_EXPOSERS |= {"storage", "share_memory_", "apply_", "map_", "map2_"}
_DIFFERENTIATORS = {"backward", "grad"}  # Their graph holds this rank's own data.
_KNOWN_CODE = {"torch", "numpy", "optree", *sys.stdlib_module_names}


class Apart:
    """Runs an optimizer's own step under `Placing`, and puts the others' state away afterwards."""

    def __init__(self, holdings: Holdings, vote: Callable[[int], None]) -> None:
        self._holdings, self._vote = holdings, vote
        self._forms: dict[str, Any] = {}
        self._is_first = True
        self.bytes_sent = 0
        self.has_written = self.is_outside = False
        self._placing: Placing | None = None
        self._watchers = ExitStack()

    @property
    def is_running(self) -> bool:
        return self._placing is not None

    def run(self, step: Callable[[], Any]) -> Any:
        placing = self._placing = Placing(self._holdings.comm, self._vote, self._forms)
        self.is_outside = False
        absent = self._bring_out(placing)
        try:
            if any(map(stepper_of, entries.wrapped(self._holdings.optimizer)[1:])):
                placing.replicate("it wraps an optimizer whose kernels take whole tensors")
            with self._watchers:
                self._resume(placing)
                result = step()
            self._put_away(placing)
        except BaseException:
            self._forms.clear()  # The ranks may have stopped at different points.
            for tensor in absent if not placing.replicated_because else ():
                tensor.data = tensor.new_empty(0)
            raise
        finally:
            self._placing = None
            self.has_written, self.bytes_sent = placing.has_written, placing.bytes_sent
            if placing.replicated_because:
                reasons = self._holdings.division.whole_because, placing.replicated_because
                self._holdings.division = Division(*reasons)
            # No tensor may outlive the step without memory: to print one would crash.
            for block, _ in placing.blocks.held().values():
                block.allocate()
        self._is_first = False
        return result

    def call_outside(self, closure: Callable[[], Any]) -> Any:
        """From within the step: a call that needs the weights, and must not be placed."""
        placing = self._placing
        if placing is None or self.is_outside:
            return closure()
        self._watchers.close()
        parameters = self._holdings.parameters
        placing.fetch_tensors([*parameters, *(p.grad for p in parameters if p.grad is not None)])
        self.is_outside = True
        result = closure()
        self.is_outside = False
        self._resume(placing)
        return result

    def _resume(self, placing: Placing) -> None:
        self._lend(placing)
        self._watchers.enter_context(self._watching(placing))

    @contextmanager
    def _watching(self, placing: Placing) -> Iterator[None]:
        def watch_calls(frame: object, event: str, function: Any) -> None:
            module = getattr(function, "__module__", None) if event == "c_call" else None
            if isinstance(module, str) and module.partition(".")[0] not in _KNOWN_CODE:
                placing.replicate(f"its step calls native code, {module}.{function.__name__}")

        # An extension reads memory unseen. Looking out for one is slow, so only a first step does.
        watches_calls = self._is_first and sys.getprofile() is None
        with torch.compiler.set_stance("force_eager"), _Escapes(placing), placing:
            if watches_calls:
                sys.setprofile(watch_calls)
            try:
                yield
            finally:
                if watches_calls:
                    sys.setprofile(None)

    def _lend(self, placing: Placing) -> None:
        holdings, division = self._holdings, self._holdings.division
        groups = holdings.optimizer.param_groups
        active = {p for p in holdings.parameters if p.grad is not None or p in division.owners}
        division.owners = whole_shares(groups, active, holdings.comm.size, division.owners)
        placing.blocks.lend(
            (tensor, owner)
            for p, owner in division.owners.items()
            for tensor in (p, p.grad)
            if tensor is not None and can_cut(tensor)
        )

    def _bring_out(self, placing: Placing) -> list[Tensor]:
        """Give the others' state its shape again, with no memory. Returns those tensors."""
        absent = []
        for _, _, tensor, cut in list(self._holdings.walk()):
            if cut is None:
                continue
            is_here = cut.first == placing.comm.rank
            if not is_here:
                tensor.data = cut.empty(cut.shape, tensor.dtype, tensor.device)
                absent.append(tensor)
            elif not _is_laid_out(tensor, cut):
                tensor.data = cut.copy_of_piece(tensor, cut.first)
            block = placing.blocks.add(tensor, cut.first, cut.first, is_lent=False)
            if not is_here:
                block.release()
        return absent

    def _put_away(self, placing: Placing) -> None:
        """Bring all ranks up to date on everything but the state that one of them can keep."""
        holdings = self._holdings
        if placing.replicated_because:
            return
        found = [(p, path, tensor) for p, path, tensor, _ in holdings.walk()]
        uses = Counter(
            map(id, [t for *_, t in found] + [*entries.beside_state(holdings.optimizer)])
        )
        candidates = {}
        for p, path, tensor in found:
            if p in holdings.division.owners and can_cut(tensor):
                known = placing.blocks.of(tensor) if placing.blocks.tracks(tensor) else None
                for block in (known or [placing.blocks.add(tensor, None, None, True)])[:1]:
                    if uses[id(tensor)] == 1 and _is_dense(tensor, block.end):
                        candidates[block.serial] = p, path, tensor, block
        alone = [serial for serial, (_, _, t, _) in candidates.items() if has_one_user(t)]
        holdings.division.kept = {p: {} for p in holdings.division.owners}
        for serial in sorted(placing.fetch_all_but(alone)):
            p, path, tensor, block = candidates[serial]
            holder = holdings.division.owners[p] if block.holder is None else block.holder
            holdings.division.kept[p][path] = Cut.whole(tensor, holder)
            if holder != placing.comm.rank:
                tensor.data = tensor.new_empty(0)


class _Escapes(TorchFunctionMode):
    def __init__(self, placing: Placing) -> None:
        super().__init__()
        self._placing = placing

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in _READERS:
            self._placing.fetch_tensors(tensors_among((args, kwargs)))
        elif name in _EXPOSERS:
            self._placing.replicate(f"its step reaches a tensor's memory with {name}()")
        elif name in _DIFFERENTIATORS:
            self._placing.replicate("its step runs a backward pass")
        return func(*args, **(kwargs or {}))


def _is_dense(tensor: Tensor, size: int) -> bool:
    return extent(tensor) == (0, size) and tensor.nbytes == size and not tensor.requires_grad


def _is_laid_out(tensor: Tensor, cut: Cut) -> bool:
    """Whether it is exactly as the other ranks will make its stand-in."""
    strides = cut.empty(cut.shape, tensor.dtype, "meta").stride()
    return tensor.stride() == strides and _is_dense(tensor, tensor.untyped_storage().nbytes())
