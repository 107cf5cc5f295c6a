"""Putting checked state into an optimizer: without casts, and in place where it can be."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from truestep import precision
from truestep.checkpoint.collective import share_of
from truestep.checkpoint.declared import forms_of, group_after_load
from truestep.checkpoint.inner import inner_optimizers, sharing
from truestep.checkpoint.instances import rebuild
from truestep.checkpoint.plan import Action, Fill, LoadPlan
from truestep.checkpoint.restore.groups import merge_options
from truestep.checkpoint.restore.loaders import has_built_in_loader, has_plain_loader, undo_casts
from truestep.checkpoint.restore.pairing import Pairing
from truestep.checkpoint.state_dicts import common_state, options_of
from truestep.checkpoint.storage.memory import is_addressable, why_unsupported
from truestep.checkpoint.storage.nested import (
    KeyPath,
    copy_containers,
    map_tensors,
    map_with_path,
    materialize,
    path_text,
    tensors_in,
)
from truestep.checkpoint.storage.pieces import local_piece, region_of
from truestep.checkpoint.storage.regions import Box, Region, Shape
from truestep.checkpoint.storage.stored import StoredTensor
from truestep.optim import RuleOptimizer
from truestep.parts import Form, parts_for
from truestep.precision.options import OPTIONS
from truestep.ranks import Cut
from truestep.strides import memory_order
from truestep.torch_internals.conversion import storage_id
from truestep.torch_internals.distributed import is_dtensor, local_part, spec_of
from truestep.torch_internals.optimizers import FORM_OPTIONS, HOST_COUNTERS, counters_on_device


class OptimizerLoad:
    """Builds the state dict that the live optimizer would have given, and has it loaded.

    A loader that looks at no values is given tensors that the plan fills later, and those that the
    optimizer has already where they fit, so that two copies never exist at once. Any other loader
    is given new tensors with their values.
    """

    def __init__(
        self,
        plan: LoadPlan,
        key: str,
        optimizer: Any,
        saved: dict[str, Any],
        pairing: Pairing,
        casts: dict[int, torch.dtype],
    ) -> None:
        self.plan, self.key, self.optimizer = plan, key, optimizer
        self.saved, self.label_of, self.casts = saved, pairing.label_of, casts
        self.groups: list[dict[str, Any]] = optimizer.param_groups
        self.parameters = [p for group in self.groups for p in group["params"]]
        self.device = self.parameters[0].device if self.parameters else torch.device("cpu")
        self.options = []
        for number, (group, origins) in enumerate(zip(self.groups, pairing.origins)):
            own = saved["groups"][origins[0]]["options"] if origins else None
            self.options.append(merge_options(plan, f"{key}/group {number}", optimizer, group, own))
        by_label = saved.get("state", {})
        self.states = {p: by_label[n] for p, n in self.label_of.items() if n in by_label}
        self.share = share_of(optimizer)
        self.cuts: Mapping[tuple[Tensor, int], Cut] = {}
        self.forms: dict[tuple[Tensor, int], Form] = {}  # of what lies beside DTensors
        for group, options in zip(self.groups, self.options):
            loaded = group_after_load(group, options.saved)
            for p in filter(self.states.__contains__, group["params"]):
                for name, (slot, form) in forms_of(optimizer, loaded, p, self.states[p]).items():
                    stored = self.states[p][name]
                    shape = slot.shape(p.shape) if form.region else form.shape
                    if getattr(stored, "shape", None) == shape:
                        self.forms[p, id(stored)] = form

    def schedule(self, saved_type: str, inner: list["OptimizerLoad"]) -> None:
        is_plain = "opaque" not in self.saved and has_plain_loader(self.optimizer)
        incoming = None
        if self.share and is_plain:
            incoming = self.share.plan_load(self.states, self.label_of, self._order)
            is_plain = incoming is not None
            self.cuts = incoming.cuts if incoming else {}
        action: Action
        if is_plain and not self._needs_adapting(saved_type):
            loaded, fills = self._allocate(reusable=self.optimizer.state)
            for fill in fills:
                self.plan.fill(*fill)
            action = partial(self._load_unfilled, loaded)
        else:
            action = self._load_filled
            for p, state in self.states.items():
                for _, stored in tensors_in(state):
                    self.plan.expect(stored, self._region(stored, p))
        if inner_optimizers(self.optimizer):
            action = partial(self._load_with_inner, action, inner)
            self.plan.expect([load.saved for load in inner])
        if self.share:
            action = partial(self.share.load, plan=incoming, work=action)
        reads = [*common_state(self.saved), *(options.saved for options in self.options)]
        self.plan.action(self.key, action, reads)

    def _load_with_inner(self, own: Action, inner: list["OptimizerLoad"], undo: ExitStack) -> None:
        """The inner ones come last, because a wrapper's loader may hand them its own state."""
        within = inner_optimizers(self.optimizer).values()
        share_groups = [sharing(self.optimizer, each) for each in within]
        for restore in share_groups:
            undo.callback(restore)
        for load in inner:
            undo.callback(load._load_exactly, copy_containers(load.optimizer.state_dict()))
        own(undo)
        for load in inner:
            load._load_filled(undo)
        for restore in share_groups:
            restore()

    def _needs_adapting(self, saved_type: str) -> bool:
        """Whether our own loader must see the values, to check them or to change their form."""
        if not has_built_in_loader(self.optimizer):
            states = (state for state in self.states.values() if isinstance(state, dict))
            return hasattr(self.optimizer, "_unfused") and any(map(precision.encoded, states))
        # An option that the saved optimizer lacked, such as `master_weights`, may change the state.
        has_new_option = any(
            (value is True and name not in FORM_OPTIONS) or (name in OPTIONS and bool(value))
            for options in self.options
            for name, value in options.kept.items()
        )
        is_regrown = self.plan.grow and any(group.get("state_dtype") for group in self.groups)
        return (
            has_new_option or is_regrown or self.plan.cast or not saved_type.startswith("truestep.")
        )

    def _allocate(self, reusable: Mapping[Tensor, Any]) -> tuple[dict[Tensor, Any], list[Fill]]:
        """Each parameter's saved state with unfilled tensors, and the reads that will fill them."""
        weights = [t for p in self.parameters for t in (p, p.grad) if t is not None]
        off_limits, taken = set(map(storage_id, weights)), set[int]()
        made: dict[int, Tensor] = {}
        fills, is_rule = [], isinstance(self.optimizer, RuleOptimizer)

        def allocate(group: Mapping[str, Any], p: Tensor, path: KeyPath, stored: Any) -> Tensor:
            if not isinstance(stored, StoredTensor):  # It is sparse.
                return stored.to(p.device, copy=True)
            if id(stored) in made:
                return made[id(stored)]
            name = path[0] if len(path) == 1 else None
            on_host = name in HOST_COUNTERS and not (stored.shape or counters_on_device(group))
            device = torch.device("cpu") if on_host else p.device
            entries = reusable.get(p)
            tensor = entries.get(name) if isinstance(entries, dict) else None
            if (
                isinstance(tensor, Tensor)
                and self._can_reuse(tensor, stored, p, device)
                and storage_id(local_part(tensor)) not in off_limits
                and local_part(tensor).data_ptr() not in taken
            ):
                taken.add(local_part(tensor).data_ptr())
            else:
                tensor = self._empty(stored, p, device)
            if (own := self._own_part(tensor, stored, p)).numel():
                label = path_text((self.key, self.label_of[p], *path))
                fills.append(Fill(label, own, stored, self._region(stored, p)))
            made[id(stored)] = tensor
            return tensor

        state = {
            p: map_with_path(self.states[p], partial(allocate, options, p))
            for group in self.groups
            for options in [self.optimizer._rule_group(group) if is_rule else group]
            for p in group["params"]
            if p in self.states
        }
        return state, fills

    def _own_part(self, tensor: Tensor, stored: StoredTensor, p: Tensor) -> Tensor:
        """The part of a new tensor that this rank fills, from its `_region` of the stored one."""
        form = self.forms.get((p, id(stored)))
        return (
            parts_for(p).local(form, tensor)
            if form and form.is_packed and form.region
            else local_part(tensor)
        )

    def _region(self, stored: StoredTensor, p: Tensor) -> Region | None:
        """What this rank reads of a tensor, if not all."""
        if self.share and (cut := self.cuts.get((p, id(stored)))):
            return region_of(cut, self.share.comm.rank)
        if form := self.forms.get((p, id(stored))):
            return Box(*parts_for(p).read_by(form))
        piece = local_piece(p) if is_dtensor(p) and stored.shape == p.shape and p.ndim else None
        return None if piece is None else piece.region

    def _order(self, stored: StoredTensor, p: Tensor) -> Shape | None:
        """State that was laid out as its parameter is so again; fused kernels rely on that."""
        record = self.saved["parameters"][self.label_of[p]]
        follows = "dtype" not in record or tuple(record.get("order", ())) == (stored.order or ())
        return memory_order(p) if follows and stored.shape == p.shape else stored.order

    def _empty(self, stored: StoredTensor, p: Tensor, device: Any) -> Tensor:
        dtype = self.casts.get(id(stored), stored.dtype)
        if self.share and (cut := self.cuts.get((p, id(stored)))):
            return cut.empty(cut.shape_on(self.share.comm.rank), dtype, device)
        if form := self.forms.get((p, id(stored))):
            return parts_for(p).zeros(form, dtype, device)
        if is_dtensor(p) and stored.shape == p.shape and torch.device(device) == p.device:
            return torch.empty_like(p.detach(), dtype=dtype)
        if is_dtensor(p) and stored.shape:  # torch replicates it, as it does Adafactor's factors.
            return p.detach().new_empty(stored.shape, dtype=dtype)
        order = self._order(stored, p) or tuple(range(len(stored.shape)))
        return torch.empty_permuted(stored.shape, order, dtype=dtype, device=device)

    def _can_reuse(self, old: Tensor, stored: StoredTensor, p: Tensor, device: Any) -> bool:
        """Whether a live tensor can be written, and is like the one that `_empty` would make."""
        local = local_part(old)
        is_plain = is_addressable(local) and why_unsupported(local) is None
        if not is_plain or local.requires_grad or local.is_inference():
            return False
        if local.dtype != self.casts.get(id(stored), stored.dtype) or local.device != device:
            return False
        if form := self.forms.get((p, id(stored))):
            return parts_for(p).holds(form, old)
        # `_empty` allocates nothing on "meta", except for a DTensor's factors, which are small.
        if is_dtensor(p) and stored.shape == p.shape and device == p.device:
            return _layout(old) == _layout(p)
        return _layout(old) == _layout(self._empty(stored, p, "meta"))

    def _state_dict(self, state: dict[Any, Any]) -> Any:
        groups, start = [], 0
        for group, (saved, kept) in zip(self.groups, self.options):
            positions = _Positions(range(start, start + len(group["params"])))
            options = map_tensors(kept, Tensor.detach) | materialize(saved, self.device)
            groups.append(options | {"params": positions})
            start += len(positions)
        state_dict = {
            "state": state | materialize(self.saved["shared"], self.device),
            "param_groups": groups,
            **materialize(self.saved["extra"], self.device),
        }
        return rebuild(state_dict, self.optimizer)

    def _load_unfilled(self, loaded: dict[Tensor, Any], undo: ExitStack) -> None:
        optimizer, state = self.optimizer, self.optimizer.state

        def install(new_state: dict[Any, Any], new_groups: list[dict[str, Any]]) -> None:
            # The old containers stay, because wrappers and schedulers hold on to them.
            for old, new in [(state, new_state), *zip(self.groups, new_groups)]:
                old.clear()
                old.update(new)
            optimizer.state, optimizer.param_groups = state, self.groups

        undo.callback(install, dict(state), [dict(group) for group in self.groups])
        left = {p: state[p] for p in self.parameters if p not in self.label_of and p in state}
        # torch casts the state that is keyed by position, and takes any other key as it is.
        optimizer.load_state_dict(self._state_dict(left | loaded))
        install(dict(optimizer.state), [dict(group) for group in optimizer.param_groups])
        self._update_groups(options.kept for options in self.options)

    def _load_filled(self, undo: ExitStack) -> None:
        before = self.optimizer.state_dict()
        undo.callback(self._update_groups, [options_of(group) for group in self.groups])
        undo.callback(self._load_exactly, copy_containers(before))
        if "opaque" in self.saved:
            state_dict = materialize(self.saved["opaque"], self.device)
            for path, tensor in tensors_in(state_dict):
                if path[-1:] == ("step",) and not tensor.is_cpu:
                    tensor.data = tensor.cpu()
            state_dict = rebuild(state_dict, self.optimizer)
        else:
            position: dict[Tensor, int] = {}
            for number, p in enumerate(self.parameters):
                position.setdefault(p, number)
            old = before.get("state", {})
            left = {p: old[n] for p, n in position.items() if p not in self.label_of and n in old}
            loaded, fills = self._allocate(reusable={})
            for _, out, stored, region in fills:
                stored.read_into(out, region)
            state_dict = self._state_dict({position[p]: s for p, s in (left | loaded).items()})
        self._load_exactly(state_dict)
        self._update_groups(options.kept for options in self.options)

    def _load_exactly(self, state_dict: Any) -> None:
        self.optimizer.load_state_dict(copy_containers(state_dict))
        if not isinstance(self.optimizer, RuleOptimizer):
            undo_casts(state_dict, self.optimizer.state_dict())

    def _update_groups(self, options: Iterable[dict[str, Any]]) -> None:
        for group, own in zip(self.optimizer.param_groups, options):
            group.update(own)


class _Positions(list[int]):
    """Consecutive positions. torch searches them for every tensor, which must not take long."""

    def __contains__(self, position: object) -> bool:
        return type(position) is int and bool(self) and self[0] <= position <= self[-1]


def _layout(tensor: Tensor) -> object:
    local, placements = local_part(tensor), is_dtensor(tensor) and spec_of(tensor).placements
    return placements, local.shape, local.is_contiguous() or memory_order(local)
