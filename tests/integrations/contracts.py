"""What torch expects of an optimizer. Each check takes a `Kind`, and runs on one rank or on all."""

import copy
import io
import pickle
import warnings
from collections import Counter
from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler as lrs
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.optim.swa_utils import SWALR

import truestep as ts
from tests.checkpoint.runs import Net, assert_identical
from tests.integrations.kinds import (
    LR,
    assert_close,
    assert_kernels_ran,
    parameters_of,
    whole_state_dict,
)

CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def loss_of(model, step):
    tokens = torch.randint(11, (9,), generator=torch.Generator().manual_seed(step))
    return torch.nn.functional.cross_entropy(model(tokens), tokens.roll(1))


def train(model, optimizer, steps, scheduler=None):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, step).backward()
        optimizer.step()
        if isinstance(scheduler, lrs.ReduceLROnPlateau):
            scheduler.step(float(step))
        elif scheduler:
            scheduler.step()


def groups_of(model):
    params = list(model.parameters())
    return [{"params": params[:4], "note": "unknown"}, {"params": params[4:], "lr": LR / 4}]


def start(make, seed=0, **options):
    model = Net(seed).double()
    return model, make(groups_of(model), **options)


def pair(kind, steps=0):
    runs = start(kind), start(kind.twin)
    for run in runs:
        train(*run, range(steps))
    return runs


def assert_alike(ours, plain):
    assert_kernels_ran(ours[1])
    assert_close(ours[0].state_dict(), plain[0].state_dict())
    assert_close(whole_state_dict(ours[1])["state"], plain[1].state_dict()["state"])


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@check
def a_load_leaves_the_optimizer_live(kind):
    ours, plain = pair(kind, 2)
    for model, optimizer in (ours, plain):
        saved = through_a_file(whole_state_dict(optimizer))
        train(model, optimizer, [2])
        optimizer.load_state_dict(saved)
        optimizer.param_groups[0]["lr"] *= 3
        train(model, optimizer, [3, 4])
    assert_alike(ours, plain)
    assert whole_state_dict(ours[1])["param_groups"][0]["note"] == "unknown"


@check
def state_dicts_go_to_the_plain_optimizer_and_back(kind):
    ours, plain = pair(kind, 2)
    from_ours, from_plain = (through_a_file(whole_state_dict(run[1])) for run in (ours, plain))
    for (model, optimizer), saved in [(ours, from_plain), (plain, from_ours)]:
        optimizer.load_state_dict(saved)
        train(model, optimizer, [2, 3])
    assert_alike(ours, plain)


@check
def a_resume_keeps_the_kernels_whatever_form_was_saved(kind):
    forms = [{"foreach": False, "fused": False}, {"foreach": True}, {"fused": True}]
    for form in forms:
        if form.keys() <= start(kind.twin)[1].defaults.keys():
            ours, plain = start(kind), start(kind.twin, **form)
            train(*plain, range(2))
            ours[0].load_state_dict(plain[0].state_dict())
            ours[1].load_state_dict(through_a_file(plain[1].state_dict()))
            for run in (ours, plain):
                train(*run, [2])
            assert_alike(ours, plain)


@check
def copies_train_on_their_own(kind):
    ours, plain = pair(kind, 2)
    train(*plain, [2, 3])
    for duplicate in (copy.deepcopy, lambda run: pickle.loads(pickle.dumps(run))):
        if kind.is_sharded:
            with pytest.raises(ts.TruestepError, match="cannot be copied or pickled"):
                duplicate(ours)
            continue
        other = duplicate(ours)
        # torch drops the attributes that a class keeps outside of its groups, fused or not.
        for name in vars(plain[1]).keys() - vars(other[1]).keys():
            setattr(other[1], name, getattr(plain[1], name))
        train(*other, [2, 3])
        assert_alike(other, plain)
    train(*ours, [2, 3])
    assert_alike(ours, plain)


