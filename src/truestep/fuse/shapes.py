"""Which of its parameter's dimensions a tensor lies along, where the step shows only its sizes.

Most tensors have all of the parameter's elements in their order, or one element. They need no
more than their sizes, and their `dims` are None. Any other has a traced shape, as in
`trace/shapes.py`. That of a result follows from the operands', but that of a tensor from the state
or from `torch.zeros(n)` has to be guessed: beside a square matrix, a vector may be a row statistic
or a column's. Any guess under which the step can be recorded gives the right numbers, and a wrong
one ends in a `Clash`, after which the recording starts over with the next.
"""

import math
from collections.abc import Hashable, Iterable
from itertools import islice, product

from truestep.fuse.structure import Shape
from truestep.trace import Dims, Every, ParameterShape
from truestep.trace.shapes import merged, sample_in

Guess = tuple[Hashable, Shape]  # which tensor, and its sizes

_MOST_TRIES = 64  # in one step, for one shape of parameter
_MOST_COMBINATIONS = 4096


def is_in_order(dims: Dims, parameter: Shape) -> bool:
    """Whether a tensor has each of the parameter's elements, in their order."""
    if 0 in parameter:  # where the number of elements says nothing of the dimensions
        return dims == ParameterShape(parameter).own()
    long = [d for d, size in enumerate(parameter) if size != 1]
    return sample_in(dims) is None and [d for d in merged(dims) if parameter[d] != 1] == long


def dims_in_order(sizes: Shape, parameter: Shape, shape: ParameterShape) -> Dims:
    """The traced shape of a tensor without `dims`. `Untraceable` if it splits a dimension."""
    if math.prod(sizes) == 1:
        return ((),) * len(sizes)
    if sizes == parameter:
        return shape.own()
    return shape.viewed(shape.own(), (-1,) if len(sizes) == 1 else sizes)


class Guesses:
    """Serves one optimizer. It only saves time: a step that runs out of guesses starts afresh."""

    def __init__(self) -> None:
        self.version = 0  # rises whenever a guess changes
        self.steps: set[int] = set()  # each `k` of a `flatten()[::k]` that the step has taken
        self._chosen: dict[Shape, dict[Guess, Dims]] = {}
        # The sets of guesses that do not hold together: found in this step, and in earlier ones.
        self._wrong: dict[Shape, list[dict[Guess, Dims]]] = {}
        self._were_wrong: dict[Shape, list[dict[Guess, Dims]]] = {}

    def begin_step(self) -> None:
        self._were_wrong |= self._wrong
        self._wrong = {}

    def dims(self, parameter: Shape, guess: Guess) -> Dims | None:
        """None if no dimensions of the parameter give these sizes."""
        chosen = self._chosen.setdefault(parameter, {})
        if guess not in chosen:
            if not (candidates := self._candidates(parameter, guess)):
                return None
            chosen[guess] = candidates[0]
        return chosen[guess]

    def revise(self, parameter: Shape, guesses: Iterable[Guess]) -> bool:
        """These guesses have clashed. False if there are no others to try."""
        chosen = self._chosen.setdefault(parameter, {})
        clash = {guess: dims for guess in guesses if (dims := self.dims(parameter, guess))}
        wrong = self._wrong.setdefault(parameter, [])
        if not clash or len(wrong) == _MOST_TRIES:
            return False
        wrong.append(clash)
        for known in ([*wrong, *self._were_wrong.get(parameter, ())], wrong):
            if better := self._avoiding(parameter, known):
                chosen |= better
                self.version += 1
                return True
        return False

    def _avoiding(self, parameter: Shape, wrong: list[dict[Guess, Dims]]) -> dict[Guess, Dims]:
        guesses = sorted({guess for clash in wrong for guess in clash}, key=repr)
        combinations = product(*[self._candidates(parameter, guess) for guess in guesses])
        for combination in islice(combinations, _MOST_COMBINATIONS):
            trial = dict(zip(guesses, combination))
            if not any(clash.items() <= trial.items() for clash in wrong):
                return trial
        return {}

    def _candidates(self, parameter: Shape, guess: Guess) -> list[Dims]:
        shape, sizes = ParameterShape(parameter), guess[1]
        samples: list[Dims] = [(Every(step),) for step in sorted(self.steps)]
        found: dict[object, Dims] = {}
        for dims in (*shape.candidates(sizes), *samples):
            if shape.sizes_of(dims) == sizes:
                # Those that differ only in dimensions of size 1 stand or fall together.
                long = [
                    d if isinstance(d, Every) else [i for i in d if parameter[i] != 1] for d in dims
                ]
                found.setdefault(repr(long), dims)
        return list(found.values())
