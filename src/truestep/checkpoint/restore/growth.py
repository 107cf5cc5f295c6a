"""`grow=True`: a tensor that has grown takes the saved values at its start."""

import math
import re
from typing import Any

import torch
from torch import Tensor

from truestep.checkpoint.instances import records_in
from truestep.checkpoint.plan import LoadPlan
from truestep.checkpoint.storage.nested import KeyPath, map_with_path, path_text, tensors_in
from truestep.checkpoint.storage.pieces import is_sharded, local_piece
from truestep.checkpoint.storage.regions import Box, Region, Shape, Span, boxes
from truestep.checkpoint.storage.stored import InMemory, StoredTensor
from truestep.optim import RuleOptimizer
from truestep.optim.state import first_state

_GROW = "To keep the saved values at the start of a tensor that has grown, pass grow=True."

# What a new element of an optimizer's state starts as, by the state's key. Zero in a copy of the
# weights would wipe the new rows, so a key that is not here is refused.
_COPIES_OF_WEIGHTS = re.compile(r"(truestep\.)?master.*|slow_(buffer|params?)|ax|z|p0|x0")
_ZEROS = re.compile(
    r"(max_)?exp_avg.*|exp_inf|momentum(_buffer)?|square_avg|grad_avg|acc_delta|prev(ious_grad)?|"
    r"(row|col)_var|variance|kahan_comp|compensation"
)
_FROM_OPTIONS = {"sum": "initial_accumulator_value", "step_size": "lr"}


def accepts_shape(plan: LoadPlan, label: str, saved: Any, live: Any) -> bool:
    """Whether the shapes are equal, or the live one may have grown. A mismatch is recorded."""
    saved, live = tuple(saved), tuple(live)
    has_grown = len(saved) == len(live) and all(old <= new for old, new in zip(saved, live))
    if saved != live and not (has_grown and plan.grow):
        line = f"{label}: shape {saved} in the checkpoint, but {live} here"
        plan.mismatch(line, _GROW if has_grown else "")
        return False
    return True


class Grown(StoredTensor):
    """A stored tensor at the start of a larger one, whose `rest` is a number or a live tensor's."""

    def __init__(self, stored: StoredTensor, shape: Any, dtype: torch.dtype, rest: Any) -> None:
        super().__init__(tuple(shape), dtype, stored.order)
        self._stored, self._rest = stored, rest

    def expect(self, region: Region | None = None) -> None:
        self._stored.expect()

    def read_into(self, out: Tensor, region: Region | None = None) -> None:
        with torch.inference_mode(out.is_inference()), torch.no_grad():
            self._fill_rest(out, region)
            saved = Box((0,) * len(self.shape), self._stored.shape)
            for box, before in boxes(region, self.shape):
                if (common := box.overlap(saved)) is not None:
                    part = out.detach()
                    if isinstance(region, Span):
                        part = part[before : before + math.prod(box.sizes)].view(box.sizes)
                    self._stored.read_into(part[common.within(box)], common)

    def _fill_rest(self, out: Tensor, region: Region | None) -> None:
        rest = self._rest
        if is_sharded(rest):  # A read of more than this rank's part only compares tied tensors.
            piece = local_piece(rest)
            rest, region = piece.data if piece and piece.data.shape == out.shape else 0, None
        if isinstance(rest, Tensor):
            InMemory(rest).read_into(out, region)
        else:
            out.fill_(rest)


