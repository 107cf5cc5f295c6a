"""Two real ranks: DDP, and sharded optimizers against every contract and in every framework."""

import os
import sys

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import truestep as ts
from tests.checkpoint.runs import Net
from tests.integrations import contracts
from tests.integrations.conftest import reset_accelerate
from tests.integrations.kinds import KINDS, Shadow, assert_kernels_ran, kinds
from tests.shard import pool

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")


@pytest.fixture(scope="module")
def on_both():
    """Frameworks use the default process group, so they get a pool of their own."""
    pools = []

    def run(body, *arguments):
        pools[:] = pools or [pool.Pool(2)]
        try:
            return pools[0].run(body, 2, *arguments)
        except BaseException:
            pools.pop().close()
            raise

    yield run
    for each in pools:
        each.close()


def as_under_torchrun(group):
    rank, size = str(group.rank()), str(group.size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    # The process group exists already, so nothing connects to this address.
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", OMP_NUM_THREADS="1")
    reset_accelerate()


def assert_holds_half(optimizer):
    held = sum(state["exp_avg"].numel() for state in optimizer.state.values() if "exp_avg" in state)
    stepped = sum(p.numel() for p, state in optimizer.state.items() if state)
    assert 0.3 * stepped < held < 0.7 * stepped


def _contract(_, name, check):
    contracts.CHECKS[check](KINDS[name].sharded())


@kinds("built-in")
@pytest.mark.parametrize("check", contracts.CHECKS)
def test_contract(on_both, name, check):
    on_both(_contract, name, check)


def _bucket_views(group, name):
    for kind in (KINDS[name], KINDS[name].sharded()):
        net = Net()
        model = DistributedDataParallel(
            net, gradient_as_bucket_view=True, find_unused_parameters=True
        )
        optimizer = kind(model.parameters())
        shadow, ema = Shadow(kind, optimizer, 0.6), ts.EMA(model, 0.6).attach(optimizer)
        for step in range(5):
            optimizer.zero_grad(set_to_none=step == 3)
            contracts.loss_of(model, step + 100 * group.rank()).backward()
            optimizer.step()
            assert_kernels_ran(optimizer)
        grads = [p.grad for p in net.parameters() if p.grad is not None]
        assert len({grad.untyped_storage().data_ptr() for grad in grads}) == 1
        assert any(grad.data_ptr() % 16 for grad in grads)
        shadow.check(net, ema)
    return [p.tolist() for p in net.parameters()]


@kinds("built-in", "fused-third-party")
def test_ddp_with_bucket_views(on_both, name):
    first, second = on_both(_bucket_views, name)
    assert first == second


def _trainer(group, folder, name, lora, sharded):
    as_under_torchrun(group)
    from tests.integrations.trainer_runs import train_stop_and_resume
    from truestep.integrations.transformers import ShardCallback

    def prepare(trainer):
        assert trainer.args.world_size == 2
        if sharded:
            trainer.add_callback(ShardCallback(trainer))

    trainer = train_stop_and_resume(folder, KINDS[name], lora, prepare, ddp_backend="gloo")
    if sharded:
        assert_holds_half(trainer.optimizer)


@kinds("fused-third-party")
@pytest.mark.parametrize("lora", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("sharded", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_trainer(on_both, tmp_path, name, lora, sharded):
    on_both(_trainer, tmp_path, name, lora, sharded)


def _trainer_saving_the_best(group, folder):
    """Trainer decides on this save after the evaluation, when its last event has passed."""
    as_under_torchrun(group)
    from tests.checkpoint.test_frameworks import gpt2
    from tests.integrations.trainer_runs import make_trainer, with_ema
    from truestep.integrations.transformers import ShardCallback

    kind = KINDS["built-in"]
    best = {"save_strategy": "best", "metric_for_best_model": "loss", "bf16": True}
    trainer = make_trainer(folder, kind.sharded(), gpt2(0, True), ddp_backend="gloo", **best)
    shadow, callback = Shadow(kind, trainer.optimizer, 0.6), with_ema(trainer)
    trainer.add_callback(ShardCallback(trainer))
    trainer.train()
    shadow.check(trainer.model, callback.ema)
    assert_kernels_ran(trainer.optimizer)
    trainer.accelerator.wait_for_everyone()
    saved = torch.load(folder / "checkpoint-2" / "optimizer.pt")["state"]
    assert [(s["step"], s["exp_avg"].shape) for s in saved.values()] == [
        (2, p.shape) for p in trainer.optimizer.param_groups[0]["params"]
    ]

    trainer = make_trainer(folder / "without", kind.sharded(), ddp_backend="gloo", max_steps=2)
    trainer.args.save_strategy = "no"
    trainer.train()
    with pytest.raises(ts.TruestepError, match="ShardCallback"):
        trainer.optimizer.state_dict()


@pytest.mark.slow
def test_trainer_in_mixed_precision_saving_the_best(on_both, tmp_path):
    on_both(_trainer_saving_the_best, tmp_path)


def _accelerate(group, folder, name, precision):
    as_under_torchrun(group)
    from tests.integrations.accelerate_runs import train_stop_and_resume

    run = train_stop_and_resume(folder, KINDS[name].sharded(), precision)
    assert isinstance(run.model, DistributedDataParallel)
    assert_holds_half(run.optimizer)


@kinds("built-in")
@pytest.mark.parametrize("precision", ["fp16", pytest.param("bf16", marks=pytest.mark.slow)])
def test_accelerate(on_both, tmp_path, name, precision):
    on_both(_accelerate, tmp_path, name, precision)


def _lightning(group, folder, name, our_format):
    as_under_torchrun(group)
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment

    from tests.integrations.lightning_runs import train_stop_and_resume

    def settings(plugins):
        return {"strategy": "ddp", "devices": 2, "plugins": [*plugins, TorchElasticEnvironment()]}

    task = train_stop_and_resume(folder, KINDS[name].sharded(), our_format, settings)
    assert task.trainer.world_size == 2
    assert_holds_half(task.trainer.optimizers[0])


@kinds("fused-third-party")
@pytest.mark.parametrize("our_format", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_lightning(on_both, tmp_path, name, our_format):
    on_both(_lightning, tmp_path, name, our_format)
