"""LLVM instructions for the IR's nodes, on one number or on a vector of them."""

import struct
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from truestep.backends.cpu.jit import vector_function
from truestep.backends.cpu.tables import read
from truestep.program import CODE_DTYPES, OPERATIONS, Node, compute_dtype

# Lanes of a vector on every processor, so that reductions have one order. LLVM splits it as needed.
LANES = 16
MASK = f"<{LANES} x i1>"

_VALUES = {torch.float32: "float", torch.float64: "double", torch.bool: "i1", torch.int32: "i32"}
MEMORY = {
    torch.float32: "float",
    torch.float64: "double",
    torch.bfloat16: "i16",
    torch.float16: "half",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.int16: "i16",
    torch.int8: "i8",
    torch.uint8: "i8",
    torch.bool: "i8",
}
_TO_FLOAT = {
    torch.bool: "uitofp",
    torch.int32: "sitofp",
    torch.float32: "fpext",
    torch.float64: "fptrunc",
}
_SUFFIXES = {"float": "f32", "double": "f64", "half": "f16"}


def integers(numbers: Iterable[int]) -> str:
    """A constant vector of int32, such as the order of a shuffle, without its type."""
    return f"<{', '.join(f'i32 {number}' for number in numbers)}>"


class Assembly:
    """The text of a module. `wide` says whether the next instructions work on vectors."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.declarations: dict[str, str] = {}
        self.library: set[str] = set()
        self.wide = False
        self._count = 0

    def text(self) -> str:
        return "\n".join([*self.declarations.values(), *self.lines, ""])

    def line(self, text: str) -> None:
        self.lines.append(text if text.endswith((":", "{", "}")) else f"  {text}")

    def emit(self, instruction: str, name: str | None = None) -> str:
        name = name or self.fresh()
        self.line(f"{name} = {instruction}")
        return name

    def fresh(self) -> str:
        self._count += 1
        return f"%t{self._count}"

    def shaped(self, scalar: str) -> str:
        return f"<{LANES} x {scalar}>" if self.wide else scalar

    def type(self, dtype: torch.dtype) -> str:
        return self.shaped(_VALUES[dtype])

    def suffix(self, scalar: str) -> str:
        return (f"v{LANES}" if self.wide else "") + _SUFFIXES.get(scalar, scalar)

    def literal(self, scalar: str, text: object) -> str:
        return f"splat ({scalar} {text})" if self.wide else str(text)

    def constant(self, value: float, dtype: torch.dtype) -> str:
        if dtype == torch.bool:
            return self.literal("i1", "true" if value else "false")
        if dtype == torch.int32:
            return self.literal("i32", int(value))
        if dtype == torch.float32:
            with np.errstate(over="ignore"):
                value = float(np.float32(value))
        return self.literal(_VALUES[dtype], "0x" + struct.pack(">d", value).hex().upper())

    def splat(self, value: str, scalar: str) -> str:
        vector = f"<{LANES} x {scalar}>"
        first = self.emit(f"insertelement {vector} poison, {scalar} {value}, i64 0")
        return self.emit(
            f"shufflevector {vector} {first}, {vector} poison, <{LANES} x i32> zeroinitializer"
        )

    def spread(self, value: str, dtype: torch.dtype) -> str:
        return self.splat(value, _VALUES[dtype])

    def field(self, table: str, index: int, kind: str = "i64") -> str:
        """A word of one of the tables that `tables.py` lays out."""
        name = self.fresh()
        self.line(read(name[1:], table, index, kind))
        return name

    def load_value(self, pointer: str, dtype: torch.dtype, held: torch.dtype) -> str:
        """From memory of `dtype`, as a node of the dtype `held` holds it."""
        return self.widen(self.load(MEMORY[dtype], pointer), dtype, held)

    def load(self, memory: str, pointer: str, mask: str | None = None) -> str:
        kind, bits = self.shaped(memory), self.shaped("i1")
        if mask is None:
            return self.emit(f"load {kind}, ptr {pointer}, align 1")
        masked = f"@llvm.masked.load.{self.suffix(memory)}.p0"
        self.declarations[masked] = f"declare {kind} {masked}(ptr, i32, {bits}, {kind})"
        operands = f"ptr {pointer}, i32 1, {bits} {mask}, {kind} zeroinitializer"
        return self.emit(f"call {kind} {masked}({operands})")

    def store(self, memory: str, value: str, pointer: str, mask: str | None = None) -> None:
        kind, bits = self.shaped(memory), self.shaped("i1")
        if mask is None:
            # Else LLVM makes a masked store of a choice of the old value, which is slow on Zen.
            self.line(f"store volatile {kind} {value}, ptr {pointer}, align 1")
            return
        masked = f"@llvm.masked.store.{self.suffix(memory)}.p0"
        self.declarations[masked] = f"declare void {masked}({kind}, ptr, i32, {bits})"
        self.line(f"call void {masked}({kind} {value}, ptr {pointer}, i32 1, {bits} {mask})")

    def fold_lanes(self, op: str, vector: str) -> str:
        """A vector of float64 as one number, in a fixed tree."""
        self.wide = True
        kind, half = self.type(torch.float64), LANES // 2
        while half:
            order = integers(lane ^ half for lane in range(LANES))
            other = self.emit(
                f"shufflevector {kind} {vector}, {kind} poison, <{LANES} x i32> {order}"
            )
            vector = self.apply(op, [vector, other], torch.float64)
            half //= 2
        return self.emit(f"extractelement {kind} {vector}, i64 0")

    def node(self, node: Node, inputs: Sequence[str], source: torch.dtype) -> str:
        """An elementwise node, whose last input has the dtype `source`."""
        if node.op == "cast":
            return self.cast(inputs[0], source, node.dtype)
        if node.op == "bitcast":
            return self.convert("bitcast", inputs[0], _VALUES[source], _VALUES[node.dtype])
        if node.op == "round":
            return self.widen(self.narrow(inputs[0], node.attribute), node.attribute)
        return self.apply(node.op, inputs, source)

    def apply(self, op: str, inputs: Sequence[str], dtype: torch.dtype) -> str:
        template = OPERATIONS[op].llvm
        if template.startswith("@"):
            return self._call_library(template[1:], inputs, dtype)
        if op in ("imax", "imin") and not self.wide:  # LLVM would make a branch of it, on data
            first, second = inputs
            is_first = self.integer("icmp sgt" if op == "imax" else "icmp slt", first, second)
            choice = f"select i1 {is_first}, i32 {first}, i32 {second}"
            return self.emit(f"{choice}, !unpredictable !{{}}")
        name = self.fresh()
        *before, last = template.format(
            *inputs,
            t=self.type(dtype),
            s=self.suffix(_VALUES[dtype]),
            b=self.shaped("i1"),
            i=self.shaped("i32"),
            v=name,
        ).split("\n")
        for line in before:
            self.line(line)
        return self.emit(last, name)

    def _call_library(self, name: str, inputs: Sequence[str], dtype: torch.dtype) -> str:
        scalar, vector = _VALUES[dtype], self.type(dtype)
        found = vector_function(name, dtype.itemsize) if self.wide else None
        name, lanes = found or (name + "f" * (dtype == torch.float32), 1)
        kind = f"<{lanes} x {scalar}>" if found else scalar
        self.library.add(name)
        self.declarations[name] = f"declare {kind} @{name}({', '.join([kind] * len(inputs))})"

        def call(values: Sequence[str]) -> str:
            return self.emit(f"call {kind} @{name}({', '.join(f'{kind} {v}' for v in values)})")

        if not self.wide:
            return call(inputs)
        extract, insert = (
            "extractelement {v} {x}, i64 {at}",
            "insertelement {v} {x}, {k} {y}, i64 {at}",
        )
        if found:
            extract = "call {k} @llvm.vector.extract.{p}.{w}({v} {x}, i64 {at})"
            insert = "call {v} @llvm.vector.insert.{w}.{p}({v} {x}, {k} {y}, i64 {at})"
        types = dict(v=vector, k=kind, w=self.suffix(scalar), p=f"v{lanes}{_SUFFIXES[scalar]}")
        result = "poison"
        for at in range(0, LANES, lanes):
            part = call([self.emit(extract.format(x=value, at=at, **types)) for value in inputs])
            result = self.emit(insert.format(x=result, y=part, at=at, **types))
        return result

    def cast(self, value: str, source: torch.dtype, target: torch.dtype) -> str:
        if source == target:
            return value
        if target == torch.bool:
            return self.emit(f"fcmp une {self.type(source)} {value}, zeroinitializer")
        if target == torch.int32:
            how = "zext" if source == torch.bool else "fptosi"
        else:
            how = _TO_FLOAT[source]
        return self.emit(f"{how} {self.type(source)} {value} to {self.type(target)}")

    def integer(self, op: str, value: str, other: int | str, scalar: str = "i32") -> str:
        right = other if isinstance(other, str) else self.literal(scalar, other)
        return self.emit(f"{op} {self.shaped(scalar)} {value}, {right}")

    def convert(self, how: str, value: str, source: str, target: str) -> str:
        return self.emit(f"{how} {self.shaped(source)} {value} to {self.shaped(target)}")

    def widen(self, stored: str, dtype: torch.dtype, node: torch.dtype | None = None) -> str:
        """A value as memory of `dtype` holds it, as a node of the dtype `node` holds it."""
        node = node or compute_dtype(dtype)
        memory, held = MEMORY[dtype], _VALUES[node]
        if dtype in CODE_DTYPES:
            word = self.convert("sext" if dtype.is_signed else "zext", stored, memory, "i32")
            return self.cast(word, torch.int32, node)
        if dtype == torch.bfloat16:
            bits = self.integer("shl", self.convert("zext", stored, "i16", "i32"), 16)
            return self.convert("bitcast", bits, "i32", "float")
        if dtype == torch.bool:
            return self.integer("icmp ne", stored, 0, "i8")
        if memory == held:
            return stored
        return self.convert("fpext" if dtype.is_floating_point else "sitofp", stored, memory, held)

    def narrow(self, value: str, dtype: torch.dtype, node: torch.dtype | None = None) -> str:
        """The inverse of `widen`. It rounds to nearest, ties to even."""
        node = node or compute_dtype(dtype)
        memory, held = MEMORY[dtype], _VALUES[node]
        if dtype in CODE_DTYPES:
            return self.convert("trunc", self.cast(value, node, torch.int32), "i32", memory)
        if dtype == torch.bfloat16:
            # Not the processor's own conversion, which flushes denormals.
            bits = self.convert("bitcast", value, "float", "i32")
            odd = self.integer("and", self.integer("lshr", bits, 16), 1)
            rounded = self.integer("add", self.integer("add", bits, 0x7FFF), odd)
            is_nan = self.emit(f"fcmp uno {self.shaped('float')} {value}, zeroinitializer")
            words = self.shaped("i32")
            nan = self.literal("i32", 0x7FC00000)
            kept = self.emit(
                f"select {self.shaped('i1')} {is_nan}, {words} {nan}, {words} {rounded}"
            )
            return self.convert("trunc", self.integer("lshr", kept, 16), "i32", "i16")
        if memory == held:
            return value
        how = "zext" if dtype == torch.bool else "fptrunc" if dtype.is_floating_point else "fptosi"
        return self.convert(how, value, held, memory)

    def high_half(self, value: str) -> str:
        """The bfloat16 that a float32 is known to be."""
        bits = self.convert("bitcast", value, "float", "i32")
        return self.convert("trunc", self.integer("lshr", bits, 16), "i32", "i16")
