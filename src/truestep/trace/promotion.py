"""torch's type promotion, and its rounding of operands and results."""

import torch

from truestep.program import held_as
from truestep.trace.values import Graph, Rank, Untraceable, Value

INTEGERS = (torch.int64, torch.int32)


def _category(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else 0 if dtype == torch.bool else 1


def result_type(*operands: Value, floating: bool = False) -> tuple[torch.dtype, Rank]:
    """The dtype and rank of an elementwise result; `floating` for those such as `sqrt`."""
    rank = max([operand.rank for operand in operands])
    category = max([_category(operand.dtype) for operand in operands])
    deciding = [operand for operand in operands if _category(operand.dtype) == category]
    top = max([operand.rank for operand in deciding])
    dtypes = [operand.dtype for operand in deciding if operand.rank == top]
    dtype = dtypes[0]
    for other in dtypes[1:]:
        if other != dtype:
            dtype = torch.promote_types(dtype, other)
    if (category == 2 and top is Rank.NUMBER) or (floating and category < 2):
        dtype = torch.float64 if rank is Rank.NUMBER else torch.get_default_dtype()
    return dtype, rank


def operand(value: Value, dtype: torch.dtype) -> int:
    """The node of `value` as an operation on `dtype` sees it."""
    if value.dtype == dtype:
        return value.node
    if value.rank is Rank.NUMBER and value.graph.device_type != "cpu":
        return value.held(dtype)
    return value.graph.convert(value.node, dtype)


def result(graph: Graph, node: int, dtype: torch.dtype, rank: Rank) -> Value:
    """A computed node, rounded as a tensor of `dtype` holds it."""
    if not dtype.is_floating_point and dtype != torch.bool and dtype not in INTEGERS:
        raise Untraceable(f"it computes in {dtype}")
    if graph.nodes[node].dtype != dtype:
        node = graph.convert(node, dtype)
    return Value(graph, node, dtype, rank)


def arithmetic_type(dtype: torch.dtype) -> torch.dtype:
    """The node dtype for arithmetic on `dtype`: bools count as numbers."""
    return torch.float64 if dtype == torch.bool else held_as(dtype)
