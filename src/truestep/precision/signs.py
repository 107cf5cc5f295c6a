"""Which values of a program cannot be negative, given its hyperparameters."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping

import torch

from truestep.program import REDUCTIONS, Program
from truestep.program.evaluate import Scalars

SAME = ("cast", "round")
_NEVER_NEGATIVE = ("abs", "sqrt", "exp", "sum_squares", "numel")
_KEEPS_SIGN = (*SAME, "add", "minimum", "sum", "max", "min", "fold", "sample", "log1p", "tanh")


class Signs:
    """It computes the scalars that are *known*: those that no element goes into.

    With `guesses`, a scalar in a tensor, such as a step count, is taken to be 1. Without, it is not
    known, so that what is found holds at every step that has these `arguments`.
    """

    def __init__(self, program: Program, arguments: Mapping[str, float], guesses: bool) -> None:
        self._nodes = nodes = program.nodes
        self._stores = dict(program.stores)
        unknown = (*REDUCTIONS, "fold", *(() if guesses else ("load", "numel")))
        self.is_known: list[bool] = []
        for node, axes in zip(nodes, program.axes):
            has_known_inputs = all(self.is_known[i] for i in node.inputs)
            self.is_known.append(axes.is_scalar and node.op not in unknown and has_known_inputs)

        def leaf(number: int) -> float:
            node = nodes[number]
            return arguments.get(node.attribute, 1.0) if node.op == "argument" else 1.0

        self._scalars = Scalars(program, torch.device("cpu"), leaf)

    def value(self, number: int) -> float:
        """Of a known scalar."""
        return float(self._scalars[number])

    def bare(self, number: int, through: Collection[str] = SAME) -> int:
        """The node before any casts and roundings."""
        while self._nodes[number].op in through:
            number = self._nodes[number].inputs[0]
        return number

    def non_negative_state(self, state: Iterable[str], given: set[str]) -> set[str]:
        """The largest set of slots that stay non-negative if all of them were, as `given` do."""
        assumed = {name for name in state if name in self._stores} | given
        while True:
            signs = self.non_negative_nodes(assumed)
            kept = {name for name in assumed if name in given or self._stores[name] in signs}
            if kept == assumed:
                return kept
            assumed = kept

    def non_negative_nodes(self, state: set[str], given: Iterable[int] = ()) -> set[int]:
        """Those that follow from these non-negative slots and nodes."""
        found = set(given)

        def is_product(factors: Iterable[int]) -> bool:
            counts = Counter(self._factors(factors))
            return all(factor in found or count % 2 == 0 for factor, count in counts.items())

        for number, (op, inputs, dtype, attribute) in enumerate(self._nodes):
            if self.is_known[number]:
                holds = not self.value(number) < 0
            elif op == "load":
                holds = attribute in state
            elif op in ("mul", "div"):
                holds = is_product(inputs)
            elif op == "fma" and (ends := self._interpolated(number)):
                holds = found.issuperset(ends)
            elif op == "fma":
                holds = is_product(inputs[:2]) and inputs[2] in found
            elif op == "pow":
                is_even = self.is_known[inputs[1]] and not self.value(inputs[1]) % 2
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
        for number in map(self.bare, numbers):
            is_product = self._nodes[number].op in ("mul", "div") and not self.is_known[number]
            found += self._factors(self._nodes[number].inputs) if is_product else [number]
        return found

    def _interpolated(self, number: int) -> tuple[int, ...]:
        """The two ends, if a multiply-add is what `lerp` makes, and gives a point between them.

        That is `slope * (end - start) + (start if is_near_start else end)`.
        """
        slope, difference, nearer = self._nodes[number].inputs
        if (self._nodes[difference].op, self._nodes[nearer].op) != ("sub", "select"):
            return ()
        is_near_start, start, end = self._nodes[nearer].inputs
        is_known = self.is_known[slope] and self.is_known[is_near_start]
        if self._nodes[difference].inputs != (end, start) or not is_known:
            return ()
        inwards = self.value(slope) if self.value(is_near_start) else -self.value(slope)
        return (start, end) if 0 <= inwards <= 1 else ()
