from collections import Counter

import pytest
import torch

import truestep as ts
from tests.checkpoint.runs import Net
from tests.integrations import contracts
from tests.integrations.kinds import KINDS

every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


@every_kind
@pytest.mark.parametrize("check", contracts.CHECKS)
def test_contract(check, kind):
    contracts.CHECKS[check](kind)


@every_kind
def test_a_full_graph_refuses_the_step(kind):
    torch.compiler.reset()
    model, optimizer = contracts.start(kind)
    contracts.loss_of(model, 0).backward()
    with pytest.raises(RuntimeError, match=r"(?i)graph break|disable"):
        torch.compile(lambda: optimizer.step(), fullgraph=True, backend="eager")()
    assert not optimizer.state


@pytest.mark.slow
@every_kind
def test_with_inductor(kind):
    contracts.a_compiled_model_and_a_compiled_step_train_alike(kind, "inductor")


@pytest.mark.parametrize("clip", [None, 0.5])
def test_the_scaler_with_torchs_fused_adamw_fused_again(clip):
    """That class has GradScaler leave the unscaling and the skipping to its step."""
    runs = []
    for is_ours in (True, False):
        model = Net().double()
        optimizer = torch.optim.AdamW(model.parameters(), fused=is_ours)
        if is_ours:
            ts.fuse(optimizer, clip_grad_norm=clip)
        ema, scaler = ts.EMA(model, 0.5).attach(optimizer), torch.amp.GradScaler("cpu")
        for step in range(5):
            optimizer.zero_grad()
            scaler.scale(contracts.loss_of(model, step)).backward()
            if step in (0, 3):
                model.a.bias.grad[2] = torch.nan
            if clip and not is_ours:
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
            scaler.step(optimizer)
            scaler.update()
        assert ema.updates == 3
        runs.append((model.state_dict(), ema.state_dict()))
    contracts.assert_close(*runs)


@every_kind
def test_the_profiler_shows_named_ranges(kind, tmp_path):
    model, optimizer = contracts.start(kind)
    ts.fuse(optimizer, clip_grad_norm=1.0)
    run = {"model": model, "optimizer": optimizer, "ema": ts.EMA(model)}
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        contracts.train(model, optimizer, range(2))
        run["ema"].update()
        ts.save(tmp_path, run)
        ts.load(tmp_path, run)
    contracts.assert_kernels_ran(optimizer)
    step = f"Optimizer.step#{kind.plain.__name__}.step"
    ranges = Counter(
        (event.name.removeprefix("truestep::"), getattr(event.cpu_parent, "name", None))
        for event in profile.events()
        if event.name.startswith(("truestep::", "Optimizer.step"))
    )
    inside = ["grad_norm", "check", "update"] + ["record"] * (not kind.built_in)
    expected = {(name, step): 2 for name in inside} | {(step, None): 2}
    expected |= {(name, "truestep::ema"): 1 for name in ("check", "update")}
    assert ranges == expected | {(name, None): 1 for name in ("ema", "save", "load")}


@every_kind
def test_an_average_of_part_of_the_model_leaves_the_step_as_it_is(kind):
    """Each average splits the step's jobs, whose results must still go to the right rows."""
    ours, plain = contracts.pair(kind)
    averages = [
        [ts.EMA(part, 0.5).attach(optimizer) for part in (model.c, model.d, model.norm, model.a)]
        for model, optimizer in (ours, plain)
    ]
    for run in (ours, plain):
        contracts.train(*run, range(4))
    contracts.assert_alike(ours, plain)
    contracts.assert_close(*([ema.state_dict() for ema in each] for each in averages))
