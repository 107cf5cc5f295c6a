"""A sample of a DTensor takes the same elements as one of the whole tensor, or is refused."""

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

import truestep as ts
from tests.backends.targets import draw
from tests.shard.pool import on_ranks


class SampledNorm(ts.optim.RuleOptimizer):
    def __init__(self, params):
        super().__init__(params, {})

    @staticmethod
    def initial_state(param):
        return {}

    @staticmethod
    def rule(param, grad, state):
        return param - grad / grad.flatten()[::4].norm()


def spread(shape, dim, group):
    mesh = DeviceMesh.from_group(group, "cpu")
    param, grad = (distribute_tensor(draw(shape, seed=k), mesh, [Shard(dim)]) for k in (0, 1))
    param.grad = grad
    return param


@on_ranks(2)
def test_a_sample_of_consecutive_parts_is_that_of_the_whole(group):
    for shape, dim in [((5, 7), 0), ((1, 7), 0), ((1, 14), 1), ((5, 1), 1), ((1, 5, 3), 1)]:
        param = spread(shape, dim, group)
        optimizer = SampledNorm([param])
        optimizer.step()
        assert ts.explain(optimizer).fused_fraction == 1
        expected = SampledNorm.rule(draw(shape), draw(shape, seed=1), {})
        torch.testing.assert_close(param.full_tensor(), expected)


@on_ranks(2)
def test_a_sample_of_scattered_parts_is_refused(group):
    param = spread((5, 7), 1, group)
    with pytest.raises(ts.TruestepError, match=r"weight has the placements.*flatten\(\)\[::4\]"):
        SampledNorm([("weight", param)]).step()
    assert torch.equal(param.full_tensor(), draw((5, 7)))
