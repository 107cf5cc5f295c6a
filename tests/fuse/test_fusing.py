"""A fused optimizer behaves as it did before."""

import copy
import math
import pickle
import warnings
from importlib.util import find_spec

import pytest
import torch
import torch_optimizer
from torch.optim.lr_scheduler import OneCycleLR
from torch.optim.optimizer import register_optimizer_step_post_hook

import truestep as ts
from tests.fuse.twins import (
    assert_alike,
    assert_fuses,
    everything,
    our_warnings,
    params_of,
    per_parameter,
    take_steps,
    twins,
    weights,
)
from tests.sameness import Unfusable, set_gradients

Lamb = torch_optimizer.Lamb


def test_it_is_the_same_object_and_fusing_twice_is_harmless():
    plain, fused = Lamb(weights()), Lamb(weights())
    assert ts.fuse(fused, strict=True) is fused
    kind = type(fused)
    assert type(ts.fuse(fused)) is kind
    assert isinstance(fused, Lamb)
    assert repr(fused) == repr(plain)
    take_steps((plain, fused), 2)


def test_a_second_call_changes_only_the_options_that_it_is_given():
    noisy = per_parameter(lambda self, p, state: p.add_(torch.randn_like(p)))(weights())
    set_gradients(params_of(noisy), 0)
    with pytest.raises(ts.TruestepError, match="strict=False"):
        ts.fuse(ts.fuse(noisy, strict=True), clip_grad_norm=1.0).step()
    with pytest.warns(ts.TruestepWarning, match="runs unfused"):
        ts.fuse(noisy, strict=False).step()
    assert noisy.grad_norm > 0


def test_bad_arguments_change_nothing():
    optimizer = Lamb(weights())
    with pytest.raises(ValueError, match="clip_grad_norm"):
        ts.fuse(optimizer, clip_grad_norm=0)
    optimizer.grad_norm = lambda: 1
    with pytest.raises(ts.TruestepError, match="'grad_norm' of its own"):
        ts.fuse(optimizer, clip_grad_norm=1)
    assert type(optimizer) is Lamb
    with pytest.raises(TypeError, match="not type"):
        ts.fuse(Lamb)


def test_a_built_in_only_gets_the_options():
    optimizer = ts.fuse(ts.optim.AdamW(params := weights()), clip_grad_norm=1.0)
    assert type(optimizer) is ts.optim.AdamW
    set_gradients(params, 0)
    optimizer.step()
    assert optimizer.grad_norm > 1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_stay_fused_with_their_options(duplicate):
    pair = twins(torch.optim.Adam, strict=True, clip_grad_norm=1e9)
    take_steps(pair, 2)
    copies = [duplicate(optimizer) for optimizer in pair]
    take_steps(copies, 1, first=2)
    assert ts.explain(copies[1]).fused_fraction == 1
    assert copies[1].grad_norm > 0
    take_steps(pair, 1, first=2)


def test_state_dicts_load_both_ways():
    plain, fused = assert_fuses(Lamb, steps=2)
    saved = [copy.deepcopy(optimizer.state_dict()) for optimizer in (plain, fused)]
    assert_alike(saved[1], saved[0])
    plain.load_state_dict(saved[1])
    fused.load_state_dict(saved[0])
    take_steps((plain, fused), 2, first=2)


def test_added_groups():
    pair = assert_fuses(Lamb, steps=2)
    for optimizer in pair:
        optimizer.add_param_group({"params": weights(shapes=[(3,), (4, 2)]), "lr": 0.5})
    take_steps(pair, 2, first=2)


