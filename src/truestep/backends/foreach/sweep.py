"""Making the calls of one pass, a slice at a time.

A value is a list with a tensor for each member of the slice. Where many calls have no foreach form,
the small tensors of a slice are first joined in one vector, and the list holds only that.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from truestep.backends.batch import Batch
from truestep.backends.foreach.calls import FUNCTIONS, Call
from truestep.backends.foreach.reuse import Routine
from truestep.backends.foreach.scalars import StepScalars
from truestep.backends.foreach.slices import Slice, flat
from truestep.program import REDUCTIONS, Node
from truestep.program.evaluate import block_maxima, compute, held_dtype, scalar_device, to_device
from truestep.program.ir import BLOCK
from truestep.strides import places
from truestep.torch_internals.foreach import copy_all, foreach_form

_KEYWORDS = {"add": "alpha", "addcmul": "value", "addcdiv": "value"}


class Sweep:
    """One pass of one step. With `joins`, it takes each slice's tensors as one vector."""

    def __init__(
        self,
        batch: Batch,
        routine: Routine,
        tensors: Callable[[str], list[Tensor]],
        scalars: StepScalars,
        skip: int | None,
        joins: Callable[[Slice], Tensor] | None = None,
    ) -> None:
        self.batch, self.routine, self.tensors = batch, routine, tensors
        self.skip, self.joins = skip, joins
        lowered = routine.lowered
        self.nodes = lowered.program.nodes
        self.slots = {*lowered.loads.values(), *dict(routine.copies)}
        used = {n for call in lowered.calls for n in call.operands} | {n for _, n in routine.copies}
        used -= {*lowered.loads, *(call.result for call in lowered.calls)}
        if skip is not None:
            used.add(skip)
        self.scalars = {n: scalars.tensor(lowered.program, n) for n in used}
        self.numbers = {
            call.number: scalars.number(lowered.program, call.number)
            for call in lowered.calls
            if call.number is not None
        }

    def run(self, part: Slice) -> dict[int, Tensor]:
        """Returns, for each reduction, its partial result for each tensor of the slice."""
        views = {name: self._views(part, name) for name in self.slots}
        values = {n: self._spread(scalar, part) for n, scalar in self.scalars.items()}
        skip = None if self.skip is None else values[self.skip]
        for n, name in self.routine.lowered.loads.items():
            values[n] = self._load(name, self.nodes[n].dtype, views[name], part)

        def elements(n: int) -> list[Tensor]:
            if n not in self.scalars:
                return values[n]
            return list(map(Tensor.expand, values[n], self._shapes(part)))

        partials = {}
        for call, dead in self.routine.calls:
            node = self.nodes[call.result]
            if node.op in REDUCTIONS:
                partials[call.result] = self._reduce(node.op, elements(call.operands[0]), part)
            elif node.op == "place":
                values[call.result] = [x.to(node.dtype) for x in self._places(part)]
            elif node.op == "block_max":
                terms = elements(call.operands[0])
                values[call.result] = [_repeat(block_maxima(x.reshape(-1)), x.shape) for x in terms]
            elif node.op == "bitcast":
                own = (x if call.in_place else x.clone() for x in values[call.operands[0]])
                values[call.result] = [x.view(node.dtype) for x in own]
            elif call.function:
                values[call.result] = self._call(call, values, part)
            else:
                operands = zip(*map(values.__getitem__, call.operands))
                values[call.result] = [self._compute(node, each) for each in operands]
            for n in dead:
                del values[n]

        for n in self.routine.saved:
            values[n] = [x.clone() for x in values[n]]
        for name, n in self.routine.copies:
            self._store(name, views[name], elements(n), skip, part)
        return partials

    def _views(self, part: Slice, name: str) -> list[Tensor]:
        if self._is_by_block(name):
            return part.blocks(self.tensors(name))
        views = part.views(self.tensors(name))
        return list(map(flat, views)) if self.joins else views

    def _is_by_block(self, name: str) -> bool:
        return self.batch.program.slot(name).block > 1

    def _is_vector(self, part: Slice) -> bool:
        return bool(self.joins) or (part.dense and part.offset is not None)

    def _shapes(self, part: Slice) -> list[tuple[int, ...]]:
        if self._is_vector(part):
            return [(sum(part.sizes),)]
        return [x.shape for x in part.views(self.tensors("param"))]

    def _load(self, name: str, held: torch.dtype, views: list[Tensor], part: Slice) -> list[Tensor]:
        loaded = [torch.cat(views)] if self.joins else views
        if loaded[0].dtype != (dtype := held_dtype(held, self.batch.device)):
            loaded = [x.to(dtype) for x in loaded]
        return list(map(_repeat, loaded, self._shapes(part))) if self._is_by_block(name) else loaded

    def _spread(self, scalar: Tensor, part: Slice) -> list[Tensor]:
        """Each tensor's entry of `scalar`, beside that tensor's elements."""
        if not scalar.ndim:
            return [scalar] * (1 if self.joins else len(part.members))
        if not self.joins:
            return [scalar[member] for member in part.members]
        scalar = scalar.index_select(0, self.joins(part))
        parts, at = [], 0
        for count, size in part.runs:
            parts.append(scalar[at : at + count, None].expand(count, size).reshape(-1))
            at += count
        return [_join(parts)]

    def _call(self, call: Call, values: dict[int, list[Tensor]], part: Slice) -> list[Tensor]:
        assert call.function
        name = call.function + "_" * call.in_place
        operands: list[Any] = [values[n] for n in call.operands]
        first: list[Tensor] = operands[0]
        number = None if call.number is None else self.numbers[call.number]
        keyword = _KEYWORDS.get(call.function) if len(operands) > 1 else None
        differs = isinstance(number, list)
        numbers = (
            [number[member] for member in part.members] if isinstance(number, list) else [number]
        )

        if len(first) == 1 or (differs and keyword == "alpha"):
            made = []
            for (tensor, *others), each in zip(zip(*operands), numbers):
                method = getattr(tensor, name)
                if each is None:
                    made.append(method(*others))
                else:
                    made.append(
                        method(*others, **{keyword: each}) if keyword else method(*others, each)
                    )
            return made

        function = foreach_form(name)
        if number is None:
            shared = self.scalars.get(call.operands[-1])
            if call.function in ("mul", "div") and shared is not None and not shared.ndim:
                operands[-1] = shared
            made = function(*operands)
        elif keyword == "alpha":
            made = function(*operands, alpha=number)
        else:
            made = function(*operands, numbers if differs else number)
        return first if call.in_place else made

    def _compute(self, node: Node, operands: Sequence[Tensor]) -> Tensor:
        """Always a new tensor, for a later call may overwrite it or its operands."""
        if node.op == "cast":
            return operands[0].to(held_dtype(node.dtype, self.batch.device), copy=True)
        return compute(node, operands)

    def _places(self, part: Slice) -> list[Tensor]:
        starts = (self.batch.starts[part.members] + (part.offset or 0)).tolist()
        if not self._is_vector(part) and not self.batch.program.has_blocks:
            return [places(x) + at for x, at in zip(part.views(self.tensors("param")), starts)]
        device = self.batch.device
        spans = [torch.arange(at, at + size, device=device) for at, size in zip(starts, part.sizes)]
        return [_join(spans)] if self.joins else list(map(Tensor.view, spans, self._shapes(part)))

    def _reduce(self, op: str, terms: list[Tensor], part: Slice) -> Tensor:
        device = self.batch.device
        wide = held_dtype(torch.float64, device)
        if self.joins:
            parts, at = [], 0
            for count, size in part.runs:
                matrix = terms[0][at : at + count * size].reshape(count, size)
                parts.append(_reduced(op, matrix, wide, [1]))
                at += count * size
            found = _join(parts)
        elif REDUCTIONS[op].squares and len(terms) > 1:
            found = torch.stack(foreach_form("norm")(terms, 2, wide))
        else:
            found = torch.stack([_reduced(op, each, wide, []) for each in terms])
        found = to_device(found, scalar_device(device)).double()
        return found.square() if REDUCTIONS[op].squares else found

    def _store(
        self,
        name: str,
        targets: list[Tensor],
        values: list[Tensor],
        skip: list[Tensor] | None,
        part: Slice,
    ) -> None:
        if op := self.routine.lowered.accumulations.get(name):
            if name not in part.totals:
                part.totals[name] = list(map(_totals_in, targets))
            _accumulate(op, part.totals[name], values)
            return
        sizes = part.sizes
        if self._is_by_block(name):
            sizes = [len(target) for target in targets]
            values = [x.reshape(-1)[::BLOCK] for x in values]
            skip = skip and [x[::BLOCK] if x.ndim else x for x in skip]
        if skip is not None:
            olds = [torch.cat(targets)] if self.joins else targets
            values = [
                torch.where(s, old, new.to(old.dtype)) for s, old, new in zip(skip, olds, values)
            ]
        copy_all(targets, values[0].split(sizes) if self.joins else values)


