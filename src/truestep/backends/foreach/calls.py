"""A pass as calls of torch's functions.

Tracing takes `lerp`, `addcmul` and the like apart into the IR's operations. This puts them together
again, so that each is one trip through memory. A compound call rounds just as its parts do.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch

from truestep.program import REDUCTIONS, Node, Pass, Program

# The operations that are a torch function with an in-place and a foreach form, by its name.
_UNARY = "neg abs sqrt floor ceil trunc exp expm1 log log1p log2 log10 sin cos tanh atan erf"
_RENAMED = {"rint": "round", "maximum": "clamp_min", "minimum": "clamp_max"}
_BINARY = ("add", "sub", "mul", "div", "maximum", "minimum")
FUNCTIONS = {op: _RENAMED.get(op, op) for op in (*_UNARY.split(), "rint", *_BINARY)}
COMMUTATIVE = frozenset({"add", "mul", "clamp_min", "clamp_max"})


class Call(NamedTuple):
    """`result = function(*operands, number)`, where all three are nodes.

    The operands are tensors. The number is a Python number: the second argument of a binary
    function, the weight of `lerp`, the `value` of `addcmul` and `addcdiv`, or else `alpha`.
    Without a function, the node `result` is computed as the IR defines it.
    """

    result: int
    function: str | None
    operands: tuple[int, ...]
    number: int | None = None
    in_place: bool = False  # whether it overwrites its first operand


class Calls(NamedTuple):
    program: Program  # with the scalars that the calls need besides the program's own
    calls: tuple[Call, ...]
    loads: dict[int, str]
    stores: tuple[tuple[str, int], ...]
    accumulations: dict[str, str]  # the reduction by which a value goes into its slot, if any


def lower(
    program: Program,
    work: Pass,
    numbers: frozenset[int],
    conditions: Mapping[int, bool],
    broadcasts: bool,
) -> Calls:
    """The calls, all out of place.

    The host knows the scalars in `numbers`, and the `conditions`, which hold for every tensor. With
    `broadcasts`, a 0-d operand costs nothing, and so may stand in where a function wants a tensor.
    """
    return _Lowering(program, work, numbers, conditions, broadcasts).finish()


class _Lowering:
    def __init__(
        self,
        program: Program,
        work: Pass,
        numbers: frozenset[int],
        conditions: Mapping[int, bool],
        broadcasts: bool,
    ) -> None:
        self.program, self.work, self.broadcasts = program, work, broadcasts
        self.numbers = set(numbers)
        self.elements = set(work.elements)
        self.nodes = nodes = list(program.nodes)
        self.lerps = {n: found for n in work.elements if (found := self._lerp(n))}

        chosen: dict[int, int] = {}  # the branch that a select takes
        for n in (*work.elements, *work.reductions):
            inputs = () if n in work.loads else self.lerps.get(n, nodes[n].inputs)
            inputs = tuple(chosen.get(i, i) for i in inputs)
            op = "load" if n in work.loads else "lerp" if n in self.lerps else nodes[n].op
            nodes[n] = nodes[n]._replace(op=op, inputs=inputs)
            if op == "select" and inputs[0] in conditions:
                branch = inputs[1] if conditions[inputs[0]] else inputs[2]
                if branch in self.elements:
                    chosen[n] = branch
        stores = {name: chosen.get(n, n) for name, n in work.stores}
        self.accumulations: dict[str, str] = {}
        for name, n in stores.items():
            if reduction := program.slot(name).reduction:
                self.accumulations[name], stores[name] = self._terms(reduction, n)
        self.stores = tuple(stores.items())

        self.uses = Counter([*(n for _, n in self.stores), *work.reductions])
        for n in sorted((*work.elements, *work.reductions), reverse=True):
            if self.uses[n]:
                self.uses.update(set(nodes[n].inputs))

    def finish(self) -> Calls:
        work = self.work
        wanted = {*(n for _, n in self.stores), *work.reductions}
        calls = []
        for n in sorted((*work.elements, *work.reductions), reverse=True):
            if n in wanted and n not in work.loads:
                calls.append(self._call(n))
                wanted.update(calls[-1].operands)
        loads = {n: name for n, name in work.loads.items() if n in wanted}
        program = replace(self.program, nodes=tuple(self.nodes))
        return Calls(program, tuple(reversed(calls)), loads, self.stores, self.accumulations)

    def _terms(self, op: str, n: int) -> tuple[str, int]:
        """Leave it to torch's reduction to square its terms and to widen them."""
        match self._of(n, "cast"), self._of(n, "mul"):
            case (narrow,), _ if self.nodes[narrow].dtype == torch.float32:
                return self._terms(op, narrow)
            case _, (a, b) if op == "sum" and a == b:
                return self._terms("sum_squares", a)
        return op, n

    def _call(self, n: int) -> Call:
        op, inputs, dtype, _ = self.nodes[n]
        if op == "bitcast":
            return Call(n, "view", inputs)
        if op in REDUCTIONS or not dtype.is_floating_point:
            return Call(n, None, inputs)
        if compound := self._compound(n):
            return compound
        if op not in FUNCTIONS:
            return Call(n, None, inputs)
        if FUNCTIONS[op] in COMMUTATIVE and inputs[0] not in self.elements:
            inputs = inputs[::-1]
        if len(inputs) == 2 and inputs[1] in self.numbers:
            return Call(n, FUNCTIONS[op], inputs[:1], inputs[1])
        return Call(n, FUNCTIONS[op], inputs)

    def _compound(self, n: int) -> Call | None:
        match self.nodes[n][:2]:
            case "lerp", (start, end, weight):
                if weight in self.numbers:
                    return Call(n, "lerp", (start, end), weight)
                return Call(n, "lerp", (start, end, weight))
            case "fma", (a, b, base):
                return self._multiply_add(n, a, b, base)
            case "add", (a, b):
                return self._add_quotient(n, a, b, False) or self._add_quotient(n, b, a, False)
            case "sub", (a, b):
                return self._sign(n, a, b) or self._add_quotient(n, a, b, True)
            case "div", (a, b) if self._is(a, 1.0):
                root = self._inner(b, "sqrt")
                return Call(n, "rsqrt", root) if root else Call(n, "reciprocal", (b,))
            case "mul", (a, b) if self.broadcasts and a != b and {a, b} <= self.elements:
                for x, y in ((a, b), (b, a)):
                    if scaled := self._scaled(x):  # Adding -0 changes no number.
                        nothing = self._constant(-0.0, n)
                        return Call(n, "addcmul", (nothing, scaled[0], y), scaled[1])
        return None

    def _multiply_add(self, n: int, a: int, b: int, base: int) -> Call:
        for x, y in ((a, b), (b, a)):
            if x in self.numbers:
                return Call(n, "add", (base, y), x)
        for x, y in ((a, b), (b, a)):
            if x != y and x != base and (scaled := self._scaled(x)):
                return Call(n, "addcmul", (base, scaled[0], y), scaled[1])
        return Call(n, "addcmul", (base, a, b))

    def _add_quotient(self, n: int, base: int, term: int, negated: bool) -> Call | None:
        """`addcdiv`, which rounds its product and its quotient before it adds them."""
        if base not in self.elements or base == term:
            return None
        quotient = self._inner(term, "div")
        if quotient and set(quotient) <= self.elements:
            above, below = quotient
            above, factor = (above != below and self._scaled(above)) or (above, None)
        elif self.broadcasts and (scaled := self._scaled(term)):
            (above, factor), below = scaled, self._constant(1.0, n)
        else:
            return None
        if negated:
            factor = self._constant(-1.0, n) if factor is None else self._negated(factor)
        return Call(n, "addcdiv", (base, above, below), factor)

    def _sign(self, n: int, above: int, below: int) -> Call | None:
        """`(0 < x) - (x < 0)`."""
        tests = [
            (cast := self._inner(i, "cast")) and self._of(cast[0], "lt") for i in (above, below)
        ]
        match tests:
            case [(zero, x), other] if other == (x, zero) and self._is(zero, 0.0):
                if self.nodes[x].dtype == self.nodes[n].dtype:
                    return Call(n, "sign", (x,))
        return None

    def _lerp(self, n: int) -> tuple[int, int, int] | None:
        """The start, end and weight, if this is how `trace` writes `lerp`."""
        match self._of(n, "fma"):
            case (slope, gap, base):
                match self._of(slope, "select"), self._of(gap, "sub"), self._of(base, "select"):
                    case (near, weight, beyond), (end, start), ends if ends == (near, start, end):
                        size, half = self._of(near, "lt") or (near, near)
                        same, one = self._of(beyond, "sub") or (beyond, beyond)
                        if (
                            self._of(size, "abs") == (weight,) == (same,)
                            and self._is(half, 0.5)
                            and self._is(one, 1.0)
                        ):
                            return start, end, weight
        return None

    def _of(self, n: int, op: str) -> tuple[int, ...] | None:
        """A node's inputs, if this pass computes it by `op`."""
        node = self.nodes[n]
        return node.inputs if node.op == op and n not in self.work.loads else None

    def _inner(self, n: int, op: str) -> tuple[int, ...] | None:
        """The same, for elements that only one node needs."""
        return self._of(n, op) if n in self.elements and self.uses[n] == 1 else None

    def _scaled(self, n: int) -> tuple[int, int] | None:
        """The tensor and the number, if it is their product and only one node needs it."""
        if product := self._inner(n, "mul"):
            for tensor, number in (product, product[::-1]):
                if number in self.numbers:
                    return tensor, number
        return None

    def _is(self, n: int, value: float) -> bool:
        node = self.nodes[n]
        if node.op == "cast" and node.dtype.is_floating_point:
            return self._is(node.inputs[0], value)
        return node.op == "constant" and node.attribute == value.hex()

    def _constant(self, value: float, like: int) -> int:
        return self._add(Node("constant", (), self.nodes[like].dtype, value.hex()))

    def _negated(self, n: int) -> int:
        return self._add(Node("neg", (n,), self.nodes[n].dtype))

    def _add(self, node: Node) -> int:
        self.nodes.append(node)
        return len(self.nodes) - 1