@pytest.mark.parametrize("scheduler_first", [True, False])
def test_a_scheduler_made_before_or_after(scheduler_first):
    pair = [torch.optim.Adam(weights()) for _ in range(2)]
    if not scheduler_first:
        ts.fuse(pair[1], strict=True)
    schedulers = [OneCycleLR(optimizer, 0.1, total_steps=9) for optimizer in pair]
    ts.fuse(pair[1], strict=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for step in range(4):
            take_steps(pair, 1, first=step)
            for scheduler in schedulers:
                scheduler.step()
    assert ts.explain(pair[1]).fused_fraction == 1


def test_a_step_that_was_patched_on_the_instance_is_kept():
    def patched(params):
        optimizer = torch.optim.SGD(params, lr=0.1)
        inner = optimizer.step
        optimizer.step = lambda: (inner(), inner())[1]
        return optimizer

    assert_fuses(patched)


def test_a_tensor_lr_is_read_at_each_step():
    pair = twins(lambda p: torch.optim.Adam(p, lr=torch.tensor(0.1, dtype=torch.float64)))
    for step in range(3):
        take_steps(pair, 1, first=step)
        for optimizer in pair:
            optimizer.param_groups[0]["lr"].mul_(0.5)
    assert ts.explain(pair[1]).fused_fraction == 1


class Derived(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize("kind", [Lamb, Derived])
def test_hooks_fire_once_and_see_the_real_tensors(kind):
    torch.optim.SGD(weights())
    params, seen = weights(), []
    optimizer = kind(params)
    optimizer.register_step_pre_hook(lambda o, *_: seen.append(params_of(o)[0].sum().item()))
    ts.fuse(optimizer, strict=True)
    optimizer.register_step_post_hook(lambda o, *_: seen.append(params_of(o)[0].sum().item()))
    set_gradients(params, 0)
    before = params[0].sum().item()
    optimizer.step()
    assert seen == [before, params[0].sum().item()]


def test_a_global_hook_fires_once():
    seen = []
    with register_optimizer_step_post_hook(lambda optimizer, *_: seen.append(optimizer)):
        pair = assert_fuses(Lamb, steps=1)
    assert seen == list(pair)


def test_the_hooks_of_a_wrapped_optimizer_fire_once_on_real_tensors():
    inner, seen = torch.optim.SGD(params := weights()), []
    inner.register_step_post_hook(lambda o, *_: seen.append(len(params_of(o))))
    optimizer = ts.fuse(torch_optimizer.Lookahead(inner))
    set_gradients(params, 0)
    with pytest.warns(ts.TruestepWarning, match="hooks"):
        optimizer.step()
    assert seen == [len(params)]


def run_with_closure(optimizer, steps=3, clip=None):
    params, losses = params_of(optimizer), []

    def closure():
        optimizer.zero_grad()
        loss = sum(((p - index) ** 2).sum() for index, p in enumerate(params))
        loss.backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(params, clip)
        losses.append(loss.item())
        return loss

    returned = [optimizer.step(closure).item() for _ in range(steps)]
    return losses, returned, [p.detach() for p in params]


class Ascending(torch.optim.SGD):
    """Calls its closure where the weights are not where they were."""

    def step(self, closure):
        with torch.no_grad():
            for p in params_of(self):
                p.add_(0.01)
        loss = closure()
        super().step()
        return loss


class Decorating(torch.optim.SGD):
    def step(self, closure):
        return super().step(torch.enable_grad()(closure))


class Twice(torch.optim.SGD):
    def step(self, closure):
        super().step(closure)
        return super().step(closure)


@pytest.mark.parametrize("clip", [None, 0.5])
@pytest.mark.parametrize(
    ("kind", "backend"),
    [
        (Lamb, "cpu"),
        (Decorating, "cpu"),
        (lambda params: torch.optim.LBFGS(params, max_iter=3), "original"),
        (Ascending, "original"),
        (Twice, "original"),
    ],
)
def test_a_closure_runs_on_real_tensors_as_often_as_unfused(kind, backend, clip):
    plain, fused = twins(kind, clip_grad_norm=clip)
    with our_warnings() as messages:
        assert_alike(run_with_closure(fused), run_with_closure(plain, clip=clip), 1e-10)
    assert ts.explain(fused).backend == backend
    assert len(messages) == (backend == "original")


def test_the_step_may_read_its_loss():
    class Polyak(torch.optim.SGD):
        def step(self, closure):
            loss = closure()
            self.param_groups[0]["lr"] = 1 / float(loss.detach())
            super().step()
            return loss

    plain, fused = twins(Polyak, strict=True)
    assert_alike(run_with_closure(fused), run_with_closure(plain))


def keeping(self, p, state):
    p.sub_(state.get("last", p.grad), alpha=0.1)
    state["last"] = p.grad


@pytest.mark.parametrize(
    ("kind", "backend"),
    [(Lamb, "cpu"), (Unfusable, "original"), (per_parameter(keeping), "original")],
)
def test_clipping_equals_clipping_before_the_step(kind, backend):
    plain, fused = twins(kind, clip_grad_norm=0.7)
    with our_warnings():
        for step in range(3):
            for optimizer in (plain, fused):
                set_gradients(params_of(optimizer), step)
            norm = torch.nn.utils.clip_grad_norm_(params_of(plain), 0.7)
            plain.step()
            fused.step()
            assert_alike(fused.grad_norm, norm)
    found, expected = everything(fused), everything(plain)
    if backend == "cpu":
        del found["grad"], expected["grad"]
    assert_alike(found, expected)
    assert ts.explain(fused).backend == backend


@pytest.mark.parametrize("kind", [Lamb, Unfusable])
@pytest.mark.parametrize("with_closure", [False, True])
def test_a_skipped_step_leaves_no_trace(kind, with_closure):
    optimizer = ts.fuse(kind(params := weights()), skip_nonfinite=True)
    closure = (lambda: 3.0) if with_closure else None
    with our_warnings():
        for step in range(5):
            set_gradients(params, step)
            params[2].grad[0, 0] = math.inf if step % 2 == 0 else 0
            before = everything(optimizer)
            assert optimizer.step(closure) == (3.0 if with_closure else None)
            assert bool(optimizer.skipped) == (step % 2 == 0)
            if optimizer.skipped:
                assert_alike(everything(optimizer), before, 0)


def test_a_given_norm_is_used():
    optimizer = ts.fuse(torch.optim.SGD([p := torch.zeros(3)], lr=1), clip_grad_norm=1.0)
    p.grad = torch.ones(3)
    optimizer.step(grad_norm=4.0)
    torch.testing.assert_close(p, torch.full((3,), -0.25))


@pytest.mark.parametrize("clip", [None, 0.5])
@pytest.mark.parametrize("options", [{"fused": True}, {}])
def test_grad_scaler_and_an_attached_average(options, clip):
    runs = []
    for fused in (False, True):
        model = torch.nn.ParameterList(weights(torch.float32))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, **options)
        scaler, ema = torch.amp.GradScaler("cpu"), ts.EMA(model, decay=0.5)
        if fused:
            ema.attach(ts.fuse(optimizer, clip_grad_norm=clip))
        for step in range(4):
            optimizer.zero_grad()
            loss = sum(((p - 1) ** 2).sum() for p in model) * (math.inf if step % 2 == 0 else 1)
            scaler.scale(loss).backward()
            if clip and not fused:
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
            with our_warnings():
                scaler.step(optimizer)
            scaler.update()
            if step % 2 and not fused:
                ema.update()
        runs.append([ema.updates, dict(ema.state_dict()), list(optimizer.state.values())])
    assert_alike(runs[1], runs[0], 1e-5)


@pytest.mark.parametrize("option", ["foreach", "fused", "capturable", "differentiable"])
def test_loading_keeps_the_form(option):
    pair = twins(torch.optim.Adam, strict=True)
    take_steps(pair, 1)
    saved = copy.deepcopy(pair[0].state_dict())
    pair[0].load_state_dict(copy.deepcopy(saved))
    saved["param_groups"][0][option] = True
    pair[1].load_state_dict(saved)
    take_steps(pair, 1, first=1)


def test_loading_puts_the_counter_where_the_form_needs_it():
    source = torch.optim.Adam(params := weights(shapes=[(3,)]))
    set_gradients(params, 0)
    source.step()
    parameter = torch.nn.Parameter(torch.empty(3, device="meta"))
    optimizer = ts.fuse(torch.optim.Adam([parameter], capturable=True))
    optimizer.load_state_dict(source.state_dict())
    assert optimizer.param_groups[0]["capturable"]
    assert optimizer.state[parameter]["step"].is_meta


def test_the_loop_back_end_runs_the_original(monkeypatch):
    monkeypatch.setenv("TRUESTEP_BACKEND", "loop")
    pair = twins(Lamb, strict=True)
    take_steps(pair, 2, error=0)
    assert ts.explain(pair[1]).reasons == ("TRUESTEP_BACKEND is loop",)


@pytest.mark.parametrize("backend", ["foreach", "triton"])
def test_other_back_ends_run_the_program(backend, monkeypatch):
    if backend == "triton" and (torch.cuda.is_available() or not find_spec("triton")):
        pytest.skip("needs Triton's interpreter")
    if backend == "triton":
        pytest.importorskip("triton", "3.6")
    monkeypatch.setenv("TRUESTEP_BACKEND", backend)
    pair = twins(Lamb, lambda: weights(shapes=[(5, 7), (9,), (9,)]), strict=True)
    take_steps(pair, 2)
    assert ts.explain(pair[1]).backend == backend


def test_a_step_inside_a_compiled_function():
    plain, fused = twins(Lamb, strict=True)
    compiled = torch.compile(lambda: fused.step(), backend="eager")
    for step in range(2):
        for optimizer, call in ((plain, plain.step), (fused, compiled)):
            set_gradients(params_of(optimizer), step)
            call()
    assert_alike(everything(fused), everything(plain))
    assert ts.explain(fused).fused_fraction == 1
