"""Clipping and an attached EMA, when `step` is wrapped, overridden or replaced."""

import copy
import functools
import inspect
import pickle
import warnings
from contextlib import nullcontext
from types import MethodType

import pytest
import torch
from torch import nn

import truestep as ts
from tests.sameness import parameters, set_gradients

CLIP = 0.5


def model():
    return nn.ParameterList(parameters(shapes=[(5, 7), (5, 7), (9,)]))


def fresh(kind):
    """A class that a test may change."""
    return type(kind.__name__, (kind,), {})


KINDS = {
    "ours": lambda params, **clip: fresh(ts.optim.SGD)(params, lr=2.0, **clip),
    "fused": lambda params, **clip: ts.fuse(fresh(torch.optim.SGD)(params, lr=2.0), **clip),
    "torch": lambda params: fresh(torch.optim.SGD)(params, lr=2.0),
}


def clamp(optimizer):
    for p in optimizer.param_groups[0]["params"]:
        p.data.clamp_(-0.4, 0.4)


def descend(optimizer, closure=None):
    for p in optimizer.param_groups[0]["params"]:
        p.data.sub_(p.grad)


def on_instance(optimizer, decorate=lambda _: lambda step: step):
    inner = optimizer.step
    optimizer.step = decorate(inner)(lambda closure=None: (inner(closure), clamp(optimizer))[0])


def as_method(optimizer):
    def step(self, closure=None):
        type(self).step(self, closure)
        clamp(self)

    optimizer.step = MethodType(step, optimizer)


def with_wraps(optimizer):
    on_instance(optimizer, functools.wraps)


def with_scheduler(optimizer):
    torch.optim.lr_scheduler.ConstantLR(optimizer, 1.0)


def under_a_scheduler(optimizer):
    as_method(optimizer)
    with_scheduler(optimizer)


def over_a_scheduler(optimizer):
    with_scheduler(optimizer)
    with_wraps(optimizer)


def on_class(optimizer):
    inner = type(optimizer).step

    @functools.wraps(inner)
    def step(self, closure=None):
        inner(self, closure)
        clamp(self)

    type(optimizer).step = step


def in_a_new_class(optimizer):
    class Clamped(type(optimizer)):
        def step(self, closure=None):
            super().step(closure)
            clamp(self)

    optimizer.__class__ = Clamped


WRAPS = [on_instance, as_method, with_wraps, under_a_scheduler, over_a_scheduler]
WRAPS += [on_class, in_a_new_class]


def check(net, optimizer, attached, reference):
    """Against plain torch on a twin, with an EMA that is updated by hand."""
    twin = model()
    manual = ts.EMA(twin, 0.5)
    for step in range(4):
        for each in (net, twin):
            set_gradients(each, step)
        optimizer.step()
        reference(twin, step)
        manual.update()
        torch.testing.assert_close(net.state_dict(), twin.state_dict())
        torch.testing.assert_close(attached.state_dict(), manual.state_dict())
    assert attached.updates == 4


@pytest.mark.parametrize("is_attached_first", [False, True])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("wrap", WRAPS)
def test_a_wrapper_that_goes_on_after_the_step(wrap, kind, is_attached_first):
    net, clip = model(), {} if kind == "torch" else {"clip_grad_norm": CLIP}
    optimizer, ema = KINDS[kind](net.parameters(), **clip), ts.EMA(net, 0.5)
    if is_attached_first:
        ema.attach(optimizer)
    wrap(optimizer)
    is_late = wrap is on_class and is_attached_first and kind != "fused"
    is_late |= wrap is in_a_new_class and is_attached_first

    def reference(twin, _):
        nn.utils.clip_grad_norm_(twin.parameters(), CLIP if clip else torch.inf)
        plain = torch.optim.SGD(twin.parameters(), lr=2.0)
        plain.step()
        clamp(plain)

    with pytest.warns(ts.TruestepWarning, match="on the class") if is_late else nullcontext():
        check(net, optimizer, ema.attach(optimizer), reference)


def replaced_on_instance(kind, params, **clip):
    optimizer = KINDS[kind](params, **clip)
    return optimizer, lambda: setattr(optimizer, "step", MethodType(descend, optimizer))


def overridden(kind, params, **clip):
    base = ts.optim.SGD if kind == "ours" else torch.optim.SGD
    base([torch.ones(1)])  # so that `wraps` copies the mark that says the hooks are in
    step = functools.wraps(base.step)(lambda self: descend(self))
    return type("Own", (base,), {"step": step})(params, **clip), lambda: None


