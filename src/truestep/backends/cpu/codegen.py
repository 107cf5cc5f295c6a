"""A program as LLVM functions, each `void f(int64 *context, int64 *call, void **slots)`.

passN       computes the tensor's scalars, then runs over the chunk in whole turns (`turns.py`),
            then over the rest; with a `pattern`, it does so for each line (`by_line.py`)
totalN      folds that pass's reductions over a tensor's chunks, in their order
finish      stores the tensor's own numbers, such as its step count, and the results
all_passes  all passes and the finish, for a tensor of one chunk
"""

from collections.abc import Collection

import torch

from truestep.backends.cpu.assembly import MEMORY, Assembly
from truestep.backends.cpu.by_line import LineLoop, Pattern
from truestep.backends.cpu.jit import Prefetching
from truestep.backends.cpu.tables import CHUNK, Call, Context, read
from truestep.backends.cpu.turns import TOTALS, Turns
from truestep.program import CELL, REDUCTIONS, Pass, Program, schedule

_STREAMS = 4  # a core reads memory fastest at about this many places at once
_MOST_AHEAD = 512  # elements
_KEEP = 3  # LLVM's locality for data that should stay in every cache

_PARAMETERS = "ptr %context, ptr %call, ptr %slots"


def generate(program: Program, prefetching: Prefetching, pattern: Pattern = ()) -> Assembly:
    out = Assembly()
    passes = schedule(program).passes
    for index, each in enumerate(passes):
        _Function(out, program, each, f"pass{index}").sweep(prefetching, pattern)
        if each.reductions:
            _Function(out, program, each, f"total{index}").total()
    _Function(out, program, schedule(program).finish, "finish").finish()
    out.line(f"define void @all_passes({_PARAMETERS}) nounwind {{")
    for name in [*(f"pass{index}" for index in range(len(passes))), "finish"]:
        out.line(f"call void @{name}({_PARAMETERS})")
    out.line("ret void")
    out.line("}")
    return out


