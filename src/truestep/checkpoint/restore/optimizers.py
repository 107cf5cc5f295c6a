"""Restoring an optimizer exactly: no casts, the target's own form, and in place where it can be."""

import enum
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from truestep.checkpoint.capture import options_of
from truestep.checkpoint.collective import share_of
from truestep.checkpoint.foreign.optimizers import Order, as_optimizer, is_positional
from truestep.checkpoint.plan import Action, LoadPlan
from truestep.checkpoint.restore.loaders import has_built_in_loader, has_plain_loader, undo_casts
from truestep.checkpoint.restore.pairing import Pairing, pair
from truestep.checkpoint.restore.shapes import check_shapes
from truestep.checkpoint.storage.memory import DTYPES, memory_order, why_unsupported
from truestep.checkpoint.storage.nested import (
    children,
    copy_containers,
    map_tensors,
    materialize,
    tensors_in,
)
from truestep.checkpoint.storage.pieces import local_piece, region_of
from truestep.checkpoint.storage.regions import Region
from truestep.checkpoint.storage.source import Entry
from truestep.checkpoint.storage.stored import InMemory, StoredTensor
from truestep.ranks import Cut
from truestep.torch_internals.distributed import is_dtensor, local_part, spec_of
from truestep.torch_internals.optimizers import FORM_OPTIONS, HOST_COUNTERS, counters_on_device

# Options that a caller may hold as a tensor, and change in place from outside.
_TENSOR_OPTIONS = ("lr", "betas", "weight_decay", "eps", "momentum")
_SCHEDULER_OPTIONS = {"initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr"}


def restore_optimizer(plan: LoadPlan, key: str, optimizer: Any, entry: Entry, order: Order) -> bool:
    optimizer = share.optimizer if (share := share_of(optimizer)) else optimizer
    named = plan.naming.of(key, optimizer.param_groups, required=not is_positional(entry, order))
    is_native = entry.kind == "optimizer"
    saved = entry.state if is_native else as_optimizer(plan, key, optimizer, named, entry, order)
    if saved is None:
        return False
    pairing = pair(plan, key, optimizer, named, saved, entry.type if is_native else "")
    if pairing is None:
        return False
    plan.regrouped[id(optimizer.param_groups)] = len(saved["groups"]), pairing.origins
    if "opaque" not in saved:
        check_shapes(plan, key, optimizer, saved, pairing, is_native)
    plan.needs_weights |= not has_plain_loader(optimizer)
    is_ours = is_native and entry.type.startswith("truestep.") and not plan.cast
    _Restoration(plan, key, optimizer, saved, pairing, is_ours).schedule()
    return True