@check
def each_hook_fires_once(kind):
    calls = Counter()
    events = [
        f"{e}_{w}" for e in ("step", "state_dict", "load_state_dict") for w in ("pre", "post")
    ]

    def count(name):
        return lambda *_: calls.update([name])

    def register(optimizer, when):
        for event in events:
            getattr(optimizer, f"register_{event}_hook")(count((event, when)))

    model, optimizer = start(partial(kind, before=partial(register, when="before")))
    register(optimizer, "after")
    with (
        register_optimizer_step_pre_hook(count("any pre")),
        register_optimizer_step_post_hook(count("any post")),
    ):
        for step in range(3):
            calls.clear()
            train(model, optimizer, [step])
            optimizer.load_state_dict(whole_state_dict(optimizer))
            assert list(calls.values()) == [1] * 14, calls
    assert_kernels_ran(optimizer)


@check
def a_group_is_added_in_mid_run(kind):
    runs = []
    for make in (kind, kind.twin):
        model = Net().double()
        named = list(model.named_parameters())
        optimizer = make(named[:5])
        train(model, optimizer, range(2))
        with pytest.raises(ValueError, match="all optimizer param groups should be with"):
            optimizer.add_param_group({"params": [named[5][1]]})
        optimizer.add_param_group({"params": named[5:], "lr": LR / 2})
        train(model, optimizer, range(2, 4))
        runs.append((model, optimizer))
    assert_alike(*runs)


@check
def a_closure_runs_first_once_and_with_gradients(kind):
    ours, plain = pair(kind)
    train(*plain, range(3))
    model, optimizer = ours
    losses = []

    def closure():
        optimizer.zero_grad()
        losses.append(loss_of(model, len(losses)))
        losses[-1].backward()
        return losses[-1]

    for _ in range(2):
        assert optimizer.step(closure) is losses[-1]
    assert optimizer.step(closure=closure) is losses[2]
    assert_alike(ours, plain)


def _two(optimizer):
    return [lrs.ConstantLR(optimizer, 0.5, 2), lrs.ExponentialLR(optimizer, 0.8)]


SCHEDULERS = {
    lrs.LambdaLR: [lambda step: 1 / (1 + step)],
    lrs.MultiplicativeLR: [lambda step: 0.7],
    lrs.StepLR: [2],
    lrs.MultiStepLR: [[1, 3]],
    lrs.ConstantLR: [0.3, 3],
    lrs.LinearLR: [],
    lrs.ExponentialLR: [0.8],
    lrs.PolynomialLR: [7],
    lrs.CosineAnnealingLR: [3],
    lrs.CosineAnnealingWarmRestarts: [2],
    lrs.CyclicLR: [0.001, 0.03, 2],
    lrs.OneCycleLR: [0.03, 8],
    lrs.ReduceLROnPlateau: ["min", 0.5, 0],
    lrs.SequentialLR: lambda optimizer: lrs.SequentialLR(optimizer, _two(optimizer), [2]),
    lrs.ChainedScheduler: lambda optimizer: lrs.ChainedScheduler(_two(optimizer)),
    SWALR: [0.005, 3],
}


def scheduled(kind, scheduler, first=False, **options):
    """With `first`, the scheduler patches the optimizer before it is fused or sharded."""
    recipe, made = SCHEDULERS[scheduler], []

    def add(optimizer):
        made.append(recipe(optimizer) if callable(recipe) else scheduler(optimizer, *recipe))

    model = Net().double()
    optimizer = kind(model.parameters(), **options, **({"before": add} if first else {}))
    if not first:
        add(optimizer)
    return model, optimizer, made[0]


@check
def every_scheduler_leads_and_resumes(kind):
    assert set(SCHEDULERS) >= {getattr(lrs, name) for name in lrs.__all__} - {lrs.LRScheduler}
    for number, scheduler in enumerate(SCHEDULERS):
        plain = scheduled(kind.twin, scheduler)
        train(*plain[:2], range(4), plain[2])
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*lr_scheduler")
            stopped = scheduled(kind, scheduler, first=number % 2 == 0)
            train(*stopped[:2], range(2), stopped[2])
            ours = scheduled(kind, scheduler, first=number % 2 == 1)
            saved = stopped[0].state_dict(), whole_state_dict(stopped[1]), stopped[2].state_dict()
            for part, state in zip(ours, saved):
                part.load_state_dict(state)
            train(*ours[:2], range(2, 4), ours[2])
        assert_alike(ours, plain)
        assert ours[2].get_last_lr() == plain[2].get_last_lr()


