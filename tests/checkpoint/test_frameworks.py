"""Checkpoints that Trainer, Lightning and torch.distributed really write, and exports they read."""

import copy
import multiprocessing
import os
import shutil
import sys
from datetime import timedelta

import pytest
import torch

import truestep as ts
from tests.checkpoint.runs import Net, assert_identical, make_run, state_by_name, train
from tests.checkpoint.test_foreign import assert_restored, backwards
from truestep.cli import main
from truestep.errors import DamagedCheckpointError


def gpt2(seed, lora=False):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0 if lora else seed)
    sizes = {"vocab_size": 17, "n_positions": 8, "n_embd": 8, "n_layer": 2, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    if lora:
        import peft

        torch.manual_seed(seed)
        config = peft.LoraConfig(r=2, fan_in_fan_out=True, init_lora_weights=False)
        return peft.get_peft_model(model, config)
    return model


@pytest.mark.parametrize("lora", [False, True])
def test_a_trainer_folder(tmp_path, lora):
    from transformers import Trainer, TrainingArguments

    data = [{"input_ids": row, "labels": row} for row in torch.randint(17, (16, 8))]
    arguments = TrainingArguments(
        tmp_path, max_steps=2, save_steps=2, use_cpu=True, report_to=[], disable_tqdm=True
    )
    trainer = Trainer(gpt2(0, lora), arguments, train_dataset=data)
    trainer.train()
    saved = {"model": trainer.model, "optimizer": trainer.optimizer}

    model = gpt2(1, lora)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    fresh = {"model": model, "optimizer": optimizer, "rng": torch.Generator()}
    fresh["lr"] = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1)
    loaded = assert_restored(tmp_path / "checkpoint-2", saved, fresh, keys={"rng": "rng_state/cpu"})
    assert loaded["trainer_state"]["global_step"] == fresh["lr"].last_epoch == 2
    assert "follows Trainer's order" in str(loaded.report)


@pytest.mark.parametrize("lora", [False, True])
def test_an_exported_average_loads_with_from_pretrained(tmp_path, lora):
    from transformers import AutoModelForCausalLM

    model = gpt2(0, lora)
    if not lora:
        model.transformer.wpe.requires_grad_(False)
    ema = ts.EMA(model, decay=0.5, trainable_only=True)
    for _ in range(2):
        for p in model.parameters():
            p.data += torch.randn_like(p) * p.requires_grad
        ema.update()
    ts.save(tmp_path / "run", {"model": model, "ema": ema})
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out"), "--averaged"]) == 0
    if lora:
        import peft

        loaded = peft.PeftModel.from_pretrained(gpt2(0), tmp_path / "out")
    else:
        loaded, info = AutoModelForCausalLM.from_pretrained(
            tmp_path / "out", output_loading_info=True
        )
        assert not any(info.values()) and loaded.lm_head.weight is loaded.transformer.wte.weight
    with ema.applied():
        assert_identical(loaded.state_dict(), model.state_dict())


def test_sharded_save_pretrained(tmp_path):
    saved, model = gpt2(0), gpt2(1)
    saved.save_pretrained(tmp_path, max_shard_size="2KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    ts.load(tmp_path, {"model": model})
    assert_identical(model.state_dict(), saved.state_dict())


@pytest.mark.filterwarnings("ignore")
def test_a_lightning_checkpoint_with_weight_averaging(tmp_path):
    import lightning
    from lightning.pytorch.callbacks import WeightAveraging

    class Task(lightning.LightningModule):
        def __init__(self, seed):
            super().__init__()
            self.save_hyperparameters()
            self.net = Net(seed)

        def training_step(self, tokens, _):
            return self.net(tokens).square().mean()

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.1)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 5)]

        def on_train_epoch_end(self):
            self.trainer.save_checkpoint(tmp_path / "last.ckpt")
            self.live = {name: tensor.clone() for name, tensor in self.state_dict().items()}

    task, fresh = Task(0), Task(1)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        callbacks=[WeightAveraging(use_buffers=False)],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(task, torch.utils.data.DataLoader(torch.randint(11, (27,)), 9))
    (optimizer,), (scheduler,) = fresh.configure_optimizers()
    run = {"model": fresh, "optimizer": optimizer, "scheduler": scheduler, "ema": ts.EMA(fresh)}
    loaded = ts.load(tmp_path / "last.ckpt", run)
    assert (loaded["global_step"], loaded["hyper_parameters"]) == (3, {"seed": 0})
    assert (run["ema"].updates, scheduler.last_epoch) == (3, 1)
    assert_identical(dict(fresh.state_dict()), task.live)
    assert_identical(dict(run["ema"].state_dict()), dict(task.state_dict()))
    assert_identical(
        state_by_name(run), state_by_name({"model": task, "optimizer": trainer.optimizers[0]})
    )


def write_on_a_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.optim import ZeroRedundancyOptimizer
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=90)
    )
    run = make_run(0, 2)
    model, optimizer = copy.deepcopy(get_state_dict(run["model"], run["optimizer"]))
    mesh = init_device_mesh("cpu", (2,))
    for tensors in (model, *optimizer["state"].values()):
        for name, tensor in tensors.items():
            if tensor.ndim:
                tensors[name] = distribute_tensor(tensor, mesh, [Shard(tensor.ndim - 1)])
    dcp.save({"app": {"model": model, "optim": optimizer, "step": 2}}, checkpoint_id=folder / "dcp")

    net = Net(0)
    zero = ZeroRedundancyOptimizer(net.parameters(), torch.optim.AdamW, lr=0.01)
    train(net, zero, range(2))
    zero.consolidate_state_dict()
    if rank == 0:
        torch.save({"model": net.state_dict(), "optimizer": zero.state_dict()}, folder / "zero.pt")
    torch.save(
        {"state": state_by_name(run), "model": run["model"].state_dict()}, folder / f"{rank}"
    )
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    context = multiprocessing.get_context("spawn")
    processes = [context.Process(target=write_on_a_rank, args=(rank, folder)) for rank in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
        process.kill()
    assert [process.exitcode for process in processes] == [0, 0]
    return folder


def assert_same_as_on_the_ranks(run, folder):
    expected = torch.load(folder / "0")
    assert_identical(run["model"].state_dict(), expected["model"])
    assert_identical(state_by_name(run), expected["state"])


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface of Linux")
class TestTwoRanks:
    def test_a_distributed_checkpoint(self, two_ranks):
        fresh = make_run(1, 0, backwards)
        assert ts.load(two_ranks / "dcp", fresh) == {"step": 2}
        assert_same_as_on_the_ranks(fresh, two_ranks)
        assert fresh["optimizer"].param_groups[0]["betas"] == (0.9, 0.999)

    def test_a_damaged_distributed_checkpoint(self, two_ranks, tmp_path):
        shutil.copytree(two_ranks / "dcp", tmp_path / "dcp")
        os.truncate(tmp_path / "dcp" / "__1_0.distcp", 5000)
        with pytest.raises(DamagedCheckpointError, match=r"__1_0\.distcp"):
            ts.load(tmp_path / "dcp")

    def test_a_consolidated_zero_redundancy_optimizer(self, two_ranks):
        ts.load(two_ranks / "zero.pt", fresh := make_run(1))
        assert_same_as_on_the_ranks(fresh, two_ranks)
