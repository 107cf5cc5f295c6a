"""Other trainers' layouts. `tests/trainers` checks them against files that the trainers write."""

import io
import json
import random
import zipfile

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_model
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict
from torch.optim import lr_scheduler

import truestep as ts
from tests.checkpoint.runs import Net, assert_identical, make_run, snapshot, train
from tests.checkpoint.test_foreign import assert_restored, backwards, two_groups
from tests.checkpoint.test_objects import assert_continues_alike
from tests.integrations.conftest import _fresh_frameworks  # noqa: F401
from truestep.cli import main
from truestep.errors import DamagedCheckpointError


def output_of(capsys, *arguments, status=0):
    assert main(list(map(str, arguments))) == status
    return "".join(capsys.readouterr())


def whole_run(seed, steps):
    run = make_run(seed)
    run["scheduler"] = lr_scheduler.StepLR(run["optimizer"], 2)
    run["ema"] = ts.EMA(run["model"], [0.5, 0.8]).attach(run["optimizer"])
    train(run["model"], run["optimizer"], range(steps), run["scheduler"])
    return run


@pytest.fixture(params=[True, False], ids=["safetensors", "bin"])
def three_runs(request, tmp_path):
    from accelerate import Accelerator

    accelerator, runs = Accelerator(cpu=True), [whole_run(seed, seed + 1) for seed in range(3)]
    for run in runs:
        accelerator.prepare(run["model"], run["optimizer"], run["scheduler"])
        accelerator.register_for_checkpointing(run["ema"])
    accelerator.save_state(tmp_path / "state", safe_serialization=request.param)
    (tmp_path / "state" / "notes.txt").write_text("the best so far")
    return runs


def test_every_run_of_an_accelerate_folder(tmp_path, three_runs, capsys):
    said = output_of(capsys, "convert", tmp_path / "state", tmp_path / "converted")
    assert said.count("Not read: ") == 1 and "notes.txt" in said
    for source in ("state", "converted"):
        for number, saved in enumerate(three_runs):
            keys = {key: f"{key}_{number}".removesuffix("_0") for key in saved}
            keys["ema"] = f"custom_checkpoint_{number}"
            loaded = ts.load(tmp_path / source, fresh := whole_run(7, 0), keys=keys)
            assert_identical(snapshot(fresh), snapshot(saved))
            assert_identical(fresh["ema"].state_dict(1), saved["ema"].state_dict(1))
            assert "torch_manual_seed" in loaded["random_states_0"]
    for run, candidates in [
        ({"critic": Net()}, "model, model_1, model_2"),
        ({"ema": ts.EMA(Net())}, "custom_checkpoint_0, custom_checkpoint_1, custom_checkpoint_2"),
    ]:
        with pytest.raises(ts.TruestepError, match=f"could be any of {candidates}"):
            ts.load(tmp_path / "state", run)
    with pytest.raises(ts.TruestepError, match="model_3: not in the checkpoint"):
        ts.load(tmp_path / "state", {key: Net() for key in ("model", "model_1", "model_3")})
    assert "more than one model" in output_of(
        capsys, "export", tmp_path / "state", tmp_path / "out", status=2
    )


def test_damage_to_any_file_is_found_and_blocks_only_its_own_entry(tmp_path, three_runs, capsys):
    folder = tmp_path / "state"
    for path in sorted(set(folder.iterdir()) - {folder / "notes.txt"}):
        content = path.read_bytes()
        path.write_bytes(content[:-9])
        assert path.name in output_of(capsys, "check", folder, status=1)
        assert path.name in output_of(capsys, "convert", folder, tmp_path / "out", status=2)
        if "model_1" in path.name:
            with pytest.raises(DamagedCheckpointError, match=path.name):
                ts.load(folder, {"model_1": Net()}, partial=True)
        else:
            assert path.name in str(ts.load(folder, {"model_1": Net()}).report)
        path.write_bytes(content)