def grow_state(
    plan: LoadPlan, key: str, optimizer: Any, saved: dict[str, Any], label_of: dict[Tensor, str]
) -> dict[str, Any] | None:
    """The saved optimizer, with state for the grown parameters' new shapes. None if it has none.

    A parameter whose state cannot grow is taken out of `label_of`.
    """
    states = dict(saved.get("state", {}))
    beside = [saved.get(part) for part in ("opaque", "shared", "extra")]
    for group in optimizer.param_groups:
        for p in filter(label_of.__contains__, group["params"]):
            label, record = label_of[p], saved["parameters"][label_of[p]]
            weights = plan.grown.get(id(p))
            old = tuple(record["shape"] if "dtype" in record or weights is None else weights.shape)
            if old == p.shape:
                continue
            if "opaque" in saved or any(t.shape == old for _, t in tensors_in(beside)):
                plan.mismatch(f"{key}: {label} has grown, but its state has a layout of its own")
                return None
            if label not in states:
                continue
            growth = _Growth(optimizer, group, p, old, weights)
            unknown = [path for path, _ in records_in(states[label])]
            if not unknown:
                states[label], unknown = map_with_path(states[label], growth.of), growth.unknown
            if unknown:
                del label_of[p]
                plan.mismatch(
                    f"{key}/{label}: it has grown from {old} to {tuple(p.shape)}, but what its "
                    f"{', '.join(map(path_text, unknown))} should hold there is not known"
                )
    return saved | {"state": states} if "state" in saved else saved


class _Growth:
    """Works out what the state of one parameter holds where the parameter is new."""

    def __init__(
        self,
        optimizer: Any,
        group: dict[str, Any],
        p: Tensor,
        old: Shape,
        weights: StoredTensor | None,
    ) -> None:
        self.group, self.p, self.old, self.weights = group, p, old, weights
        is_rule = isinstance(optimizer, RuleOptimizer)
        self.is_known = is_rule or isinstance(optimizer, torch.optim.SGD | torch.optim.RMSprop)
        self.first = first_state(optimizer.initial_state, p, group) if is_rule else {}
        self.unknown: list[KeyPath] = []

    def of(self, path: KeyPath, stored: Any) -> Any:
        name = str(path[-1]) if path else ""
        shape = _new_shape(name, tuple(stored.shape), self.old, tuple(self.p.shape))
        if shape == stored.shape:
            return stored
        is_dense = isinstance(stored, StoredTensor)
        if is_dense and shape and (rest := self._rest(name, stored, shape)) is not None:
            return Grown(stored, shape, stored.dtype, rest)
        self.unknown.append(path)
        return stored

    def _rest(self, name: str, stored: StoredTensor, shape: Shape) -> Any:
        # ASGD's average would never forget the zeros that it starts with.
        if name != "ax" and getattr(self.first.get(name), "shape", None) == shape:
            return self.first[name]
        if _COPIES_OF_WEIGHTS.fullmatch(name) or self._is_like_weights(name, stored):
            return self.p if shape == self.p.shape else None
        if _ZEROS.fullmatch(name) and (stored.dtype.is_floating_point or stored.dtype.is_complex):
            return 0
        option = self.group.get(_FROM_OPTIONS.get(name, ""))
        return None if option is None else float(option)

    def _is_like_weights(self, name: str, stored: StoredTensor) -> bool:
        """Some optimizers keep a copy of the weights, and call it their momentum."""
        if self.is_known or "momentum" not in name or stored.shape != self.old:
            return False
        if self.weights is None and is_sharded(self.p):
            return False
        live = self.p.detach()
        weights = self.weights.read() if self.weights else live[tuple(map(slice, self.old))].cpu()
        return bool((stored.read() - weights).norm() < weights.norm() / 2)


def _new_shape(name: str, shape: Shape, old: Shape, new: Shape) -> Shape | None:
    """That of state which has the parameter's shape, or is a factor of it, or is one number."""
    if shape == old:
        return new
    if math.prod(shape) == 1:
        return shape
    if len(shape) == len(old) and all(size in (1, whole) for size, whole in zip(shape, old)):
        return tuple(size if size == 1 else grown for size, grown in zip(shape, new))
    if "row" in name and shape == old[:-1]:
        return new[:-1]
    return new[:-2] + new[-1:] if "col" in name and shape == old[:-2] + old[-1:] else None
