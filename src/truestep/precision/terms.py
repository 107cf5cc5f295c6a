"""Nodes with Python's operators, so that arithmetic on bits reads as formulas."""

from collections.abc import Callable
from typing import Union

import torch

from truestep.program import Builder

Operand = Union["Term", float]


def _binary(
    real: str, integer: str, reflected: bool = False
) -> Callable[["Term", Operand], "Term"]:
    def method(self: "Term", other: Operand) -> "Term":
        op = integer if self.dtype == torch.int32 else real
        return self.like(other).apply(op, self) if reflected else self.apply(op, other)

    return method


class Term:
    """A node of a builder. A number that meets it takes its dtype, and `>>` shifts zeros in."""

    def __init__(self, builder: Builder, node: int) -> None:
        self.builder, self.node = builder, node
        self.dtype = builder.nodes[node].dtype

    def like(self, value: Operand) -> "Term":
        if isinstance(value, Term):
            return value
        if self.dtype == torch.int32:
            value = (int(value) + 2**31) % 2**32 - 2**31
        return Term(self.builder, self.builder.constant(value, self.dtype))

    def apply(self, op: str, *others: Operand) -> "Term":
        inputs = [self.like(other).node for other in others]
        return Term(self.builder, self.builder.apply(op, self.node, *inputs))

    def where(self, condition: "Term", other: Operand) -> "Term":
        """`other` where the condition holds, and else this."""
        return condition.apply("select", self.like(other), self)

    def to(self, dtype: torch.dtype) -> "Term":
        return self if dtype == self.dtype else self._derived("cast", dtype)

    def bits(self) -> "Term":
        return self._derived("bitcast", torch.int32)

    def as_float(self) -> "Term":
        return self._derived("bitcast", torch.float32)

    def block_max(self) -> "Term":
        return self._derived("block_max", torch.int32)

    def is_nan(self) -> "Term":
        return self.apply("ne", self)

    def _derived(self, op: str, dtype: torch.dtype) -> "Term":
        return Term(self.builder, self.builder.node(op, (self.node,), dtype))

    __add__, __mul__ = _binary("add", "iadd"), _binary("mul", "imul")
    __sub__, __rsub__ = _binary("sub", "isub"), _binary("sub", "isub", reflected=True)
    __truediv__, __rtruediv__ = _binary("div", ""), _binary("div", "", reflected=True)
    __and__, __or__, __xor__ = _binary("and", "iand"), _binary("or", "ior"), _binary("xor", "ixor")
    __lshift__, __rshift__ = _binary("", "shl"), _binary("", "shr")
    __lt__, equals = _binary("lt", "ilt"), _binary("eq", "ieq")
    max, min = _binary("maximum", "imax"), _binary("minimum", "imin")
