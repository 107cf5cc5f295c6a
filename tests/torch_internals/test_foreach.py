import torch

from truestep.torch_internals.foreach import copy_all


def test_copy_all_converts():
    targets = [torch.zeros(2), torch.zeros(3, dtype=torch.bfloat16)]
    copy_all(targets, [torch.ones(2), torch.full((3,), 2.0)])
    assert [target.tolist() for target in targets] == [[1, 1], [2, 2, 2]]
