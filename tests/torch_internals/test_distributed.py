import datetime
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing._internal.distributed.fake_pg import FakeStore

from truestep.torch_internals import distributed


@contextmanager
def mesh_seen_from(rank):
    """A mesh of 2 x 3 ranks, of which only this one exists."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=6)
    try:
        yield init_device_mesh("cpu", (2, 3))
    finally:
        dist.destroy_process_group()


def test_each_group_has_keys_and_a_time_out_of_its_own(one_rank):
    group = dist.new_group([0], timeout=datetime.timedelta(seconds=7))
    distributed.store_of(group).set("key", "value")
    assert distributed.store_of(group).get("key") == b"value"
    assert not distributed.store_of(dist.group.WORLD).check(["key"])
    assert distributed.timeout_of(group) == 7


@pytest.mark.parametrize("rank", range(6))
def test_the_local_box_holds_the_local_elements(rank):
    layouts = [
        [Shard(0), Shard(1)],
        [Replicate(), Shard(0)],
        [Shard(0), Shard(0)],
        [_StridedShard(0, split_factor=3), Shard(0)],
    ]
    with mesh_seen_from(rank) as mesh:
        for rows in (1, 4, 7, 12, 17):
            full = torch.arange(rows * 5.0).view(rows, 5)
            for placements in layouts:
                tensor = distribute_tensor(full, mesh, placements, src_data_rank=None)
                found = distributed.local_box(tensor)
                uneven = placements is layouts[-1] and rows % 6
                if found is None and uneven and torch.__version__ < "2.13":
                    continue  # refused, because that torch's offsets are not where it cuts
                offsets, sizes = found
                box = full[tuple(slice(start, start + n) for start, n in zip(offsets, sizes))]
                assert torch.equal(box.flatten(), tensor.to_local().flatten()), (rows, placements)


def test_partial_sums_and_interleaved_shards_have_no_box():
    with mesh_seen_from(1) as mesh:
        for first in (Partial(), _StridedShard(0, split_factor=2)):
            tensor = DTensor.from_local(torch.ones(4, 2), mesh, [first, Replicate()])
            assert distributed.local_box(tensor) is None


def test_a_dtensors_local_part_and_spec():
    with mesh_seen_from(1) as mesh:
        local = torch.ones(2, 2)
        a, b, c = (DTensor.from_local(local, mesh, [Shard(d), Replicate()]) for d in (0, 0, 1))
        assert distributed.is_dtensor(a) and not distributed.is_dtensor(local)
        assert distributed.local_part(a) is distributed.local_part(a)
        assert distributed.local_part(a).data_ptr() == local.data_ptr()
        assert len(set(map(distributed.spec_of, (a, b, c)))) == 2


@pytest.mark.filterwarnings("ignore:FSDP", "ignore:.*FullyShardedDataParallel")
@pytest.mark.parametrize("use_orig_params", [False, True])
def test_flat_parameters_are_known(one_rank, use_orig_params):
    module = nn.Linear(2, 2)
    assert not distributed.is_flat_parameter(module.weight)
    module = FullyShardedDataParallel(
        module, device_id=torch.device("cpu"), use_orig_params=use_orig_params
    )
    assert set(map(distributed.is_flat_parameter, module.parameters())) == {True}


def watched(model, question):
    """An optimizer, and the answer to `question` at each of its calls of `state_dict`."""
    optimizer, answers = torch.optim.SGD(model.parameters()), []
    optimizer.register_state_dict_pre_hook(lambda _: answers.append(question()))
    optimizer.state_dict()
    return optimizer, answers


def test_distributed_checkpoint_is_known_as_the_caller():
    model = nn.Linear(2, 2)
    optimizer, answers = watched(model, distributed.is_read_by_distributed_checkpoint)
    get_optimizer_state_dict(model, optimizer)
    assert answers == [False, True]


def test_accelerate_is_known_as_the_caller(monkeypatch):
    accelerate = pytest.importorskip("accelerate.optimizer")
    # The real states are shared by the whole process.
    state = type("State", (), {"device": "cpu", "distributed_type": None})
    monkeypatch.setattr(accelerate, "AcceleratorState", state)
    monkeypatch.setattr(accelerate, "GradientState", state)
    optimizer, answers = watched(nn.Linear(2, 2), distributed.is_prepared_by_accelerate)
    accelerate.AcceleratedOptimizer(optimizer)
    assert answers == [False, True]
