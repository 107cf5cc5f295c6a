"""Files that mmengine, Stable-Baselines3 and torchtitan write."""

import json
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp

import truestep as ts
from tests.checkpoint.runs import Net, assert_identical, make_run, state_by_name
from tests.checkpoint.test_foreign import assert_restored, backwards
from tests.checkpoint.test_objects import assert_continues_alike

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def test_mmengine(tmp_path):
    from mmengine.config import Config
    from mmengine.model import BaseModel
    from mmengine.runner import Runner

    class Task(BaseModel):
        def __init__(self, seed):
            super().__init__()
            self.net = Net(seed)

        def forward(self, tokens, mode):
            return {"loss": self.net(tokens).square().mean()}

    data = [{"tokens": token} for token in torch.randint(11, (36,))]
    runner = Runner(
        Task(0),
        str(tmp_path),
        train_dataloader=torch.utils.data.DataLoader(data, 9),
        train_cfg={"by_epoch": True, "max_epochs": 1},
        optim_wrapper=Config({"optimizer": {"type": "AdamW", "lr": 0.1}}).to_dict(),
        param_scheduler={"type": "MultiStepLR", "milestones": [2], "by_epoch": False},
        custom_hooks=[{"type": "EMAHook", "momentum": 0.3}],
    )
    runner.train()
    (average,) = (hook.ema_model.module for hook in runner.hooks if hasattr(hook, "ema_model"))

    model = Task(1)
    fresh = {
        "model": model,
        "optimizer": torch.optim.AdamW(model.parameters()),
        "ema": ts.EMA(model),
    }
    saved = {"model": runner.model, "optimizer": runner.optim_wrapper.optimizer}
    loaded = assert_restored(tmp_path / "epoch_1.pth", saved, fresh)
    assert_identical(dict(fresh["ema"].state_dict()), dict(average.state_dict()))
    assert fresh["ema"].updates == loaded["meta"]["iter"] == 4
    history = loaded["message_hub"]["log_scalars"]["train/loss"]["_log_history"]
    assert history.tolist() == runner.message_hub.get_scalar("train/loss").data[0].tolist()

    script = "import sys, truestep.cli; truestep.cli.main(sys.argv[1:]); "
    script += "assert 'mmengine' not in sys.modules"
    command = [sys.executable, "-c", script, "convert", tmp_path / "epoch_1.pth", tmp_path / "new"]
    said = subprocess.run([*command, "--json"], capture_output=True, check=True, timeout=120).stdout
    assert json.loads(said)["unread"] == {}
    assert_restored(tmp_path / "new", saved, fresh)


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_stable_baselines3(tmp_path, name):
    import stable_baselines3

    def build(seed):
        options = {"n_steps": 8} if name == "PPO" else {"learning_starts": 4, "buffer_size": 20}
        kind = getattr(stable_baselines3, name)
        return kind("MlpPolicy", "Pendulum-v1", batch_size=4, seed=seed, device="cpu", **options)

    def parts(agent):
        owners = {"policy": agent.policy} if name == "PPO" else vars(agent.policy)["_modules"]
        stepped = {key: owner for key, owner in owners.items() if hasattr(owner, "optimizer")}
        return {"policy": agent.policy} | {
            f"{k}.optimizer": o.optimizer for k, o in stepped.items()
        }

    (saved := build(0).learn(16)).save(tmp_path / "agent")
    loaded = ts.load(tmp_path / "agent.zip", fresh := parts(build(1)))
    assert loaded["data"]["num_timesteps"] == 16 and len(fresh) > 1
    for key, thing in parts(saved).items():
        assert_identical(fresh[key].state_dict(), thing.state_dict())


def test_torchtitan(tmp_path):
    from torchtitan.components.optim.ema import EMA
    from torchtitan.components.optim.utils import get_flat_optim_state_dict

    def named(model):
        weights, rest = (
            [x for x in model.named_parameters() if (x[1].ndim > 1) == f] for f in (1, 0)
        )
        return torch.optim.AdamW([{"params": weights}, {"params": rest, "weight_decay": 0.0}])

    saved, fresh = make_run(0, 3, named), make_run(1, 0, named)
    average = EMA.Config(decays=[0.9]).build(model_parts=[other := Net(5)])
    content = {
        "optimizer": get_flat_optim_state_dict(saved["optimizer"]),
        "ema": average.state_dict(),
    }
    content |= saved["model"].state_dict() | {"train_state": {"step": 3}}
    dcp.save(content, checkpoint_id=tmp_path, no_dist=True)

    ts.load(tmp_path, fresh | {"ema": (ema := ts.EMA(fresh["model"]))})
    assert all(torch.equal(ema[name], p) for name, p in other.named_parameters())
    assert_identical(state_by_name(fresh), state_by_name(saved))
    assert_continues_alike(fresh, saved)
    with pytest.raises(ts.TruestepError, match="were saved with different weight_decay"):
        ts.load(tmp_path, make_run(1, 0, backwards))
