"""Moving lines of a strided tensor to dense scratch memory, and back.

Each function is `void move(strided, dense, length, lines, stride, line_stride)`, with strides in
elements. It is compiled on first use, for one size of item and for a stride of 0, 1 or any.
Short lines of a known `length` get a function of their own, which needs no masks.
"""

from functools import cache

import torch

from truestep.backends.cpu.assembly import LANES, MASK, Assembly, integers
from truestep.backends.cpu.jit import Module
from truestep.program import REDUCTIONS

SHORT = 48  # A line of fewer elements than this is short.

_SIGNATURE = "ptr %strided, ptr %dense, i64 %length, i64 %lines, i64 %stride, i64 %line.stride"


def gather(item_size: int, stride: int, length: int = 0) -> int:
    """It may write up to a vector beyond the end of `dense`."""
    return _function("gather", f"i{8 * item_size}", stride, length)


def scatter(item_size: int, stride: int, reduction: str | None, length: int = 0) -> int:
    """With a `reduction`, it combines float64 items with what is there, in a fixed order."""
    if reduction:
        return _function(reduction, "double", stride, length)
    return _function("scatter", f"i{8 * item_size}", 1 if stride == 1 else 2, 0)


def _function(action: str, item: str, stride: int, length: int) -> int:
    is_short = 0 < length < SHORT and stride < 2
    module = _compiled(action, item, min(stride, 2), length if is_short else 0)
    return module.address("short" if is_short else "move")


@cache
def _compiled(action: str, item: str, stride: int, length: int) -> Module:
    out = _Move(action, item, stride)
    if length:
        out.add_short(length)
    return Module(out.text())


