"""The lowerings, as a built-in rule meets them. `tests/fuse/test_calls.py` has the values."""

import pytest
import torch

from truestep.program import OPERATIONS
from truestep.trace import LOWERINGS, Graph, Untraceable


@pytest.mark.parametrize("name", ["sum", "mean", "amax", "max", "var", "std"])
def test_a_dimension_is_never_taken_for_another_argument(name):
    with pytest.raises(Untraceable):
        getattr(Graph().tensor("x", torch.float32), name)(0)


def test_a_row_of_the_operations_table_is_enough_for_its_torch_function():
    named = [name for name, row in OPERATIONS.items() if row.torch is getattr(torch, name, None)]
    assert "erf" in named and LOWERINGS.keys() >= set(named)
