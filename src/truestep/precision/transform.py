"""Storage as a transform of a program: decode what it loads, and encode what it stores."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import torch

from truestep.precision import codes, halves, noise
from truestep.precision.terms import Term
from truestep.program import BLOCK, CELL, ELEMENTS, HALF_DTYPES, Builder, Program, Slot


class Held(NamedTuple):
    """How one of a program's slots is stored. With `scales`, the `dtype` is that of its codes."""

    slot: str
    dtype: torch.dtype
    codes: str = ""
    scales: str = ""


class Storage(NamedTuple):
    """How one parameter's tensors are stored. The names are those of slots, and "" for none."""

    held: tuple[Held, ...] = ()
    master: str = ""
    remainder: str = ""
    stream: str = ""
    rounds: bool = False  # whether all 16-bit tensors are rounded at random, the weights too
    dithers: bool = False  # whether those in `held` are


@lru_cache(maxsize=1024)
def stored(program: Program, storage: Storage, unrounded: frozenset[int] = frozenset()) -> Program:
    """`program` on tensors that are stored so. It leaves out the `round` nodes in `unrounded`."""
    if storage == Storage() and not unrounded:
        return program
    rewriter = _Rewriter(program, storage)
    out, numbers = rewriter.out, list[int]()
    for number, (op, inputs, dtype, attribute) in enumerate(program.nodes):
        if op == "load":
            numbers.append(rewriter.load(program.slot(attribute)).to(dtype).node)
        elif number in unrounded:
            numbers.append(numbers[inputs[0]])
        else:
            numbers.append(out.node(op, tuple(numbers[i] for i in inputs), dtype, attribute))
    stores = rewriter.stores((name, Term(out, numbers[n])) for name, n in program.stores)
    skip = None if program.skip is None else numbers[program.skip]
    return out.finish(stores, [numbers[number] for number in program.results], skip)


class _Rewriter:
    def __init__(self, program: Program, storage: Storage) -> None:
        self.program, self.storage = program, storage
        self.held = {each.slot: each for each in storage.held}
        self.out = out = Builder()
        for slot in program.slots:
            held = self.held.get(slot.name, Held(slot.name, slot.dtype))
            name = held.codes or slot.name
            out.slots[name] = slot._replace(name=name, dtype=held.dtype)
            if held.scales:
                out.slots[held.scales] = Slot(held.scales, codes.SCALE_DTYPE, ELEMENTS, block=BLOCK)
        for name, dtype, axes in (
            (storage.master, torch.float32, ELEMENTS),
            (storage.remainder, torch.int16, ELEMENTS),
            (storage.stream, torch.int64, CELL),
        ):
            if name:
                out.declare(name, dtype, axes)
        # Each tensor's number in the noise: the weights, and then the state in the order of names.
        others = {slot.name for slot in program.slots if self._is_random(slot)} - {"param"}
        self.random = ["param", *sorted(others)]

    def load(self, slot: Slot) -> Term:
        held, storage = self.held.get(slot.name), self.storage
        if held and held.codes:
            return codes.decode(
                self._bits(held.codes), self._bits(held.scales), held.dtype.is_signed
            )
        value = self._value(slot.name)
        if slot.name == "param" and storage.master:
            return halves.whole_master(value, (held or slot).dtype, self._value(storage.master))
        if slot.name == "param" and storage.remainder:
            return halves.join(value, self._bits(storage.remainder))
        return value

    def stores(self, values: Iterable[tuple[str, Term]]) -> dict[str, int]:
        made: dict[str, Term] = {}
        for name, value in values:
            made |= self._store(self.program.slot(name), value)
        if self.storage.stream and any(
            map(self._is_random, map(self.program.slot, self.program.written))
        ):
            made[self.storage.stream] = self._value(self.storage.stream) + 1
        return {name: term.node for name, term in made.items()}

    def _store(self, slot: Slot, value: Term) -> dict[str, Term]:
        name, held, storage = slot.name, self.held.get(slot.name), self.storage
        if held and held.codes:
            pair = codes.encode(value.to(torch.float32), self._noise(name), held.dtype.is_signed)
            return dict(zip((held.codes, held.scales), pair))
        if self._is_random(slot):
            dtype = self.out.slots[name].dtype
            return {name: halves.round_randomly(value.to(torch.float32), dtype, self._noise(name))}
        if name == "param" and storage.master:
            return {name: value, storage.master: value}
        if name == "param" and storage.remainder:
            return dict(zip((name, storage.remainder), halves.split(value)))
        return {name: value}

    def _is_random(self, slot: Slot) -> bool:
        held, storage = self.held.get(slot.name), self.storage
        if held and held.codes:
            return True
        is_half = (held or slot).dtype in HALF_DTYPES and slot.axes is ELEMENTS
        is_state = slot.name.startswith("state") or slot.name == "param"
        is_asked = storage.rounds or (storage.dithers and held is not None and slot.name != "param")
        return bool(storage.stream) and is_half and is_state and is_asked

    def _noise(self, name: str) -> Term:
        if not self.storage.stream:
            return Term(self.out, self.out.constant(-(2**31), torch.int32))
        stream, index = self._value(self.storage.stream), self.random.index(name)
        return noise.dither(stream, index)

    def _value(self, name: str) -> Term:
        return Term(self.out, self.out.load(*self.out.slots[name][:4]))

    def _bits(self, name: str) -> Term:
        return Term(self.out, self.out.node("load", (), torch.int32, name))
