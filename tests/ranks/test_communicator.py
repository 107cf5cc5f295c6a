import math

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.shard.pool import on_ranks
from truestep.ranks import Communicator

FOLDS = ["add", "minimum", "add", "maximum"]


def test_each_column_is_folded_with_the_other_ranks(monkeypatch):
    own = torch.tensor([[1, 2, 3, 4], [5, 6, 7, math.nan]], dtype=torch.float64)
    other = torch.tensor([[10, -2, 30, 9], [50, 8, 70, 0]], dtype=torch.float64)
    comm, sent = Communicator(None, 0, 2, ("cpu",), None), []
    monkeypatch.setattr(dist, "all_reduce", lambda part, *_: sent.append(part.clone()))
    comm.combine(other, FOLDS)

    def all_reduce(part, op, group):
        part.copy_((torch.add if op == dist.ReduceOp.SUM else torch.fmax)(part, sent.pop(0)))

    monkeypatch.setattr(dist, "all_reduce", all_reduce)
    comm.combine(own, FOLDS)
    expected = own.new_tensor([[11, -2, 33, 9], [55, 6, 77, math.nan]])
    torch.testing.assert_close(own, expected, rtol=0, atol=0, equal_nan=True)


def test_combining_on_a_device_takes_no_tensor_from_the_host(monkeypatch):
    """On a GPU each such copy would wait for all that is queued."""

    class OnlyMeta(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            assert all(x.is_meta for x in tree_leaves(args) if torch.is_tensor(x)), function
            return function(*args, **kwargs or {})

    calls = []
    monkeypatch.setattr(dist, "all_reduce", lambda part, op, group: calls.append(op))
    totals = torch.empty(3, 4, dtype=torch.float64, device="meta")
    with OnlyMeta():
        Communicator(None, 0, 2, ("meta",), None).combine(totals, FOLDS)
    assert calls == [dist.ReduceOp.SUM, dist.ReduceOp.MAX]


@on_ranks(3)
def test_reductions_combine_as_over_one_tensor(group):
    rank = group.rank()
    totals = torch.tensor([[rank + 1.0] * 3, [math.nan if rank == 1 else rank] * 3]).double()
    Communicator.of(group).combine(totals, ["maximum", "add", "minimum"])
    assert totals[0].tolist() == [3, 6, 1] and totals[1].isnan().all()