class _Move(Assembly):
    def __init__(self, action: str, item: str, stride: int) -> None:
        super().__init__()
        self.action, self.item, self.stride = action, item, stride
        self.reduction = REDUCTIONS.get(action)
        self.to_one = self.reduction is not None and stride == 0
        width = LANES if stride < 2 else 1
        self.wide = width > 1
        self.line(f'define void @move({_SIGNATURE}) nounwind "min-legal-vector-width"="512" {{')
        self.line("entry:")
        self.emit(f"urem i64 %length, {width}", "%left")
        self.emit("sub i64 %length, %left", "%whole")
        self.emit("icmp ne i64 %left, 0", "%ragged")
        left = self.splat(self.emit("trunc i64 %left to i32"), "i32")
        self.emit(f"icmp slt <{LANES} x i32> {integers(range(LANES))}, {left}", "%mask")
        self._block("line")
        self.emit("phi i64 [0, %entry], [%n.next, %ended]", "%n")
        self.emit(self._at("%strided", self.emit("mul i64 %n, %line.stride")), "%far")
        self.emit(self._at("%dense", self.emit("mul i64 %n, %length")), "%near")
        if action == "gather" and stride == 0:
            self.repeated = self.splat(self.emit(f"load {item}, ptr %far, align 1"), item)
        self._block("head")
        self.emit("phi i64 [0, %line], [%i.next, %body]", "%i")
        if self.reduction and self.to_one:
            self.start = self.constant(self.reduction.start, torch.float64)
            self.emit(f"phi {self.shaped(item)} [{self.start}, %line], [%sum.body, %body]", "%sum")
        self.line(f"br i1 {self.emit('icmp slt i64 %i, %whole')}, label %body, label %rest")
        self.line("body:")
        self._items("body", masked=False)
        self.emit(f"add i64 %i, {width}", "%i.next")
        self.line("br label %head")
        self.line("rest:")
        self.line("br i1 %ragged, label %tail, label %ended")
        self.line("tail:")
        self._items("tail", masked=self.wide)
        self._block("ended")
        if self.reduction and self.to_one:
            lanes = self.emit(f"phi {self.shaped(item)} [%sum, %rest], [%sum.tail, %tail]")
            total = self.fold_lanes(self.reduction.fold, lanes)
            self.wide = False
            self._store(self._combined(self._load("%far"), total), "%far")
        self._end()

    def add_short(self, length: int) -> None:
        """The function for whole lines of `length`. It hands a part of one to `move`."""
        self.wide, item, vector = False, self.item, f"<{length} x {self.item}>"
        self.line(f"define void @short({_SIGNATURE}) nounwind {{")
        self.line("entry:")
        self.line(f"br i1 {self.emit(f'icmp eq i64 %length, {length}')}, label %line, label %part")
        for line in ("part:", f"call void @move({_SIGNATURE})", "ret void", "line:"):
            self.line(line)
        self.emit("phi i64 [0, %entry], [%n.next, %line]", "%n")
        far = self.emit(self._at("%strided", self.emit("mul i64 %n, %line.stride")))
        near = self.emit(self._at("%dense", self.emit(f"mul i64 %n, {length}")))
        if self.action == "gather":
            loaded = self.emit(
                f"load {vector if self.stride else f'<1 x {item}>'}, ptr {far}, align 1"
            )
            if not self.stride:
                first = f"<1 x {item}> {loaded}, <1 x {item}> poison"
                loaded = self.emit(f"shufflevector {first}, <{length} x i32> zeroinitializer")
            self.line(f"store {vector} {loaded}, ptr {near}, align 1")
        elif self.to_one:
            terms = [self._load(self.emit(self._at(near, str(i)))) for i in range(length)]
            while len(terms) > 1:
                terms = [*terms[2:], self._combined(*terms[:2])]
            self._store(self._combined(self._load(far), terms[0]), far)
        elif self.action == "sum":
            old, new = (self.emit(f"load {vector}, ptr {at}, align 1") for at in (far, near))
            self.line(
                f"store {vector} {self.emit(f'fadd {vector} {old}, {new}')}, ptr {far}, align 1"
            )
        else:
            for i in map(str, range(length)):
                at, term = self.emit(self._at(far, i)), self._load(self.emit(self._at(near, i)))
                self._store(self._combined(self._load(at), term), at)
        self._end()

    def _end(self) -> None:
        """Go on to the next line, or return after the last."""
        self.emit("add i64 %n, 1", "%n.next")
        self.line(f"br i1 {self.emit('icmp slt i64 %n.next, %lines')}, label %line, label %exit")
        for line in ("exit:", "ret void", "}"):
            self.line(line)

    def _block(self, name: str) -> None:
        self.line(f"br label %{name}")
        self.line(f"{name}:")

    def _at(self, pointer: str, elements: str) -> str:
        return f"getelementptr {self.item}, ptr {pointer}, i64 {elements}"

    def _items(self, block: str, masked: bool) -> None:
        near = self.emit(self._at("%near", "%i"))
        far = self.emit(self._at("%far", "%i" if self.wide else self.emit("mul i64 %i, %stride")))
        if self.action == "gather":
            self._store(self._load(far, masked) if self.stride else self.repeated, near)
        elif self.action == "scatter":
            self._store(self._load(near), far, masked)
        elif not self.to_one:
            self._store(self._combined(self._load(far, masked), self._load(near)), far, masked)
        else:
            total, kind = self._combined("%sum", self._load(near)), self.shaped(self.item)
            live = "%mask" if masked else "splat (i1 true)"
            self.emit(f"select {MASK} {live}, {kind} {total}, {kind} %sum", f"%sum.{block}")

    def _combined(self, first: str, second: str) -> str:
        assert self.reduction is not None
        return self.apply(self.reduction.fold, [first, second], torch.float64)

    def _load(self, pointer: str, masked: bool = False) -> str:
        return self.load(self.item, pointer, "%mask" if masked else None)

    def _store(self, value: str, pointer: str, masked: bool = False) -> None:
        self.store(self.item, value, pointer, "%mask" if masked else None)
