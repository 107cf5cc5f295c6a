"""Passes that go through a chunk line by line, and so reach rows and columns where they lie.

A line is a run of elements along which each broadcast slot either stays put, as a row's value
does, or is dense, as the columns' values are. The first kind is loaded once for the line, or summed
in registers. A table gives each slot's offset for each line, whatever the tensor's dimensions.
Short lines would spend their time on that, so they pass through scratch memory (`lines.py`).
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

from truestep.backends.batch import Integers
from truestep.backends.batch import Walk as Strides
from truestep.backends.cpu.assembly import LANES
from truestep.backends.cpu.lines import SHORT
from truestep.backends.cpu.tables import Call, Context, Walk, read
from truestep.backends.cpu.turns import Turns
from truestep.program import BLOCK, REDUCTIONS, Program

# The broadcast slots in their order, each with whether it is dense along a line.
Pattern = tuple[tuple[str, bool], ...]


class Lines(NamedTuple):
    pattern: Pattern = ()
    length: int = 0


def lines_of(program: Program, walks: Mapping[int, Strides], size: int) -> Lines:
    """How a tensor with these walks, by slot, can be visited; no pattern if not line by line."""
    broadcast = {slot: walk for slot, walk in sorted(walks.items()) if 0 in walk.strides}
    if not broadcast or not all(
        walk.strides[-1] in (0, 1)
        and (walk.step, walk.first, math.prod(walk.sizes)) == (1, 0, size)
        for walk in broadcast.values()
    ):
        return Lines()
    length = math.gcd(*(walk.sizes[-1] for walk in broadcast.values()))
    is_ragged = length % (BLOCK if program.has_blocks else LANES) != 0
    if not size or (is_ragged and (length < SHORT or program.has_blocks)):
        return Lines()
    slots = program.slots
    return Lines(tuple((slots[i].name, bool(w.strides[-1])) for i, w in broadcast.items()), length)


def offsets(walk: Strides, length: int) -> Integers:
    """Where each line begins."""
    found = np.zeros((), dtype=np.int64)
    for size, stride in zip(walk.sizes[:-1], walk.strides):
        found = np.add.outer(found, np.arange(size) * stride)
    return np.add.outer(found, np.arange(0, walk.sizes[-1], length) * walk.strides[-1]).ravel()


class LineLoop:
    """The loop over a chunk's lines, around the loop over a line's turns.

    Make it in the block `begin`. `open` starts the block `line`, and sets `%from` and `%end`.
    `close` leaves the block `fold`, and starts `done`.
    """

    def __init__(self, turns: Turns, pattern: Pattern) -> None:
        self.turns, self.out = turns, turns.out
        out = turns.out
        out.line(read("walks", "%context", Context.WALKS, "ptr"))
        out.line(read("walks.end", "%call", Call.FIRST_WALK))
        out.line(read("band", "%call", Call.BAND))
        out.line(read("chunk.start", "%call", Call.START))
        self._dense = {name: is_dense for name, is_dense in pattern if name in turns.bases}
        self._tables: dict[str, str] = {}
        self._origins: dict[str, str] = {}
        for number, (name, _) in enumerate(pattern):
            index = out.emit(f"sub i64 %walks.end, {len(pattern) - number}")
            walk = out.emit(f"getelementptr [{Walk.SIZE.value} x i64], ptr %walks, i64 {index}")
            if name in self._dense:
                self._tables[name] = out.field(walk, Walk.OFFSETS, "ptr")
                self._origins[name] = self._origin(name, walk)
        self._length = out.field(walk, Walk.LENGTH)
        out.emit(f"udiv i64 %chunk.start, {self._length}", "%first.line")
        along = out.emit(f"urem i64 %chunk.start, {self._length}")
        out.emit(f"sub i64 0, {along}", "%first.start")
        turns.line_sums = [name for name, _ in turns.work.stores if not self._dense.get(name, True)]
        turns.combined = {name for name, is_dense in self._dense.items() if is_dense}

    def _origin(self, name: str, walk: str) -> str:
        """The slot's address, or that of this band's copy of it."""
        out, index = self.out, self.turns.program.slot_index[name]
        own = out.emit(f"load ptr, ptr {out.emit(f'getelementptr ptr, ptr %slots, i64 {index}')}")
        copies = out.field(walk, Walk.COPIES, "ptr")
        skipped = out.emit(f"mul i64 %band, {out.field(walk, Walk.COPY_BYTES)}")
        copy = out.emit(f"getelementptr i8, ptr {copies}, i64 {skipped}")
        return out.emit(
            f"select i1 {out.emit(f'icmp eq ptr {copies}, null')}, ptr {own}, ptr {copy}"
        )

    def open(self, carried: list[str]) -> None:
        """`carried` are the phi nodes of the values that go on from one line to the next."""
        out, turns = self.out, self.turns
        out.line("br label %line")
        out.line("line:")
        for phi in carried:
            out.line(phi)
        out.emit("phi i64 [0, %begin], [%end, %fold]", "%from")
        out.emit("phi i64 [%first.line, %begin], [%nth.next, %fold]", "%nth")
        out.emit("phi i64 [%first.start, %begin], [%line.end, %fold]", "%line.start")
        out.emit(f"add i64 %line.start, {self._length}", "%line.end")
        out.emit("call i64 @llvm.smin.i64(i64 %line.end, i64 %count)", "%end")
        for name, is_dense in self._dense.items():
            at = out.emit(f"getelementptr i64, ptr {self._tables[name]}, i64 %nth")
            offset = out.emit(f"load i64, ptr {at}")
            offset = out.emit(f"sub i64 {offset}, %line.start") if is_dense else offset
            turns.bases[name] = turns.offset(name, self._origins[name], offset)
        for number, name in turns.work.loads.items():
            if not self._dense.get(name, True):
                dtype, held = turns.program.slot(name).dtype, turns.program.nodes[number].dtype
                out.wide = False
                value = out.load_value(turns.bases[name], dtype, held)
                turns.spread[number] = out.spread(value, held)
        out.wide = True

    def close(self, sums: list[str]) -> None:
        """`sums` are the lanes of this line's part of each of `turns.line_sums`."""
        out, turns = self.out, self.turns
        for name, lanes in zip(turns.line_sums, sums):
            op = REDUCTIONS[turns.program.slot(name).reduction or ""].fold
            part, pointer = out.fold_lanes(op, lanes), turns.bases[name]
            out.wide = False
            total = out.apply(op, [out.load("double", pointer), part], torch.float64)
            out.store("double", total, pointer)
        out.emit("add i64 %nth, 1", "%nth.next")
        out.line(f"br i1 {out.emit('icmp slt i64 %end, %count')}, label %line, label %done")
        out.line("done:")
