"""What a program shows about each tensor of the state, which decides how it may be stored."""

import enum
import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import permutations
from typing import NamedTuple

import torch

from truestep.program import ELEMENTS, REDUCTIONS, Program
from truestep.program.builder import needed
from truestep.program.evaluate import Scalars


class Role(enum.Enum):
    """From `UNCHANGED` on, the value is why the state is not made narrower."""

    SIGNED = "signed"
    NON_NEGATIVE = "non-negative"  # if it was before the step
    ROOTED = "under a square root"  # and so non-negative, or the step gives NaN anyway
    UNCHANGED = "the step does not change it"
    WEIGHTS = "it follows the weights, whose small changes it would lose"
    SOURCE = "the step computes the weights from the state alone"
    DIVISOR = "the step divides by it, and it may have either sign"
    CANCELS = "the step takes the root of a difference, which rounding could make negative"
    SAMPLED = "the step reads a sample of it"
    FACTORED = "it is smaller than the parameter"
    MOVED = "the step moves it to another place in the state"
    UNTRACED = "the rule is no program, so nothing shows what it holds"

    @property
    def may_narrow(self) -> bool:
        return self in (Role.SIGNED, Role.NON_NEGATIVE, Role.ROOTED)


_SAME = ("cast", "round")
_SUMS = ("add", "sub", "fma")
_SMALL = 1e-3
_NEVER_NEGATIVE = ("abs", "sqrt", "exp", "sum_squares", "numel")
_KEEPS_SIGN = (*_SAME, "add", "minimum", "sum", "max", "min", "fold", "sample", "log1p", "tanh")
_RAMPS = (*_SAME, "add", "mul", "div", "select")


def roles(
    program: Program, state: Collection[str], arguments: Mapping[str, float]
) -> dict[str, Role]:
    """The role of each of those slots that the program has. `arguments` give the scalars' signs."""
    return _Reader(program, state, arguments).roles()


def roundings_into(
    program: Program, slots: Iterable[str], arguments: Mapping[str, float]
) -> frozenset[int]:
    """The `round` nodes on the way to these slots, but for those of the weights."""
    stores = dict(program.stores)
    weights = _Reader(program, (), arguments).weights
    used = needed(program.nodes, [stores[name] for name in slots if name in stores], weights)
    return frozenset(n for n in used if program.nodes[n].op == "round" and n not in weights)


class _Term(NamedTuple):
    """A multiple of a node. The node -1 stands for any product of two values with elements."""

    node: int
    factor: float = 1.0
    is_scaled: bool = False