@check
def a_tensor_lr_is_followed_in_place(kind):
    runs = []
    for make in (kind, kind.twin):
        lr = torch.tensor(LR, dtype=torch.float64)
        model, optimizer, scheduler = scheduled(make, lrs.ExponentialLR, lr=lr)
        train(model, optimizer, range(3), scheduler)
        assert optimizer.param_groups[0]["lr"] is lr and lr < LR
        runs.append((model, optimizer))
    assert_alike(*runs)


@check
def a_step_that_the_scaler_skips_leaves_no_trace(kind):
    for unscale_first in (False, True):
        runs = []
        for make in (kind, kind.twin):
            model, optimizer = start(make)
            ema, scaler = ts.EMA(model.d, 0.5).attach(optimizer), torch.amp.GradScaler("cpu")
            assert not getattr(optimizer, "_step_supports_amp_scaling", False)

            def everything(model=model, optimizer=optimizer, ema=ema):
                weights = [p.detach().clone() for p in model.parameters()]
                return weights, whole_state_dict(optimizer), copy.deepcopy(ema.state_dict())

            for step in range(5):
                optimizer.zero_grad()
                scaler.scale(loss_of(model, step)).backward()
                before = everything()
                if step in (0, 3):  # The first and the last element belong to different ranks.
                    (model.d.bias if step else model.embed.weight).grad.view(-1)[-step] = torch.inf
                if unscale_first:
                    scaler.unscale_(optimizer)
                scaler.step(optimizer)
                scaler.update()
                if step in (0, 3):
                    assert_identical(everything(), before)
            assert (ema.updates, scaler.get_scale()) == (3, 2.0**14)
            runs.append((model, optimizer, ema))
        assert_alike(*runs)
        assert_close(*(run[2].state_dict() for run in runs))


@check
def the_distributed_checkpoint_helpers_resume_a_run(kind):
    from torch.distributed.checkpoint import state_dict as helpers

    runs = []
    for make in (kind, kind.twin):
        model, optimizer = start(make)
        model.idle.requires_grad_(False)  # They expect state for whatever is trainable.
        train(model, optimizer, range(2))
        saved = copy.deepcopy(helpers.get_optimizer_state_dict(model, optimizer))
        assert saved["state"]["a.weight"]["exp_avg"].shape == (5, 5)

        fresh, optimizer = start(make, seed=1)
        fresh.idle.requires_grad_(False)
        fresh.load_state_dict(model.state_dict())
        ema = ts.EMA(fresh).attach(optimizer)
        # On empty state they take a step at lr 0, which must move nothing.
        helpers.set_optimizer_state_dict(fresh, optimizer, saved)
        assert ema.updates == 0
        assert_identical(fresh.state_dict(), model.state_dict())
        train(fresh, optimizer, [2, 3])
        runs.append((fresh, optimizer))
    assert_alike(*runs)


@check
def a_compiled_model_and_a_compiled_step_train_alike(kind, backend="eager"):
    torch.compiler.reset()
    (model, optimizer), plain = pair(kind)
    compiled = torch.compile(model, backend=backend)
    ema, plain_ema = ts.EMA(compiled, 0.5).attach(optimizer), ts.EMA(plain[0], 0.5).attach(plain[1])
    train(*plain, range(6), lrs.ExponentialLR(plain[1], 0.8))
    scheduler = lrs.ExponentialLR(optimizer, 0.8)
    train(compiled, optimizer, range(2), scheduler)

    @torch.compile(backend=backend)
    def finish(loss):
        twice = loss * 2
        optimizer.step()
        return twice + model.d.bias.detach()

    for step in range(2, 6):
        optimizer.zero_grad()
        (loss := loss_of(model, step)).backward()
        with torch.compiler.set_stance("fail_on_recompile" if step > 3 else "default"):
            assert_close(finish(loss.detach()), loss * 2 + model.d.bias)
        scheduler.step()
    assert_alike((model, optimizer), plain)
    assert_close(ema.state_dict(), plain_ema.state_dict())


@check
def state_and_parameter_lists_may_be_reassigned(kind):
    ours, plain = pair(kind, 2)
    optimizer = ours[1]
    for group in optimizer.param_groups:
        group["params"] = list(group["params"])
    for p in parameters_of(optimizer):
        for key, value in optimizer.state.get(p, {}).items():
            optimizer.state[p][key] = value.clone() if torch.is_tensor(value) else value
    for run in (ours, plain):
        train(*run, [2, 3])
    assert_alike(ours, plain)