@pytest.mark.parametrize(
    ("role", "keys"),
    [("model", ("net", "teacher")), ("optimizer", ("optim", "second")), ("ema", ("swa", "G_ema"))],
)
def test_no_guess_is_made_between_entries_that_would_both_load(role, keys):
    run = whole_run(0, 1)
    source = {key: dict(run[role].state_dict()) for key in keys}
    with pytest.raises(ts.TruestepError, match=f"could be any of {', '.join(keys)}"):
        ts.load(source, {"mine": run[role]})


def test_an_entry_that_would_not_load_is_no_rival():
    source = {"net": Net(0).state_dict(), "model_avg": Net(2).state_dict()}
    ts.load(source | {"loss": Net(0).a.state_dict()}, {"model": (model := Net(1))})
    assert_identical(model.state_dict(), Net(0).state_dict())


def test_a_key_that_says_model_takes_the_only_entry_that_says_so_too():
    source = {"state_dict": Net(0).state_dict(), "teacher": Net(2).state_dict()}
    ts.load(source, {"model": (model := Net(1))})
    assert_identical(model.state_dict(), Net(0).state_dict())


def test_other_files_in_a_folder_do_not_stop_a_conversion(tmp_path, capsys):
    (folder := tmp_path / "run").mkdir()
    torch.save(Net(0).state_dict(), folder / "pytorch_model_fsdp.bin")
    (folder / "._model.safetensors").write_bytes(b"\0\5\x16\7")
    (folder / "log.json").write_text('{"loss": 2}\n{"loss": 1}\n')
    assert "Not read: log.json" in output_of(capsys, "check", folder)
    (folder / "tokenizer.json").write_text('{"vocab": {\n"a": 1')
    assert "tokenizer.json is damaged" in output_of(capsys, "check", folder, status=1)
    assert "tokenizer.json" in output_of(capsys, "convert", folder, tmp_path / "out")
    ts.load(tmp_path / "out", {"model": (model := Net(1))})
    assert_identical(model.state_dict(), Net(0).state_dict())


def test_variants_of_the_weights_are_not_guessed_between(tmp_path):
    for seed, variant in enumerate(["fp16", "non_ema"]):
        save_model(Net(seed), tmp_path / f"diffusion_pytorch_model.{variant}.safetensors")
    with pytest.raises(ts.TruestepError, match=r"several variants .*fp16.*non_ema"):
        ts.load(tmp_path, {"model": Net()})
    save_model(Net(5), tmp_path / "diffusion_pytorch_model.safetensors")
    report = ts.load(tmp_path, {"model": (model := Net())}).report
    assert "non_ema.safetensors: not read" in str(report)
    assert_identical(model.state_dict(), Net(5).state_dict())


def test_mmengine_swaps_the_average_and_the_weights():
    live = {f"module.{name}": tensor for name, tensor in Net(2).state_dict().items()}
    source = {"meta": {}, "state_dict": Net(3).state_dict()}
    source["ema_state_dict"] = {"steps": torch.tensor(5)} | live
    ts.load(source, {"model": (model := Net()), "ema": (ema := ts.EMA(model))})
    assert_identical(model.state_dict(), Net(2).state_dict())
    assert_identical(dict(ema.state_dict()), dict(Net(3).state_dict()))
    assert ema.updates == 5 and "steps" in source["ema_state_dict"]
    del source["meta"]
    with pytest.warns(ts.TruestepWarning, match="EMAHook"):
        ts.load(source, {"model": (model := Net())})
    assert_identical(model.state_dict(), Net(2).state_dict())


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("is_titan", [True, False])
def test_a_flat_optimizer_in_a_distributed_checkpoint(tmp_path, is_titan):
    def build(seed, steps):
        run = make_run(seed, 0, two_groups)
        run["scheduler"] = lr_scheduler.LambdaLR(run["optimizer"], lambda step: 0.5**step)
        train(run["model"], run["optimizer"], range(steps), run["scheduler"])
        return run

    saved, fresh = build(0, 3), build(1, 0)
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    content = {
        "optimizer": get_optimizer_state_dict(saved["model"], saved["optimizer"], options=options)
    }
    weights, content["lr_scheduler"] = saved["model"].state_dict(), {"last_epoch": 3}
    content |= {**weights, "train_state": {"step": 3}} if is_titan else {"model": weights}
    dcp.save(content, checkpoint_id=tmp_path, no_dist=True)
    assert ts.load(tmp_path, fresh) == ({"train_state": {"step": 3}} if is_titan else {})
    assert fresh["scheduler"].get_last_lr() == saved["scheduler"].get_last_lr()
    assert_continues_alike(fresh, saved)