class _Reader:
    def __init__(
        self, program: Program, state: Collection[str], arguments: Mapping[str, float]
    ) -> None:
        self.program, self.nodes = program, program.nodes
        self.state = [slot.name for slot in program.slots if slot.name in state]
        self.stores = dict(program.stores)
        self.loads = {n.attribute: i for i, n in enumerate(self.nodes) if n.op == "load"}
        self.is_scalar = [axes.is_scalar for axes in program.axes]

        def leaf(number: int) -> float:  # a counter is taken to be 1
            node = self.nodes[number]
            return arguments.get(node.attribute, 1.0) if node.op == "argument" else 1.0

        self.scalars = Scalars(program, torch.device("cpu"), leaf)
        self.weights = self._weights()

    def roles(self) -> dict[str, Role]:
        rooted = self._ramps_into(n.inputs[0] for i, n in enumerate(self.nodes) if self._is_root(i))
        divisors = self._ramps_into(n.inputs[1] for n in self.nodes if n.op == "div")
        samples = [n.inputs[0] for n in self.nodes if n.op == "sample"]
        reductions = [i for i, node in enumerate(self.nodes) if node.op in REDUCTIONS]
        sampled = set(needed(self.nodes, samples, reductions))
        compared, is_rebuilt = self._compared_with_weights(), self._rebuilds_weights()
        own = {
            name: {
                self._bare(n)
                for n in (self.loads.get(name), self.stores.get(name))
                if n is not None
            }
            for name in self.state
        }
        non_negative = self._non_negative_state({name for name in own if own[name] & rooted})
        cancelling = self._in_rooted_differences(set().union(*own.values()), non_negative)

        def role(name: str) -> Role:
            if self.program.slot(name).axes is not ELEMENTS:
                return Role.FACTORED
            if own[name] & (self.weights | compared):
                return Role.WEIGHTS
            if is_rebuilt:
                return Role.SOURCE
            if self.loads.get(name) in sampled:
                return Role.SAMPLED
            if name not in self.stores or self.is_scalar[self.stores[name]]:
                return Role.UNCHANGED
            if own[name] & cancelling:
                return Role.CANCELS
            if own[name] & rooted:
                return Role.ROOTED
            if name in non_negative:
                return Role.NON_NEGATIVE
            return Role.DIVISOR if own[name] & divisors else Role.SIGNED

        return {name: role(name) for name in self.state}

    def _bare(self, number: int, through: Collection[str] = _SAME) -> int:
        while self.nodes[number].op in through:
            number = self.nodes[number].inputs[0]
        return number

    # The weights.

    def _weights(self) -> set[int]:
        """The nodes that are the weights, perhaps decayed, moved or mixed with an average.

        A gradient plus a small multiple of the weights, as L2 decay makes it, is not among them.
        """
        found: set[int] = set()
        for number, (op, inputs, _, attribute) in enumerate(self.nodes):
            if self.is_scalar[number]:
                continue
            if op in _SUMS:
                terms = self._terms(number)
                shares = [abs(term.factor) for term in terms if term.node in found]
                is_mixed = bool(shares) and all(term.is_scaled for term in terms)
                is_weights = is_mixed or any(not share < 0.5 for share in shares)
            elif op == "select":
                is_weights = not found.isdisjoint(inputs[1:])
            elif op == "load":
                is_weights = attribute == "param"
            else:
                is_weights = self._term(number).node in found
            if is_weights:
                found.add(number)
        return found

    def _rebuilds_weights(self) -> bool:
        """Whether the old weights reach the new ones only through the state, if at all."""
        if "param" not in self.stores or self.stores["param"] in self.weights:
            return False
        state = {self.stores[name] for name in self.state if name in self.stores}
        return self.loads.get("param") not in needed(self.nodes, [self.stores["param"]], state)

    def _terms(self, number: int) -> list[_Term]:
        """What a sum adds up, without scalars."""
        op, inputs, *_ = self.nodes[number]
        if op == "fma":
            terms = [self._product(inputs[:2]), self._term(inputs[2])]
        else:
            first, second = map(self._term, inputs)
            terms = [first, second._replace(factor=-second.factor) if op == "sub" else second]
        return [term for term in terms if term.node < 0 or not self.is_scalar[term.node]]

    def _term(self, number: int) -> _Term:
        number = self._bare(number)
        op, inputs, *_ = self.nodes[number]
        varying = [i for i in inputs if not self.is_scalar[i]]
        if op == "neg" and varying:
            return (term := self._term(inputs[0]))._replace(factor=-term.factor)
        if op == "div" and varying == [inputs[0]]:
            term = self._term(inputs[0])
            return _Term(term.node, term.factor / (self._number(inputs[1]) or math.nan), True)
        return self._product(inputs) if op == "mul" and len(varying) == 1 else _Term(number)

    def _product(self, factors: Sequence[int]) -> _Term:
        scalar, other = sorted(factors, key=self.is_scalar.__getitem__, reverse=True)
        if not self.is_scalar[scalar]:
            return _Term(-1, 1.0, True)
        term = self._term(other)
        return _Term(term.node, term.factor * self._number(scalar), True)

    def _number(self, scalar: int) -> float:
        """One that comes from the data is taken for a small one, such as a step size."""
        return float(self.scalars[scalar]) if self._is_known(scalar) else _SMALL

    def _compared_with_weights(self) -> set[int]:
        """The nodes that are subtracted from the weights or averaged with them.

        What is subtracted to give the new weights is an update, and no copy of them.
        """
        found: set[int] = set()
        new_weights = self._bare(self.stores["param"]) if "param" in self.stores else None
        for number, node in enumerate(self.nodes):
            if node.op not in _SUMS or self.is_scalar[number]:
                continue
            is_update = number == new_weights and self._bare(node.inputs[0]) in self.weights
            if node.op == "sub" and not is_update:
                first, second = (self._bare(i, (*_SAME, "sample")) for i in node.inputs)
                found |= {a for a, b in ((first, second), (second, first)) if b in self.weights}
            for own, other in permutations(self._terms(number), 2):
                is_average = 0 < own.factor < 1 and abs(own.factor + other.factor - 1) < 1e-6
                found |= {own.node} if is_average and other.node in self.weights else set()
        return found

    # Signs.

    def _is_root(self, number: int) -> bool:
        op, inputs, *_ = self.nodes[number]
        if op == "pow" and self._is_known(inputs[1]):
            return bool(self.scalars[inputs[1]] % 1)
        return op == "sqrt"

    def _ramps_into(
        self, roots: Iterable[int], ops: Collection[str] = _RAMPS, ends: Collection[int] = ()
    ) -> set[int]:
        """The nodes that these are made of by scaling, or by adding a scalar."""
        found, pending = set(), list(roots)
        while pending:
            number = pending.pop()
            op, inputs, *_ = self.nodes[number]
            varying = [i for i in inputs[op == "select" :] if not self.is_scalar[i]]
            is_positive = all(map(self._is_positive, set(inputs[op == "select" :]) - set(varying)))
            is_ramp = op in ops and len(varying) == 1 and number not in ends
            if number not in found and is_ramp and is_positive:
                pending += varying
            found.add(number)
        return found

    def _in_rooted_differences(self, state: set[int], non_negative: set[str]) -> set[int]:
        """The nodes of the `state` in such as `sqrt(mean_square - mean**2)`, clamped or not."""
        stores = {self._bare(self.stores[name]) for name in non_negative if name in self.stores}
        signs = self._non_negative_nodes(non_negative, stores)
        ends = state | {i for i, node in enumerate(self.nodes) if node.op in REDUCTIONS}
        roots = (node.inputs[0] for i, node in enumerate(self.nodes) if self._is_root(i))
        differences = [
            number
            for number in self._ramps_into(roots, (*_RAMPS, "maximum", "abs"), ends) - ends - signs
            if self.nodes[number].op in _SUMS and len(self._terms(number)) > 1
        ]
        return state.intersection(needed(self.nodes, differences, ends))

    def _is_known(self, number: int) -> bool:
        """Whether it is a scalar that no element goes into."""
        used = needed(self.nodes, [number]) if self.is_scalar[number] else [number]
        return all(
            self.is_scalar[n] and self.nodes[n].op not in (*REDUCTIONS, "fold") for n in used
        )

    def _is_positive(self, number: int) -> bool:
        return not self._is_known(number) or not self.scalars[number] < 0

    def _non_negative_state(self, rooted: set[str]) -> set[str]:
        """The largest set of slots that stay non-negative if all of them were."""
        assumed = {name for name in self.state if name in self.stores} | rooted
        while True:
            signs = self._non_negative_nodes(assumed)
            kept = {name for name in assumed if name in rooted or self.stores[name] in signs}
            if kept == assumed:
                return kept
            assumed = kept

    def _non_negative_nodes(self, state: set[str], known: Iterable[int] = ()) -> set[int]:
        found = set(known)

        def is_product(factors: Iterable[int]) -> bool:
            counts = Counter(self._factors(factors))
            return all(factor in found or count % 2 == 0 for factor, count in counts.items())

        for number, (op, inputs, dtype, attribute) in enumerate(self.nodes):
            if self._is_known(number):
                holds = self._is_positive(number)
            elif op == "load":
                holds = attribute in state
            elif op in ("mul", "div"):
                holds = is_product(inputs)
            elif op == "fma":
                ends = self._interpolated(number)
                holds = (
                    found.issuperset(ends)
                    if ends
                    else is_product(inputs[:2]) and inputs[2] in found
                )
            elif op == "pow":
                is_even = self._is_known(inputs[1]) and not self.scalars[inputs[1]] % 2
                holds = inputs[0] in found or is_even
            elif op == "maximum":
                holds = not found.isdisjoint(inputs)
            elif op == "select":
                holds = found.issuperset(inputs[1:])
            else:
                holds = op in _KEEPS_SIGN and found.issuperset(inputs)
            if holds or op in _NEVER_NEGATIVE or dtype == torch.bool:
                found.add(number)
        return found

    def _factors(self, numbers: Iterable[int]) -> list[int]:
        found: list[int] = []
        for number in map(self._bare, numbers):
            is_product = self.nodes[number].op in ("mul", "div") and not self._is_known(number)
            found += self._factors(self.nodes[number].inputs) if is_product else [number]
        return found

    def _interpolated(self, number: int) -> tuple[int, ...]:
        """The two ends, if a multiply-add is what `lerp` makes: a point between them."""
        slope, difference, nearer = self.nodes[number].inputs
        ends = self.nodes[difference].inputs if self.nodes[difference].op == "sub" else ()
        is_lerp = self.nodes[nearer].op == "select" and self.nodes[nearer].inputs[:0:-1] == ends
        is_between = is_lerp and self._is_known(slope) and abs(self.scalars[slope]) <= 0.5
        return ends if is_between else ()
