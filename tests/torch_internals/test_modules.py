import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from truestep.torch_internals import modules


def test_registries():
    net = nn.Sequential(nn.BatchNorm1d(2))
    net.register_buffer("mask", torch.ones(1), persistent=False)
    assert modules.children_of(net) == {"0": net[0]}
    assert modules.parameters_of(net[0])["bias"] is net[0].bias
    assert modules.buffers_of(net)["mask"] is net.mask
    assert modules.unsaved_buffers_of(net) == {"mask"}


@pytest.mark.parametrize(
    "wrap",
    [torch.compile, checkpoint_wrapper, nn.DataParallel, nn.parallel.DistributedDataParallel],
)
def test_wrappers(wrap, one_rank):
    inner = nn.Linear(2, 2)
    outer = wrap(inner)
    assert modules.children_of(outer)[modules.wrapped_child(outer)] is inner
    assert modules.wrapped_child(outer) in {"module", *modules.PRIVATE_CHILD_NAMES}
    assert modules.wrapped_child(nn.ModuleDict({"module": inner})) is None
    assert not modules.is_fsdp1(outer)


@pytest.mark.filterwarnings("ignore:FSDP", "ignore:.*FullyShardedDataParallel")
def test_fsdp(one_rank):
    assert modules.is_fsdp1(
        FullyShardedDataParallel(nn.Linear(2, 2), device_id=torch.device("cpu"))
    )
    assert modules.is_fsdp2(fully_shard(nn.Linear(2, 2), mesh=init_device_mesh("cpu", (1,))))
    assert not modules.is_fsdp2(nn.Linear(2, 2))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_before_each_load_works_on_a_scripted_module():
    module, seen = torch.jit.script(nn.Linear(2, 2)), []
    with modules.before_each_load(module, lambda *args: seen.append((args[0], list(args[1])))):
        module.load_state_dict(module.state_dict())
    module.load_state_dict(module.state_dict())
    assert seen == [(module, ["weight", "bias"])]


def test_a_load_hook_can_tell_an_assigning_load():
    module, seen = nn.Linear(2, 2), []
    with modules.before_each_load(module, lambda *args: seen.append(modules.is_assigning(args[3]))):
        for assign in (False, True):
            module.load_state_dict(module.state_dict(), assign=assign)
    assert seen == [False, True]


def test_reshard_registers_the_shards_again_after_a_forward(one_rank):
    module = fully_shard(nn.Linear(2, 2), mesh=init_device_mesh("cpu", (1,)))
    shard = module.weight
    module(torch.ones(1, 2))
    assert module.weight is not shard
    modules.reshard([nn.ReLU(), module])
    assert module.weight is shard