def write_zero(folder, run, count, dtype=torch.float32):
    """ZeRO's layout, with each group's parameters in a random order."""
    name_of = {p: name for name, p in run["model"].named_parameters()}
    optimizer = run["optimizer"]
    (tag := folder / "global_step2").mkdir()
    (folder / "latest").write_bytes(b"\xef\xbb\xbfglobal_step2\r\n")
    groups = [[p for p in g["params"] if p in optimizer.state] for g in optimizer.param_groups]
    groups = [random.Random(count).sample(group, len(group)) for group in groups]
    shapes = [{name_of[p]: p.shape for p in group} for group in groups]

    def slices(tensors):
        flat = torch.cat([tensor.detach().flatten() for tensor in tensors])
        return [
            part.clone()
            for part in torch.cat([flat, torch.zeros(-len(flat) % (2 * count))]).chunk(count)
        ]

    for rank in range(count):
        state = {
            number: {"step": torch.tensor(2.0)}
            | {
                key: slices(optimizer.state[p][key] for p in group)[rank]
                for key in ("exp_avg", "exp_avg_sq")
            }
            for number, group in enumerate(groups)
        }
        options = [group | {"params": [n]} for n, group in enumerate(optimizer.param_groups)]
        content = {
            "base_optimizer_state": {"state": state, "param_groups": options},
            "single_partition_of_fp32_groups": [slices(group)[rank] for group in groups],
            "partition_count": [count] * len(groups),
        }
        name = f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
        torch.save({"optimizer_state_dict": content}, tag / name)
    model = Net().to(dtype)
    model.load_state_dict(run["model"].state_dict())
    content = {"module": model.state_dict(), "optimizer": None, "param_shapes": shapes}
    torch.save(content | {"global_steps": 2}, tag / "mp_rank_00_model_states.pt")
    return tag


def busy(model, kind=torch.optim.AdamW):
    model.idle.requires_grad_(False)
    optimizer = two_groups(model, kind)
    del optimizer.param_groups[1]["params"][0]
    return optimizer


@pytest.mark.parametrize("count", [1, 3, 12])
def test_zero_from_any_number_of_ranks(tmp_path, count):
    write_zero(tmp_path, saved := make_run(0, 2, busy), count)
    loaded = assert_restored(tmp_path, saved, fresh := make_run(1, 0, busy))
    assert loaded["global_steps"] == 2 and "not read" not in str(loaded.report)
    assert_continues_alike(fresh, saved)


def test_the_masters_of_a_16_bit_zero_run_go_where_they_fit(tmp_path):
    write_zero(tmp_path, saved := make_run(0, 2, busy), 2, torch.bfloat16)
    ts.load(tmp_path, {"model": (wide := Net(1))}, cast=True)  # for the buffers
    assert torch.equal(wide.head.weight, saved["model"].head.weight)

    model = Net(1).bfloat16()
    optimizer = busy(model, lambda groups: ts.optim.AdamW(groups, master_weights=True))
    ts.load(tmp_path, {"model": model, "optimizer": optimizer})
    assert torch.equal(optimizer.state[model.c.weight]["master"], saved["model"].c.weight)
    assert torch.equal(model.c.weight, saved["model"].c.weight.bfloat16())


def test_zero_inside_a_trainer_folder(tmp_path):
    write_zero(tmp_path, saved := make_run(0, 2, busy), 2)
    save_model(saved["model"], tmp_path / "model.safetensors")
    (tmp_path / "trainer_state.json").write_text('{"global_step": 2}', encoding="utf-8-sig")
    loaded = assert_restored(tmp_path, saved, make_run(1, 0, busy))
    assert loaded["trainer_state"] == {"global_step": loaded["global_steps"]}
    assert "module: not read; another entry holds the same" in str(loaded.report)