class _Restoration:
    """Builds the state dict that the live optimizer would have given, and has it loaded."""

    def __init__(
        self,
        plan: LoadPlan,
        key: str,
        optimizer: Any,
        saved: dict[str, Any],
        pairing: Pairing,
        is_ours: bool,
    ) -> None:
        self.plan, self.key, self.optimizer = plan, key, optimizer
        self.saved, self.pairing = saved, pairing
        self.groups: list[dict[str, Any]] = optimizer.param_groups
        self.parameters = [p for group in self.groups for p in group["params"]]
        self.device = self.parameters[0].device if self.parameters else torch.device("cpu")
        self.tensors: dict[int, Tensor] = {}
        self.kept: list[dict[str, Any]] = []
        # torch's own loader looks at no values, so it can be given tensors that are filled later.
        # A built-in optimizer's takes its own state so too, but adapts any other's to its kernels.
        self.is_built_in = has_built_in_loader(optimizer)
        is_plain = "opaque" not in saved and has_plain_loader(optimizer)
        self.states = {
            p: saved["state"][label]
            for p, label in pairing.label_of.items()
            if label in saved.get("state", {})
        }
        self.share, self.arrival = share_of(optimizer), None
        if self.share and is_plain:
            self.arrival = self.share.plan_load(self.states, pairing.label_of, self._order)
        is_plain &= self.share is None or self.arrival is not None
        self.is_stock = is_plain and (is_ours or not self.is_built_in)

    def schedule(self) -> None:
        self.options = [self._options(number) for number in range(len(self.groups))]
        if self.is_stock:
            self._reuse_tensors()
        for p, state in self.states.items():
            for _, stored in tensors_in(state):
                if isinstance(stored, StoredTensor):
                    stored.expect(self._region(stored, p))
        rest = [self.saved.get(part) for part in ("opaque", "shared", "extra")]
        load: Action = self._load_stock if self.is_stock else self._load_custom
        if self.share:
            load = partial(self.share.load, plan=self.arrival, work=load)
        self.plan.step(self.key, load, [rest, self.options])

    def _cut(self, stored: StoredTensor, p: Tensor) -> Cut | None:
        return self.arrival and self.arrival.cuts.get((p, id(stored)))

    def _region(self, stored: StoredTensor, p: Tensor) -> Region | None:
        """What this rank reads of a tensor, if not all."""
        if cut := self._cut(stored, p):
            return region_of(cut, self.share.comm.rank)
        piece = local_piece(p) if is_dtensor(p) and stored.shape == p.shape and p.ndim else None
        return piece and piece.region  # type: ignore[return-value]

    def _empty(self, stored: StoredTensor, p: Tensor, dtype: torch.dtype, device: Any) -> Tensor:
        if cut := self._cut(stored, p):
            return cut.empty(cut.shape_on(self.share.comm.rank), dtype, device)
        if is_dtensor(p) and stored.shape == p.shape and torch.device(device) == p.device:
            return torch.empty_like(p.detach(), dtype=dtype)
        if is_dtensor(p) and stored.shape:  # torch replicates it, as it does Adafactor's factors.
            return p.detach().new_empty(stored.shape, dtype=dtype)
        order = self._order(stored, p) or tuple(range(len(stored.shape)))
        return torch.empty_permuted(stored.shape, order, dtype=dtype, device=device)

    def _options(self, number: int) -> dict[str, Any]:
        live, origins = options_of(self.groups[number]), self.pairing.origins[number]
        kept = {name: live[name] for name in FORM_OPTIONS if name in live}
        self.kept.append(kept)
        if not origins:
            kept.update(live)
            return {}
        saved = {
            n: v
            for n, v in self.saved["groups"][origins[0]]["options"].items()
            if n not in FORM_OPTIONS
        }
        for name in saved.keys() & live.keys():
            if isinstance(live[name], enum.Enum):
                members = [member for member in type(live[name]) if member.value == saved[name]]
                saved[name] = members[0] if members else saved[name]
        for name in _TENSOR_OPTIONS:
            if name in live and name in saved:
                label = f"{self.key}/group {number}/{name}"
                if any(tensors_in(live[name])):
                    kept[name] = self._into(label, live[name], saved[name])
                elif name in ("lr", "betas"):
                    saved[name] = map_tensors(saved[name], _as_number)
        # An optimizer that has stepped may have added counters, which an earlier state lacks.
        has_stepped = bool(getattr(self.optimizer, "state", None))
        lasting = _SCHEDULER_OPTIONS | getattr(self.optimizer, "defaults", {}).keys()
        kept.update(
            {n: v for n, v in live.items() if n not in saved and (n in lasting or not has_stepped)}
        )
        return saved

    def _into(self, label: str, live: Any, saved: Any) -> Any:
        """The saved option in the form of the live one, whose tensors keep their identity."""
        if isinstance(live, tuple | list) and isinstance(saved, tuple | list):
            return type(live)(self._into(label, *pair) for pair in zip(live, saved))
        if not (isinstance(live, Tensor) and live.is_floating_point()):
            return map_tensors(saved, _as_number)
        value = materialize(saved)
        if isinstance(value, int | float | Tensor):
            value = torch.as_tensor(value, dtype=live.dtype, device="cpu")
            if value.numel() == live.numel():
                self.plan.fill(label, live, InMemory(value.reshape(live.shape)))
                return live
        self.plan.refuse(
            f"{label}: {saved} in the checkpoint, but a tensor {tuple(live.shape)} here"
        )
        return live

    def _reuse_tensors(self) -> None:
        """Read into the state that is there already, so that two copies never exist at once."""
        others = [t for p in self.parameters for t in (p, p.grad) if t is not None]
        foreign = {t.untyped_storage().data_ptr() for t in others if _is_plain_memory(t)}
        claimed = set()
        for p, label in self.pairing.label_of.items():
            saved, live = self.saved["state"].get(label), self.optimizer.state.get(p)
            if not (isinstance(saved, dict) and isinstance(live, dict)):
                continue
            for name, stored in saved.items():
                entry: Any = live.get(name)
                tensor = entry
                if not isinstance(stored, StoredTensor):
                    continue
                region = self._region(stored, p)
                if (
                    is_dtensor(entry)
                    and is_dtensor(p)
                    and spec_of(entry).placements == spec_of(p).placements
                ):
                    tensor = local_part(entry)
                if (
                    id(stored) not in self.tensors
                    and isinstance(tensor, Tensor)
                    and is_dtensor(entry) == (is_dtensor(p) and bool(stored.shape))
                    and _is_plain_memory(tensor)
                    and not (tensor.requires_grad or tensor.is_inference())
                    and tensor.shape == (region.sizes if region else stored.shape)
                    and tensor.dtype == self._dtype(stored, p)
                    and (tensor.is_contiguous() or memory_order(tensor))
                    and memory_order(tensor) == self._order(stored, p)
                    and (tensor.device == p.device or tensor.ndim == 0)
                    and tensor.untyped_storage().data_ptr() not in foreign
                    and tensor.data_ptr() not in claimed
                ):
                    claimed.add(tensor.data_ptr())
                    self.tensors[id(stored)] = entry
                    self.plan.fill(f"{self.key}/{label}/{name}", tensor, stored, region)

    def _dtype(self, stored: StoredTensor, p: Tensor) -> torch.dtype:
        """With `cast`, state that had its parameter's dtype has its parameter's dtype again."""
        if not self.plan.cast or stored.shape != p.shape or not stored.dtype.is_floating_point:
            return stored.dtype
        name = self.saved["parameters"][self.pairing.label_of[p]].get("dtype")
        return p.dtype if name is None or DTYPES[name] == stored.dtype else stored.dtype

    def _order(self, stored: StoredTensor, p: Tensor) -> tuple[int, ...] | None:
        """State that was laid out as its parameter is so again; fused kernels rely on that."""
        record = self.saved["parameters"][self.pairing.label_of[p]]
        follows = "dtype" not in record or tuple(record.get("order", ())) == (stored.order or ())
        return memory_order(p) if follows and stored.shape == p.shape else stored.order

    def _state(self, p: Tensor, group: dict[str, Any]) -> Any:
        saved = self.saved["state"][self.pairing.label_of[p]]
        counters = {id(value) for name, value in children(saved) if name in HOST_COUNTERS}
        on_host = () if counters_on_device(group) else counters

        def read(stored: Any) -> Tensor:
            if not isinstance(stored, StoredTensor):
                return stored.to(p.device, copy=True)
            if id(stored) not in self.tensors:
                dtype = stored.dtype if id(stored) in counters else self._dtype(stored, p)
                device = "cpu" if id(stored) in on_host and not stored.shape else p.device
                tensor = self.tensors[id(stored)] = self._empty(stored, p, dtype, device)
                out = local_part(tensor) if is_dtensor(tensor) else tensor
                if out.numel() and self.is_stock:
                    self.plan.fill_new(out, stored, self._region(stored, p))
                elif out.numel():
                    stored.read_into(out, self._region(stored, p))
            return self.tensors[id(stored)]

        return map_tensors(saved, read)

    def _state_dict(self, key_of: dict[Tensor, Any], current: dict[Any, Any]) -> dict[str, Any]:
        state: dict[Any, Any] = {}
        groups, start = [], 0
        for group, options, kept in zip(self.groups, self.options, self.kept):
            for p in group["params"]:
                if p not in self.pairing.label_of:
                    if key_of[p] in current:
                        state[key_of[p]] = current[key_of[p]]
                elif self.pairing.label_of[p] in self.saved["state"]:
                    state[key_of[p]] = self._state(p, group)
            merged = map_tensors(kept, Tensor.detach) | materialize(options, self.device)
            groups.append(
                merged | {"params": _Positions(range(start, start + len(group["params"])))}
            )
            start += len(group["params"])
        state |= materialize(self.saved["shared"], self.device)
        return {
            "state": state,
            "param_groups": groups,
            **materialize(self.saved["extra"], self.device),
        }

    def _load_stock(self, undo: ExitStack) -> None:
        optimizer, state = self.optimizer, self.optimizer.state

        def install(new_state: dict[Any, Any], new_groups: list[dict[str, Any]]) -> None:
            # The old containers stay, for wrappers and schedulers hold on to them.
            for old, new in [(state, new_state), *zip(self.groups, new_groups)]:
                old.clear()
                old.update(new)
            optimizer.state, optimizer.param_groups = state, self.groups

        undo.callback(install, dict(state), [dict(group) for group in self.groups])
        # torch casts the state that is keyed by position, and takes any other key as it is.
        optimizer.load_state_dict(self._state_dict({p: p for p in self.parameters}, state))
        install(dict(optimizer.state), [dict(group) for group in optimizer.param_groups])
        self._keep_options()

    def _load_custom(self, undo: ExitStack) -> None:
        before = self.optimizer.state_dict()
        live = [options_of(group) for group in self.groups]
        undo.callback(self._keep_options, live)
        undo.callback(self._load_exactly, copy_containers(before))
        if "opaque" in self.saved:
            state_dict = materialize(self.saved["opaque"], self.device)
            for path, tensor in tensors_in(state_dict):
                if path[-1] == "step" and not tensor.is_cpu:
                    tensor.data = tensor.cpu()
        else:
            positions: dict[Tensor, int] = {}
            for position, p in enumerate(self.parameters):
                positions.setdefault(p, position)
            state_dict = self._state_dict(positions, before.get("state", {}))
        self._load_exactly(state_dict)
        self._keep_options()

    def _load_exactly(self, state_dict: Any) -> None:
        self.optimizer.load_state_dict(copy_containers(state_dict))
        if not self.is_built_in:
            undo_casts(state_dict, self.optimizer.state_dict())

    def _keep_options(self, options: list[dict[str, Any]] | None = None) -> None:
        for group, kept in zip(self.optimizer.param_groups, options or self.kept):
            group.update(kept)


class _Positions(list[int]):
    """Consecutive positions. torch searches them for every tensor, which must not take long."""

    def __contains__(self, position: object) -> bool:
        return type(position) is int and bool(self) and self[0] <= position <= self[-1]


def _as_number(stored: Any) -> Any:
    return materialize(stored).tolist()


def _is_plain_memory(tensor: Tensor) -> bool:
    return tensor.device.type in ("cpu", "cuda") and why_unsupported(tensor) is None
