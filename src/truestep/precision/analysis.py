"""What a program shows about each tensor of the state, which decides how it may be stored."""

import enum
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import permutations
from typing import NamedTuple

from truestep.precision.signs import SAME, Signs
from truestep.program import ELEMENTS, REDUCTIONS, Program
from truestep.program.builder import needed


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
    UNSURE = "nothing shows that it stays non-negative"
    SAMPLED = "the step reads a sample of it"
    FACTORED = "it is smaller than the parameter"
    MOVED = "the step moves it to another place in the state"
    UNTRACED = "the rule is no program, so nothing shows what it holds"

    @property
    def may_narrow(self) -> bool:
        return self in (Role.SIGNED, Role.NON_NEGATIVE, Role.ROOTED)


_SUMS = ("add", "sub", "fma")
_SMALL = 1e-3
_REMEMBERED = 256  # sets of arguments, of which each parameter group has its own
_SCALINGS = (*SAME, "add", "mul", "div")
_RAMPS = (*_SCALINGS, "select")


class Roles:
    """The role of each of the `state` slots that a program has.

    State may be non-negative only for some values of the arguments, so those are looked at again
    whenever they change.
    """

    def __init__(
        self, program: Program, state: Collection[str], arguments: Mapping[str, float]
    ) -> None:
        self._reader = reader = _Reader(program, state, arguments)
        self._arguments, self._first = dict(arguments), reader.roles()
        has_claims = Role.NON_NEGATIVE in self._first.values()
        self._claims = reader.surely_non_negative(arguments) if has_claims else set()
        stores = [reader.stores[name] for name in self._claims - reader.rooted]
        nodes = map(program.nodes.__getitem__, needed(program.nodes, stores))
        self._watched = [n.attribute for n in nodes if n.op == "argument"]
        self._recent: dict[tuple[float, ...], dict[str, Role]] = {}

    def at(self, arguments: Mapping[str, float]) -> dict[str, Role]:
        if not self._watched:
            return self._first
        values = tuple([arguments.get(name, 1.0) for name in self._watched])
        if values not in self._recent:
            if len(self._recent) >= _REMEMBERED:
                self._recent.clear()
            reader, now = self._reader, self._arguments | dict(zip(self._watched, values))
            holds = reader.surely_non_negative(now) >= self._claims
            self._recent[values] = (
                self._first if holds else _Reader(reader.program, reader.state, now).roles()
            )
        return self._recent[values]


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
        self.arguments, self.signs = arguments, Signs(program, arguments, guesses=True)
        self._bare = self.signs.bare
        self.weights = self._weights()

    @cached_property
    def own(self) -> dict[str, set[int]]:
        """The nodes of each slot's old and new value."""
        ends = {name: (self.loads.get(name), self.stores.get(name)) for name in self.state}
        return {name: {self._bare(n) for n in ends[name] if n is not None} for name in ends}

    def roles(self) -> dict[str, Role]:
        divisors = self._ramps_into(n.inputs[1] for n in self.nodes if n.op == "div")
        samples = [n.inputs[0] for n in self.nodes if n.op == "sample"]
        reductions = [i for i, node in enumerate(self.nodes) if node.op in REDUCTIONS]
        sampled = set(needed(self.nodes, samples, reductions))
        compared, is_rebuilt = self._compared_with_weights(), self._rebuilds_weights()
        own, under_roots = self.own, self._ramps_into(self._radicands())
        maybe_rooted = {name for name in own if own[name] & under_roots}
        non_negative = self.signs.non_negative_state(self.state, maybe_rooted)
        surely = self.surely_non_negative(self.arguments)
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
            if name in self.rooted:
                return Role.ROOTED
            if name in non_negative:
                return Role.NON_NEGATIVE if name in surely else Role.UNSURE
            return Role.DIVISOR if own[name] & divisors else Role.SIGNED

        return {name: role(name) for name in self.state}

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
        return self.signs.value(scalar) if self.signs.is_known[scalar] else _SMALL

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
                first, second = (self._bare(i, (*SAME, "sample")) for i in node.inputs)
                found |= {a for a, b in ((first, second), (second, first)) if b in self.weights}
            for own, other in permutations(self._terms(number), 2):
                is_average = 0 < own.factor < 1 and abs(own.factor + other.factor - 1) < 1e-6
                found |= {own.node} if is_average and other.node in self.weights else set()
        return found

    # Signs.

    @cached_property
    def rooted(self) -> set[str]:
        """The slots in which a negative value would make the step's own square root NaN."""
        shifts = {
            number
            for number, (op, inputs, *_) in enumerate(self.nodes)
            if op == "add" and any(self.is_scalar[i] and self._number(i) > _SMALL for i in inputs)
        }
        ramps = self._ramps_into(self._radicands(), _SCALINGS, shifts)
        return {name for name, own in self.own.items() if own & ramps}

    def surely_non_negative(self, arguments: Mapping[str, float]) -> set[str]:
        signs = Signs(self.program, arguments, guesses=False)
        return signs.non_negative_state(self.state, self.rooted)

    def _radicands(self) -> list[int]:
        """The nodes that are under a square root, or have another fractional power."""
        signs = self.signs
        return [
            inputs[0]
            for op, inputs, *_ in self.nodes
            if op == "sqrt"
            or (op == "pow" and signs.is_known[inputs[1]] and signs.value(inputs[1]) % 1)
        ]

    def _ramps_into(
        self, roots: Iterable[int], ops: Collection[str] = _RAMPS, ends: Collection[int] = ()
    ) -> set[int]:
        """The nodes that these are made of by scaling, or by adding a scalar."""
        found, pending = set(), list(roots)
        while pending:
            number = pending.pop()
            op, inputs, *_ = self.nodes[number]
            operands = inputs[1:] if op == "select" else inputs
            varying = [i for i in operands if not self.is_scalar[i]]
            is_positive = not any(self._number(i) < 0 for i in set(operands) - set(varying))
            is_ramp = op in ops and len(varying) == 1 and number not in ends
            if number not in found and is_ramp and is_positive:
                pending += varying
            found.add(number)
        return found

    def _in_rooted_differences(self, state: set[int], non_negative: set[str]) -> set[int]:
        """The nodes of the `state` in such as `sqrt(mean_square - mean**2)`, clamped or not."""
        stores = {self._bare(self.stores[name]) for name in non_negative if name in self.stores}
        signs = self.signs.non_negative_nodes(non_negative, stores)
        ends = state | {i for i, node in enumerate(self.nodes) if node.op in REDUCTIONS}
        ramps = self._ramps_into(self._radicands(), (*_RAMPS, "maximum", "abs"), ends)
        differences = [
            number
            for number in ramps - ends - signs
            if self.nodes[number].op in _SUMS and len(self._terms(number)) > 1
        ]
        return state.intersection(needed(self.nodes, differences, ends))
