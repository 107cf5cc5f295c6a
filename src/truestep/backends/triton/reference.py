"""A flat program by its definition, on the CPU: what the self-test expects of the kernels."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from truestep.program import REDUCTIONS, Node, Program
from truestep.program.evaluate import compute, fold
from truestep.program.ir import BLOCK


class Values(NamedTuple):
    """For each node, a matrix with a line for each tensor, and one column or one for each element.

    A value is `unspecified` where it comes from the bits of a NaN, which differ among processors.
    """

    numbers: list[Tensor]
    unspecified: list[Tensor]


def evaluate(program: Program, inputs: Mapping[tuple[str, str], Tensor], size: int) -> Values:
    """`inputs` has such a matrix for each ("load", slot) and ("argument", name)."""
    found = Values([], [])
    for node in program.nodes:
        given = [found.numbers[i] for i in node.inputs]
        doubt = torch.zeros((1, 1), dtype=torch.bool)
        for i in node.inputs:
            doubt = doubt | found.unspecified[i]
        if node.op in ("load", "argument"):
            value = inputs[node.op, node.attribute]
        elif node.op in REDUCTIONS:
            value, doubt = _reduce(node.op, given[0].expand(-1, size)), doubt.any(1, keepdim=True)
        elif node.op == "block_max":
            value, doubt = (_block_max(x.expand(-1, size)) for x in (given[0], doubt))
        else:
            value = _elementwise(node, given, size)
        if given and given[0].is_floating_point() and node.dtype == torch.int32:
            doubt = doubt | (given[0].isnan() if node.op == "bitcast" else ~given[0].isfinite())
        found.numbers.append(value.to(node.dtype))
        found.unspecified.append(doubt)
    return found


def _elementwise(node: Node, given: list[Tensor], size: int) -> Tensor:
    if node.op in ("constant", "numel"):
        number = size if node.op == "numel" else float.fromhex(node.attribute)
        return torch.tensor([[number]], dtype=torch.float64)
    if node.op == "place":
        return torch.arange(size)[None]
    if node.op in ("sqrt", "fma"):  # In float32, torch's are not correctly rounded on every CPU.
        given = [x.double() for x in given]
    return compute(node, given)


def _reduce(op: str, terms: Tensor) -> Tensor:
    terms = terms.double() ** (2 if REDUCTIONS[op].squares else 1)
    start = terms.new_full((len(terms), 1), REDUCTIONS[op].start)
    return fold(op, torch.cat([terms, start], 1))[:, None]


def _block_max(terms: Tensor) -> Tensor:
    block = (torch.arange(terms.shape[1]) // BLOCK).expand_as(terms)
    return terms.scatter_reduce(1, block, terms, "amax", include_self=False).gather(1, block)