REPLACED = [(replaced_on_instance, kind) for kind in KINDS]
REPLACED += [(overridden, "ours"), (overridden, "torch")]


@pytest.mark.parametrize(("make", "kind"), REPLACED)
def test_a_step_of_the_users_own_is_averaged(make, kind):
    net = model()
    optimizer, replace = make(kind, net.parameters())
    ema = ts.EMA(net, 0.5).attach(optimizer)
    replace()
    check(net, optimizer, ema, lambda twin, _: descend(torch.optim.SGD(twin.parameters())))


@pytest.mark.parametrize(("make", "kind"), [each for each in REPLACED if each[1] != "torch"])
@pytest.mark.parametrize("option", [{"clip_grad_norm": CLIP}, {"skip_nonfinite": True}])
def test_a_step_that_cannot_be_clipped_is_an_error(make, kind, option):
    net = model()
    optimizer, replace = make(kind, net.parameters(), **option)
    replace()
    set_gradients(net, 0)
    with pytest.raises(ts.TruestepError, match="without clip_grad_norm"):
        optimizer.step()


def test_a_wrapper_that_stops_calling_the_step_later_is_noticed():
    net = model()
    optimizer = KINDS["ours"](net.parameters(), clip_grad_norm=CLIP)
    ema, inner = ts.EMA(net).attach(optimizer), optimizer.step
    optimizer.step = lambda: inner() if ema.updates < 2 else descend(optimizer)
    set_gradients(net, 0)
    optimizer.step()
    optimizer.step()
    with pytest.raises(ts.TruestepError, match="without clip_grad_norm"):
        optimizer.step()
    assert ema.updates == 3


def test_a_step_replaced_on_the_class_is_noticed_by_zero_grad():
    net = model()
    optimizer = KINDS["ours"](net.parameters(), clip_grad_norm=CLIP)
    type(optimizer).step = descend
    optimizer.zero_grad()
    set_gradients(net, 0)
    with pytest.raises(ts.TruestepError, match="replaced by descend"):
        optimizer.step()


@pytest.mark.parametrize("kind", KINDS)
def test_a_wrapper_counts_once_for_each_call_that_steps(kind):
    net, clip = model(), {} if kind == "torch" else {"clip_grad_norm": CLIP}
    optimizer = KINDS[kind](net.parameters(), **clip)
    ema, inner, counts = ts.EMA(net).attach(optimizer), optimizer.step, []
    optimizer.step = lambda times: [inner() for _ in range(times)]
    set_gradients(net, 0)
    for times in (0, 0, 1, 0, 2):
        optimizer.step(times)
        counts.append(ema.updates)
    del optimizer.step
    optimizer.step()
    assert [*counts, ema.updates] == [0, 0, 1, 1, 2, 3]


@pytest.mark.parametrize("kind", KINDS)
def test_schedulers_and_gradscaler_take_a_watched_step(kind):
    net, scaler = model(), torch.amp.GradScaler("cpu")
    optimizer = KINDS[kind](net.parameters())
    ema = ts.EMA(net).attach(optimizer)
    on_instance(optimizer)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for factor in (1, torch.inf, 1):
            optimizer.zero_grad()
            scaler.scale(net[0].sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
    assert ema.updates == 2 and optimizer.param_groups[0]["lr"] == 0.25


def test_other_optimizers_of_a_watched_class_are_as_they_were():
    net = model()
    watched = torch.optim.Adamax(net.parameters())
    function = torch.optim.Adamax.step
    ts.EMA(net).attach(watched)
    other = torch.optim.Adamax(model().parameters())
    assert torch.optim.Adamax.step is function is other.step.__func__ is watched.step.__func__
    assert list(inspect.signature(other.step).parameters) == ["closure"]
    assert type(pickle.loads(pickle.dumps(watched))) is type(watched) is torch.optim.Adamax
    twin, graphs = copy.deepcopy(other), []
    for each in (other, twin):
        set_gradients(each.param_groups[0]["params"], 0)
    torch.compile(lambda: other.step(), backend=lambda graph, _: graphs.append(graph) or graph)()
    twin.step()
    torch.testing.assert_close(other.param_groups[0]["params"], twin.param_groups[0]["params"])
    assert graphs
