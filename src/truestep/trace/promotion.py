"""torch's type promotion, and its rounding of operands and results."""

import torch

from truestep.program import compute_dtype
from truestep.trace.values import Graph, Priority, Untraceable, Value

INTEGERS = (torch.int64, torch.int32)


def category(dtype: torch.dtype) -> int:
    """0 for bool, 1 for integers and 2 for floats. A higher category wins in promotion."""
    return 2 if dtype.is_floating_point else 0 if dtype == torch.bool else 1


def result_type(*operands: Value, floating: bool = False) -> tuple[torch.dtype, Priority]:
    """The dtype and priority of an elementwise result; `floating` for those such as `sqrt`."""
    priority = max([operand.priority for operand in operands])
    highest = max([category(operand.dtype) for operand in operands])
    deciding = [operand for operand in operands if category(operand.dtype) == highest]
    top = max([operand.priority for operand in deciding])
    dtypes = [operand.dtype for operand in deciding if operand.priority == top]
    dtype = dtypes[0]
    for other in dtypes[1:]:
        if other != dtype:
            dtype = torch.promote_types(dtype, other)
    if (highest == 2 and top is Priority.NUMBER) or (floating and highest < 2):
        dtype = torch.float64 if priority is Priority.NUMBER else torch.get_default_dtype()
    return dtype, priority


def operand(value: Value, dtype: torch.dtype) -> int:
    """The node of `value` as an operation on `dtype` sees it."""
    if value.dtype == dtype:
        return value.node
    if value.priority is Priority.NUMBER and value.graph.device_type != "cpu":
        return value.held(dtype)
    return value.graph.convert(value.node, dtype)


def result(graph: Graph, node: int, dtype: torch.dtype, priority: Priority) -> Value:
    """A computed node, rounded as a tensor of `dtype` holds it."""
    if not dtype.is_floating_point and dtype != torch.bool and dtype not in INTEGERS:
        raise Untraceable(f"it computes in {dtype}")
    if graph.nodes[node].dtype != dtype:
        node = graph.convert(node, dtype)
    return Value(graph, node, dtype, priority)


def arithmetic_type(dtype: torch.dtype) -> torch.dtype:
    """The node dtype for arithmetic on `dtype`: bools count as numbers."""
    return torch.float64 if dtype == torch.bool else compute_dtype(dtype)
