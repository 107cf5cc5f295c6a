"""The rules that every program obeys. Back ends rely on them, for they work on raw pointers."""

from collections.abc import Iterator
from functools import lru_cache

import torch

from truestep.errors import TruestepError
from truestep.program.axes import ELEMENTS, SHARED
from truestep.program.builder import needed
from truestep.program.ir import BLOCK, CODE_DTYPES, HALF_DTYPES, Node, Program, Slot, compute_dtype
from truestep.program.operations import OPERATIONS, REDUCTIONS


class InvalidProgram(TruestepError):
    """A program breaks a rule of the IR."""


@lru_cache(maxsize=1024)
def verify(program: Program) -> None:
    for problem in _problems(program):
        raise InvalidProgram(f"truestep made an invalid program: {problem}.\n{program}")


def _problems(program: Program) -> Iterator[str]:
    for number, node in enumerate(program.nodes):
        if not all(0 <= i < number for i in node.inputs):
            yield f"v{number} reads a later node"
        if node.op == "load" and node.attribute not in program.slot_index:
            yield f"v{number} loads a slot that is not declared"
    try:
        axes = program.axes
    except ValueError as error:
        yield str(error).rstrip(".")
    if any(node.op == "call" for node in program.nodes) and (
        program.results
        or any(node.op == "fold" for node in program.nodes)
        or any(program.slot(name).axes is SHARED for name in program.written)
    ):
        yield "it has a call, so it runs on a few parameters at a time and can share nothing"
    if len(program.dimension_counts) > 1:
        yield "its values are for parameters of different dimensions"
    for number, node in enumerate(program.nodes):
        if not _has_right_types(program, node):
            yield f"v{number} has a wrong dtype, or an input of one"
        if not _has_right_axes(program, node):
            yield f"v{number} cannot take an input over {axes[node.inputs[0]]}"
    for name, number in program.stores:
        slot = program.slot(name)
        if not _holds(slot, program.nodes[number].dtype):
            yield f"{name} is given a value of another dtype"
        if not slot.axes.covers(axes[number]):
            yield f"{name} is over {slot.axes}, but is given a value over {axes[number]}"
        if slot.block > 1 and not (program.by_block[number] or axes[number].is_scalar):
            yield f"{name} is given a value that varies within a block"
    for slot in program.slots:
        if slot.block != 1 and (slot.block != BLOCK or slot.axes is not ELEMENTS):
            yield f"{slot.name} is not over blocks of {BLOCK} elements"
    for number in program.results:
        if not axes[number].is_scalar or program.nodes[number].dtype != torch.float64:
            yield f"the result v{number} is not one float64"
    if (skip := program.skip) is not None and (
        not axes[skip].is_scalar or program.nodes[skip].dtype != torch.bool
    ):
        yield "what it skips on is not one bool"
    elif skip is not None:
        folds = [n for n, node in enumerate(program.nodes) if node.op == "fold"]
        if any(program.nodes[n].op in REDUCTIONS for n in needed(program.nodes, [skip], folds)):
            yield "it skips on a reduction"
        if axes[skip] is not SHARED and any(
            program.slot(s).axes is SHARED for s in program.written
        ):
            yield "it stores a shared slot, but skips for each parameter"


def _holds(slot: Slot, dtype: torch.dtype) -> bool:
    is_code = slot.dtype in CODE_DTYPES and dtype == torch.int32
    return is_code or dtype == compute_dtype(slot.dtype)


def _has_right_types(program: Program, node: Node) -> bool:
    given = [program.nodes[i].dtype for i in node.inputs]
    if node.op in OPERATIONS:
        if node.op == "select" and given.pop(0) != torch.bool:
            return False
        if node.op != "select" and OPERATIONS[node.op].integer != (given[-1] == torch.int32):
            return False
        made = torch.bool if OPERATIONS[node.op].predicate else given[-1]
        return len(set(given)) == 1 and node.dtype == made
    if node.op == "load":
        return _holds(program.slot(node.attribute), node.dtype)
    if node.op == "bitcast":
        return {*given, node.dtype} == {torch.float32, torch.int32}
    if node.op in ("place", "block_max"):
        return {*given, node.dtype} == {torch.int32}
    if node.op == "round":
        return given == [node.dtype] == [torch.float32] and node.attribute in HALF_DTYPES
    if node.op == "fold":
        return given == [node.dtype] == [torch.float64]
    if node.op in ("argument", "numel", *REDUCTIONS):
        return node.dtype == torch.float64
    return True


def _has_right_axes(program: Program, node: Node) -> bool:
    source = program.axes[node.inputs[0]] if node.inputs else SHARED
    if node.op in REDUCTIONS:
        over, to = node.span
        is_smaller = to is not over and to is not SHARED and over.covers(to)
        return is_smaller and over.covers(source)
    if node.op == "call":
        are_arguments = all(program.nodes[i].op == "argument" for i in node.inputs[1:])
        return are_arguments and ELEMENTS.covers(source)
    if node.op == "sample":
        return ELEMENTS.covers(source)
    return source.is_scalar or node.op != "fold"
