"""Nodes and slots as Triton expressions. The node `n` is the variable `vn`."""

import math

import torch

from truestep.program import CODE_DTYPES, OPERATIONS, Node, Program

MEMORY = {
    torch.float32: "tl.float32",
    torch.float64: "tl.float64",
    torch.bfloat16: "tl.uint16",
    torch.float16: "tl.float16",
    torch.int64: "tl.int64",
    torch.int32: "tl.int32",
    torch.int16: "tl.int16",
    torch.int8: "tl.int8",
    torch.uint8: "tl.uint8",
    torch.bool: "tl.int8",
}


def computed(program: Program, node: Node, lanes: int) -> str:
    """A constant or an elementwise node."""
    if node.op == "constant":
        return constant(float.fromhex(node.attribute), node.dtype, lanes)
    inputs = [f"v{i}" for i in node.inputs]
    if node.op == "cast":
        return cast(inputs[0], program.nodes[node.inputs[0]].dtype, node.dtype)
    if node.op == "bitcast":
        return f"{inputs[0]}.to({MEMORY[node.dtype]}, bitcast=True)"
    if node.op == "round":
        return widen(narrow(inputs[0], node.dtype, node.attribute), node.attribute, node.dtype)
    return OPERATIONS[node.op].triton.format(*inputs)


def constant(value: float, dtype: torch.dtype, lanes: int) -> str:
    if dtype == torch.bool:
        return f"tl.full([{lanes}], {int(bool(value))}, tl.int1)"
    held = torch.tensor(value, dtype=torch.float64, device="cpu").to(dtype)
    value = held.item()
    if math.isfinite(value) and repr(value) != "-0.0":
        return f"tl.full([{lanes}], {value!r}, {MEMORY[dtype]})"
    integer = torch.int32 if dtype == torch.float32 else torch.int64
    bits = f"tl.full([{lanes}], {held.view(integer).item()}, {MEMORY[integer]})"
    return f"{bits}.to({MEMORY[dtype]}, bitcast=True)  # {value!r}"


def cast(value: str, source: torch.dtype, target: torch.dtype) -> str:
    if source == target:
        return value
    return f"({value} != 0)" if target == torch.bool else f"{value}.to({MEMORY[target]})"


def widen(stored: str, memory: torch.dtype, held: torch.dtype) -> str:
    """A value as memory holds it, as a node holds it."""
    if memory == torch.bfloat16:
        return f"from_bfloat16({stored})"
    return f"({stored} != 0)" if memory == torch.bool else cast(stored, memory, held)


def narrow(value: str, held: torch.dtype, memory: torch.dtype) -> str:
    """The inverse of `widen`."""
    if memory == torch.bfloat16:
        return f"to_bfloat16({value})"
    if memory in CODE_DTYPES:
        return cast(cast(value, held, torch.int32), torch.int32, memory)
    return f"{value}.to(tl.int8)" if memory == torch.bool else cast(value, held, memory)
