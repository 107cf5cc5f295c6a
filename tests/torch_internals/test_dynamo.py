import torch

from truestep.torch_internals.dynamo import not_compiled


def test_a_function_stays_out_of_a_compiled_graph():
    inside = not_compiled(lambda: torch.compiler.is_compiling())
    assert torch.compile(lambda x: x + inside(), backend="eager")(torch.zeros(())) == 0