def _reduced(
    op: str, terms: Tensor, dtype: torch.dtype, dims: list[int], keepdim: bool = False
) -> Tensor:
    """Over `dims`, or over all if there are none. A sum of squares is given as its square root."""
    if REDUCTIONS[op].squares:
        found: Tensor = torch.linalg.vector_norm(terms, 2, dims or None, keepdim, dtype=dtype)
        return found
    if op == "sum":
        return terms.sum(dims or None, keepdim, dtype=dtype)
    return terms.amax(dims, keepdim) if op == "max" else terms.amin(dims, keepdim)


def _totals_in(target: Tensor) -> tuple[Tensor, list[int]]:
    """A slot that accumulates with each entry once, and the dimensions to reduce over."""
    dims = [d for d in range(target.ndim) if target.stride(d) == 0]
    return target[tuple(slice(1 if d in dims else None) for d in range(target.ndim))], dims


def _accumulate(op: str, totals: list[tuple[Tensor, list[int]]], terms: list[Tensor]) -> None:
    made = [
        _reduced(op, each, total.dtype, dims, keepdim=True) if dims else each.to(total.dtype)
        for (total, dims), each in zip(totals, terms)
    ]
    operands = [made, made] if REDUCTIONS[op].squares else [made]
    function = "addcmul" if REDUCTIONS[op].squares else FUNCTIONS[REDUCTIONS[op].fold]
    foreach_form(f"{function}_")([total for total, _ in totals], *operands)


def _repeat(blocks: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Each element's entry of `blocks`, in new memory."""
    return blocks.repeat_interleave(BLOCK)[: math.prod(shape)].view(shape)


def _join(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))