class _Function:
    def __init__(self, out: Assembly, program: Program, work: Pass, name: str) -> None:
        self.out = out
        self.program = program
        self.work = work
        self.scalars: dict[int, str] = {}
        out.wide = False
        out.line(
            f"define void @{name}({_PARAMETERS}) "
            f'nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512" {{'
        )
        out.line("entry:")
        out.line(read("member", "%call", Call.MEMBER))

    def _begin(self) -> None:
        for number in self.work.scalars:
            self.scalars[number] = self._scalar(number)
        skip = "false" if self.program.skip is None else self.scalars[self.program.skip]
        self.out.line(f"br i1 {skip}, label %exit, label %begin")
        self.out.line("begin:")

    def _end(self) -> None:
        for line in ("br label %exit", "exit:", "ret void", "}"):
            self.out.line(line)

    def _pointer(self, name: str, slots: str = "%slots") -> str:
        at = self.out.emit(f"getelementptr ptr, ptr {slots}, i64 {self.program.slot_index[name]}")
        return self.out.emit(f"load ptr, ptr {at}")

    def _entry(self, table: str, entry: str, width: int, field: int) -> str:
        return self.out.emit(
            f"getelementptr [{width} x double], ptr {table}, i64 {entry}, i64 {field}"
        )

    def _total_at(self, line: str, number: int) -> str:
        made = schedule(self.program).reductions
        table = self.out.field("%context", Context.TOTALS, "ptr")
        return self._entry(table, line, len(made), made.index(number))

    def _scalar(self, number: int) -> str:
        out, program = self.out, self.program
        node = program.nodes[number]
        if node.op == "constant":
            return out.constant(float.fromhex(node.attribute), node.dtype)
        if node.op == "load":
            dtype = program.slot(node.attribute).dtype
            return out.load_value(self._pointer(node.attribute), dtype, node.dtype)
        if node.op == "numel":
            return out.convert("sitofp", out.field("%call", Call.WHOLE_SIZE), "i64", "double")
        if node.op == "argument":
            table = out.field("%context", Context.ARGUMENTS, "ptr")
            job = out.field("%call", Call.JOB)
            names = program.arguments
            at = self._entry(table, job, len(names), names.index(node.attribute))
            return out.emit(f"load double, ptr {at}")
        if node.op in REDUCTIONS:
            return out.emit(f"load double, ptr {self._total_at('%member', number)}")
        inputs = [self.scalars[i] for i in node.inputs]
        return out.node(node, inputs, program.nodes[node.inputs[-1]].dtype)

    def finish(self) -> None:
        out, results = self.out, self.program.results
        self._begin()
        for name, number in self.work.stores:
            dtype = self.program.slot(name).dtype
            value = out.narrow(self.scalars[number], dtype, self.program.nodes[number].dtype)
            out.line(f"store {MEMORY[dtype]} {value}, ptr {self._pointer(name)}, align 1")
        for field, number in enumerate(results):
            table = out.field("%context", Context.RESULTS, "ptr")
            at = self._entry(table, "%member", len(results), field)
            out.line(f"store double {self.scalars[number]}, ptr {at}")
        self._end()

    def total(self) -> None:
        out = self.out
        reductions = {n: REDUCTIONS[self.program.nodes[n].op] for n in self.work.reductions}
        first = out.field("%call", Call.START)
        end = out.emit(f"add i64 {first}, {out.field('%call', Call.COUNT)}")
        out.line("br label %head")
        out.line("head:")
        out.emit(f"phi i64 [{first}, %entry], [%next, %head]", "%line")
        for n, reduction in reductions.items():
            start = out.constant(reduction.start, torch.float64)
            out.emit(f"phi double [{start}, %entry], [%total{n}.next, %head]", f"%total{n}")
        for n, reduction in reductions.items():
            part = out.emit(f"load double, ptr {self._total_at('%line', n)}")
            total = out.apply(reduction.fold, [f"%total{n}", part], torch.float64)
            out.emit(f"bitcast double {total} to double", f"%total{n}.next")
            out.line(f"store double {total}, ptr {self._total_at('%member', n)}")
        out.emit("add i64 %line, 1", "%next")
        out.line(f"br i1 {out.emit(f'icmp slt i64 %next, {end}')}, label %head, label %done")
        out.line("done:")
        self._end()

    def sweep(self, prefetching: Prefetching, pattern: Pattern) -> None:
        out, work = self.out, self.work
        turns = self.turns = Turns(out, self.program, work)
        self._begin()
        self._set_up(dict(pattern))
        lines = LineLoop(turns, pattern) if pattern else None
        out.wide = True
        reductions = [reduction for reduction, _ in turns.totals()]
        starts = [out.constant(reduction.start, torch.float64) for reduction in reductions]
        before, first, end, count = "%begin", "0", "%count", len(work.reductions)
        if lines:
            lines.open(
                [
                    f"%carried{k} = phi {TOTALS} [{starts[k]}, %begin], [%lanes{k}, %fold]"
                    for k in range(count)
                ]
            )
            starts[:count] = [f"%carried{k}" for k in range(count)]
            before, first, end = "%line", "%from", "%end"
        out.line("br label %head")
        out.line("head:")
        out.emit(f"phi i64 [{first}, {before}], [%next, %body]", "%visited")
        for k, start in enumerate(starts):
            out.emit(f"phi {TOTALS} [{start}, {before}], [%total{k}.body, %body]", f"%total{k}")
        self._position()
        out.emit(f"add i64 %visited, {turns.length}", "%next")
        out.emit(f"icmp sle i64 %next, {end}", "%whole")
        out.line("br i1 %whole, label %body, label %rest")
        out.line("body:")
        self._prefetch(prefetching)
        turns.write("body", None)
        out.line("br label %head")
        out.line("rest:")
        out.emit(f"sub i64 {end}, %visited", "%left")
        out.emit("icmp sgt i64 %left, 0", "%ragged")
        out.line("br i1 %ragged, label %tail, label %fold")
        out.line("tail:")
        turns.write("tail", "%left")
        out.line("br label %fold")
        out.line("fold:")
        lanes = [
            out.emit(f"phi {TOTALS} [%total{k}, %rest], [%total{k}.tail, %tail]", f"%lanes{k}")
            for k in range(len(reductions))
        ]
        if lines:
            lines.close(lanes[count:])
        for k, (number, reduction) in enumerate(zip(work.reductions, reductions)):
            at = self._total_at(out.field("%call", Call.LINE), number)
            out.line(f"store double {out.fold_lanes(reduction.fold, lanes[k])}, ptr {at}")
        self._end()

    def _set_up(self, broadcast: Collection[str]) -> None:
        """All that does not change within the chunk."""
        out, program, work = self.out, self.program, self.work
        out.line(read("count", "%call", Call.COUNT))
        start = out.field("%call", Call.START)
        names = dict.fromkeys([*work.loads.values(), *(name for name, _ in work.stores)])
        self.ways = _STREAMS // len(names) if 0 < len(names) < _STREAMS and not broadcast else 1
        out.emit(f"icmp eq i64 %count, {CHUNK}", "%full")
        turns, offset = self.turns, self.turns.offset
        turns.bases = {name: offset(name, self._pointer(name), start) for name in names}

        following = out.emit(f"getelementptr i64, ptr %call, i64 {Call.SIZE.value}")
        table = out.field("%context", Context.POINTERS, "ptr")
        member = out.field(following, Call.MEMBER)
        slots = out.emit(f"getelementptr [{len(program.slots)} x ptr], ptr {table}, i64 {member}")
        shift = out.emit(f"sub i64 {out.field(following, Call.START)}, %count")
        self.beyond = {
            name: offset(name, self._pointer(name, slots), shift)
            for name in names
            if program.slot(name).block == 1 and name not in broadcast
        }
        for slot in program.slots:
            if slot.axes is CELL:
                self._touch(self._pointer(slot.name, slots))

        turns.scalars = self.scalars
        turns.spread = {n: self._spread(n) for n in work.broadcast}
        turns.first_place = out.field("%call", Call.PLACE)

    def _spread(self, number: int) -> str:
        """A constant stays one, so that LLVM can put a shift's count in the instruction."""
        node = self.program.nodes[number]
        if node.op == "constant" and node.dtype == torch.int32:
            return f"splat (i32 {self.scalars[number]})"
        return self.out.spread(self.scalars[number], node.dtype)

    def _position(self) -> None:
        """Sets `%at`. A pass over few tensors visits `ways` parts of a full chunk by turns."""
        out, ways, at = self.out, self.ways, "%visited"
        if ways > 1:
            vector = out.emit(f"udiv i64 %visited, {self.turns.length}")
            part, turn = (out.emit(f"{op} i64 {vector}, {ways}") for op in ("urem", "udiv"))
            start = out.emit(f"mul i64 {part}, {CHUNK // ways}")
            at = out.emit(f"add i64 {start}, {out.emit(f'mul i64 {turn}, {self.turns.length}')}")
        out.emit(f"select i1 %full, i64 {at}, i64 %visited", "%at")

    def _touch(self, pointer: str, locality: int = _KEEP) -> None:
        self.out.line(f"call void @llvm.prefetch.p0(ptr {pointer}, i32 0, i32 {locality}, i32 1)")

    def _prefetch(self, prefetching: Prefetching) -> None:
        """Look ahead, and near the end of the chunk into the next one, which may lie anywhere."""
        out = self.out
        lines, locality = prefetching
        element_bytes = sum(self.program.slot(name).dtype.itemsize for name in self.beyond)
        far = lines * 64 // max(element_bytes, 1)
        in_parts, in_order = min(far // self.ways, _MOST_AHEAD), min(far, _MOST_AHEAD)
        distance = out.emit(f"select i1 %full, i64 {in_parts}, i64 {in_order}")
        ahead = out.emit(f"add i64 %at, {distance}")
        inside = out.emit(f"icmp slt i64 {ahead}, %count")
        for name, beyond in self.beyond.items():
            origin = out.emit(f"select i1 {inside}, ptr {self.turns.bases[name]}, ptr {beyond}")
            pointer = self.turns.offset(name, origin, ahead)
            for line in range(0, self.turns.length * self.program.slot(name).dtype.itemsize, 64):
                self._touch(out.emit(f"getelementptr i8, ptr {pointer}, i64 {line}"), locality)