def test_zero_folders_that_cannot_be_read(tmp_path):
    tag = write_zero(tmp_path, make_run(0, 2, busy), 3)
    (tag / "zero_pp_rank_2_mp_rank_00_optim_states.pt").unlink()
    ts.load(tmp_path, {"model": Net()})
    with pytest.raises(DamagedCheckpointError, match=r"zero_pp_rank_2.* missing"):
        ts.load(tmp_path, make_run(1, 0, busy))
    for name, advice in [
        ("mp_rank_01", "ds_to_universal"),
        ("zero_pp_rank_0_mp_rank_00", "zero_to_fp32"),
    ]:
        (tag / f"{name}_model_states.pt").touch()
        with pytest.raises(ts.TruestepError, match=advice):
            ts.load(tmp_path)
    save_model(Net(4), tmp_path / "model.safetensors")  # as Trainer gathers it
    assert "ZeRO-3" in str(ts.load(tmp_path, {"model": Net()}).report)
    (tmp_path / "latest").write_text("../elsewhere")
    with pytest.raises(ts.TruestepError, match="folders instead: global_step2"):
        ts.load(tmp_path, make_run(1, 0, busy))


@pytest.mark.parametrize("kind", [torch.optim.AdamW, ts.optim.AdamW])
def test_a_step_count_in_the_group(kind):
    saved, fresh = (make_run(seed, 3 - seed, lambda m: two_groups(m, kind)) for seed in (0, 1))
    source = snapshot(saved)
    for state in source["optimizer"]["state"].values():
        del state["step"]
    for group in source["optimizer"]["param_groups"]:
        group |= {"step": torch.tensor([3], dtype=torch.int32), "bias_correction": True}
    ts.load(source, fresh)
    assert_continues_alike(fresh, saved)
    group["bias_correction"] = False
    with pytest.raises(ts.TruestepError, match="bias_correction=False"):
        ts.load(source, fresh)


def test_a_zip_of_stable_baselines3_and_one_of_something_else(tmp_path):
    saved = make_run(0, 2, lambda model: torch.optim.AdamW(model.named_parameters()))
    with zipfile.ZipFile(path := tmp_path / "agent.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("data", json.dumps({"gamma": 0.9}))
        for name, state in zip(("policy", "policy.optimizer"), snapshot(saved).values()):
            torch.save(state, content := io.BytesIO())
            archive.writestr(f"{name}.pth", content.getvalue())
        archive.writestr("system_info.txt", "")
    loaded = assert_restored(path, saved, make_run(1, 0, backwards))
    assert loaded["data"] == {"gamma": 0.9} and "system_info.txt: not read" in str(loaded.report)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("readme.txt", "")
    with pytest.raises(FileNotFoundError, match="it is a zip archive, but"):
        ts.load(path)


def test_a_count_of_the_users_own_stays_in_its_group():
    saved, fresh = (
        make_run(n, 1, lambda m: torch.optim.SGD(m.parameters(), 0.1, 0.9)) for n in (0, 1)
    )
    saved["optimizer"].param_groups[0]["step"] = 5
    ts.load(snapshot(saved), fresh)
    assert fresh["optimizer"].param_groups[0]["step"] == 5


def test_a_shard_that_lacks_what_its_index_lists_is_damaged(tmp_path):
    save_model(Net().a, tmp_path / "part.safetensors")
    index = {"weight_map": dict.fromkeys(["weight", "bias", "gain"], "part.safetensors")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(DamagedCheckpointError, match="it lacks gain"):
        ts.load(tmp_path)


@pytest.mark.filterwarnings("ignore")
def test_a_torchscript_program_is_not_called_damaged(tmp_path):
    torch.jit.trace(Net(0).a, torch.ones(5)).save(tmp_path / "program")
    with pytest.raises(ts.TruestepError, match=r"TorchScript .* torch\.jit\.load"):
        ts.load(tmp_path / "program")
    ts.load(torch.jit.load(tmp_path / "program"), {"model": (layer := Net(1).a)})
    assert torch.equal(layer.weight, Net(0).a.weight)
