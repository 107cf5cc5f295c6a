"""Inputs that take a program through each of its branches.

Ordinary numbers miss some, such as RAdam's after its fifth step, or that for a norm of 0. So many
small tensors are drawn, with ever stranger numbers, and a few that reach all branches are kept.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from truestep.backends.triton.reference import evaluate
from truestep.program import CELL, CODE_DTYPES, Program
from truestep.program.ir import BLOCK

Inputs = dict[tuple[str, str], Tensor]  # as `reference.evaluate` takes them

SIZE = BLOCK  # the elements of each tensor
_WAYS = 7
_MIXTURES = 200
_CHOOSERS = {"select", "maximum", "minimum", "imax", "imin"}


def draw(generator: torch.Generator, dtype: torch.dtype, *shape: int) -> Tensor:
    """Numbers that are valid as a moment, a decay or a step size, and make a step large."""
    values = torch.rand(shape, generator=generator, dtype=torch.float64) * 0.6 + 0.3
    if dtype == torch.int16:  # As the scale of a block of 8-bit codes, this is a valid one.
        return (values / 128).bfloat16().view(dtype) & ~8
    if dtype in CODE_DTYPES:
        return (values * 130).to(dtype)
    if dtype == torch.bool:
        return values > 0.6
    return (values if dtype.is_floating_point else values * 10).to(dtype)


def cover(program: Program, generator: torch.Generator) -> list[Inputs]:
    """The inputs of a few tensors. Those with finite results are preferred, as they show more."""
    inputs = _candidates(program, generator)
    values = evaluate(program, inputs, SIZE).numbers
    count = _WAYS * len(inputs) + _MIXTURES
    sides = [side.any(1).expand(count) for side in _sides(program, values)]
    if not sides:
        return []
    reached = torch.stack(sides, 1)
    finite = torch.ones(count, dtype=torch.bool)
    for number in _outputs(program):
        finite &= values[number].isfinite().all(1)
    chosen = []
    for allowed in (finite, ~finite):
        while (gains := reached.sum(1) * allowed).any():
            chosen.append(int(gains.argmax()))
            reached = reached & ~reached[chosen[-1]]
    return [{key: value[row : row + 1] for key, value in inputs.items()} for row in chosen]


def _candidates(program: Program, generator: torch.Generator) -> Inputs:
    """First each input alone is strange in each way. Then ever more of them are, at random."""
    shapes = {("argument", name): (torch.float64, 1) for name in program.arguments}
    for slot in program.slots:
        shapes["load", slot.name] = slot.dtype, 1 if slot.axes.is_scalar else SIZE // slot.block
    lines = torch.arange(_WAYS * len(shapes) + _MIXTURES)[:, None]
    mixture = lines - _WAYS * len(shapes)

    def pick(count: int, width: int = 1) -> Tensor:
        return torch.randint(count, (len(lines), width), generator=generator)

    inputs: Inputs = {}
    for k, (key, (dtype, width)) in enumerate(shapes.items()):
        usual = draw(generator, dtype, len(lines), width)
        if key[0] == "load" and program.slot(key[1]).axes is CELL:  # Half the counters are high.
            usual = torch.where(pick(2) == 0, usual, _strange(usual)[0])
        at_random = torch.where(pick(2) == 0, pick(_WAYS), pick(_WAYS, width))
        way = torch.where(mixture < 0, lines % _WAYS, at_random)
        is_strange = (lines // _WAYS == k) | (pick(2 * _MIXTURES) < mixture)
        inputs[key] = torch.where(is_strange, _strange(usual).gather(0, way[None])[0], usual)
    return inputs


def _strange(usual: Tensor) -> Tensor:
    """The `_WAYS` other values that each number may have."""
    if usual.is_floating_point():
        scaled, fixed = [(usual * 40).ceil(), usual / 1000, -usual], [math.inf, math.nan]
    elif usual.dtype in CODE_DTYPES:
        limits = torch.iinfo(usual.dtype)
        scaled, fixed = [usual * 9, usual // 9, -usual], [limits.min, limits.max]
    else:  # a count or a flag
        scaled, fixed = [usual] * 3, [7, 40]
    return torch.stack([*scaled, *(torch.full_like(usual, value) for value in (0, 1, *fixed))])


def _outputs(program: Program) -> list[int]:
    return [*(number for _, number in program.stores), *program.results]


def _sides(program: Program, values: list[Tensor]) -> Iterator[Tensor]:
    """For each side of each choice: where it is taken, and reaches what the program stores."""
    runs = torch.ones((1, 1), dtype=torch.bool)
    if program.skip is not None:
        yield values[program.skip]
        yield (runs := ~values[program.skip])
    matters = dict.fromkeys(_outputs(program), runs)
    for number in reversed(range(len(values))):
        node = program.nodes[number]
        if number not in matters:
            continue
        needs = [matters[number]] * len(node.inputs)
        if node.op in _CHOOSERS:
            first = values[node.inputs[0]]
            taken = first if node.op == "select" else first == values[number]
            needs[-2:] = matters[number] & taken, matters[number] & ~taken
            yield from needs[-2:]
        elif node.op in ("and", "or"):  # Either input alone decides.
            a, b = (values[i] for i in node.inputs)
            yield from (matters[number] & a & ~b, matters[number] & b & ~a)
        for i, need in zip(node.inputs, needs):
            matters[i] = matters[i] | need if i in matters else need
