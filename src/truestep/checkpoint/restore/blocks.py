"""8-bit state that is loaded under other blocks than it was saved with.

A block is 64 consecutive elements of one part of a parameter. A plain tensor is one part. Under
FSDP2 each rank has a part, whose blocks need not be those of the whole.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from truestep import precision
from truestep.checkpoint.declared import forms_of
from truestep.checkpoint.plan import LoadPlan
from truestep.checkpoint.storage.memory import writing_to
from truestep.checkpoint.storage.regions import Box, Region, Shape, checked_sizes, cover_exactly
from truestep.checkpoint.storage.stored import InMemory, StoredTensor
from truestep.errors import TruestepError
from truestep.parts import parts_for, run_in

Parts = list[Box] | None  # None where the blocks are those of the whole


class _Source:
    """Saved codes, and their scales, which have a row for each of the `parts`."""

    def __init__(self, codes: StoredTensor, scales: StoredTensor, parts: Parts) -> None:
        self.codes, self.scales, self.parts = codes, scales, parts

    def encoded(self, box: Box) -> tuple[Tensor, Tensor]:
        """The codes and scales that a part would have, which is this block of the parameter."""
        values = torch.empty(box.sizes, dtype=torch.float32, device="cpu")
        for row, part in enumerate(self.parts or [Box.whole(self.codes.shape)]):
            if (common := part.overlap(box)) is not None:
                own = Box((row, 0), (1, _blocks(part))) if self.parts else None
                scales = self.scales.read(region=own).view(-1)
                decoded = precision.decode(self.codes.read(region=part), scales)
                values[common.within(box)] = decoded[common.within(part)]
        return precision.encode(values, signed=self.codes.dtype == torch.int8)


class _Recoded(StoredTensor):
    """The codes, or the scales, of a source under the blocks of other parts."""

    def __init__(self, source: _Source, parts: Parts, is_scales: bool) -> None:
        shape = source.codes.shape
        stored = source.scales if is_scales else source.codes
        super().__init__(_scales_shape(shape, parts) if is_scales else shape, stored.dtype)
        self.source, self._parts, self._is_scales = source, parts, is_scales

    def expect(self, region: Region | None = None) -> None:
        self.source.codes.expect()
        self.source.scales.expect()

    def read_into(self, out: Tensor, region: Region | None = None) -> None:
        if self._parts is None:
            whole = self.source.encoded(Box.whole(self.source.codes.shape))[self._is_scales]
            InMemory(whole).read_into(out, region)
            return
        wanted = region if isinstance(region, Box) else Box.whole(self.shape)
        with writing_to(out):
            out.zero_()
            for row, part in enumerate(self._parts):
                box = Box((row, 0), (1, _blocks(part))) if self._is_scales else part
                if (common := box.overlap(wanted)) is not None:
                    made = self.source.encoded(part)[self._is_scales].view(box.sizes)
                    out[common.within(wanted)] = made[common.within(box)]


def with_whole_blocks(saved: dict[str, Any]) -> dict[str, Any]:
    """A saved optimizer as one process would have it. Nothing is read or computed yet."""
    states = dict(saved.get("state", {}))
    for label, record in saved["parameters"].items():
        if "parts" in record and isinstance(states.get(label), dict):
            parts = _saved_parts(label, record)
            states[label] = _recoded(states[label], tuple(record["shape"]), parts, None)
    return saved | {"state": states} if "state" in saved else saved


def _saved_parts(label: str, record: dict[str, Any]) -> list[Box]:
    with suppress(KeyError, TypeError, ValueError):
        parts = [Box(*map(checked_sizes, box)) for box in record["parts"]]
        if cover_exactly(parts, tuple(record["shape"])):
            return parts
    raise TruestepError(
        f"The checkpoint is damaged: the parts of {label} do not make up its shape."
    )


def with_own_blocks(
    plan: LoadPlan, key: str, optimizer: Any, saved: dict[str, Any], label_of: dict[Tensor, str]
) -> dict[str, Any]:
    """After `with_whole_blocks`: with the blocks of the live parameters' parts."""
    states, changed = dict(saved["state"]), []
    for group in optimizer.param_groups:
        for p in filter(label_of.__contains__, group["params"]):
            if isinstance(state := states.get(label_of[p]), dict) and precision.encoded(state):
                forms = forms_of(optimizer, group, p, state).values()
                has_parts = any(slot.block > 1 and not form.region for slot, form in forms)
                parts = [Box(*box) for box in parts_for(p).boxes] if has_parts else None
                state = states[label_of[p]] = _recoded(state, tuple(p.shape), None, parts)
                changed += [label_of[p]] * any(isinstance(v, _Recoded) for v in state.values())
    if changed:
        plan.report.notes.append(
            f"{key}: the 8-bit state of {len(changed)} parameters, such as {changed[0]}, was "
            "encoded again, because they are cut into other parts than when it was saved"
        )
    return saved | {"state": states}


def _recoded(state: dict[Any, Any], shape: Shape, old: Parts, new: Parts) -> dict[Any, Any]:
    """The state of a parameter of this shape, for other parts of it."""
    state = dict(state)
    for keys in precision.encoded(state).values():
        codes, scales = map(state.get, keys)
        if isinstance(codes, _Recoded):  # Each encoding rounds, so go back to what was saved.
            source = codes.source
        elif isinstance(codes, StoredTensor) and isinstance(scales, StoredTensor):
            source = _Source(codes, scales, _within(codes.shape, shape, old))
        else:
            continue
        wanted = _within(codes.shape, shape, new)
        if source.parts == wanted:
            state.update(zip(keys, (source.codes, source.scales)))
        elif source.scales.shape == _scales_shape(source.codes.shape, source.parts):
            state.update(
                zip(keys, (_Recoded(source, wanted, False), _Recoded(source, wanted, True)))
            )
    return state


def _within(codes: Shape, parameter: Shape, parts: Parts) -> Parts:
    """A parameter's parts as blocks of its codes, which may have merged dimensions."""
    if parts is None or codes == parameter:
        return parts
    unit, found = math.prod(codes[1:]), []
    for part in parts:
        run = run_in(parameter, part, range(len(parameter)))
        if run is None or run[0] % unit or run[1] % unit:
            raise TruestepError(
                f"8-bit state of shape {codes} cannot be cut to match the part {tuple(part)} of a "
                f"parameter of shape {parameter}. Shard it along its first dimension only."
            )
        start, stop = run[0] // unit, run[1] // unit
        found.append(Box((start, *[0] * len(codes[1:])), (stop - start, *codes[1:])))
    return found


def _scales_shape(shape: Shape, parts: Sequence[Box] | None) -> Shape:
    return (len(parts), max(map(_blocks, parts))) if parts else (_blocks(Box.whole(shape)),)


def _blocks(part: Box) -> int:
    return -(-math.prod(part.sizes) // precision.BLOCK)
