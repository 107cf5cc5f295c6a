from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import truestep as ts
from tests.backward.runs import assert_same_runs, inside_step, plain_step, start
from tests.backward.test_results import Counting, fused, slow
from tests.sameness import assert_identical, contents


class Clamping(ts.optim.SGD):
    def step(self):
        super().step()
        self.param_groups[0]["params"][0].data.clamp_(-1, 1)


class Noisy(Counting):
    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.add_(torch.randn_like(p))


class Averaging(Counting):
    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            params = [p for p in group["params"] if p.grad is not None]
            for p in params:
                p.sub_(p.grad, alpha=1 / len(params))


class GlobalNorm(Counting):
    @torch.no_grad()
    def step(self):
        params = [p for g in self.param_groups for p in g["params"] if p.grad is not None]
        norm = sum(p.grad.square().sum() for p in params).sqrt()
        for p in params:
            p.sub_(p.grad / norm)


class NoisyRule(ts.optim.RuleOptimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    @staticmethod
    def rule(param, grad, state, *, lr):
        return param - lr * grad + torch.randn_like(param)


@pytest.mark.filterwarnings("ignore::truestep.TruestepWarning")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (partial(ts.optim.SGD, clip_grad_norm=1.0), "Pass grad_norm="),
        (partial(ts.optim.SGD, skip_nonfinite=True), "skip_nonfinite"),
        (partial(ts.optim.SGD, differentiable=True), "differentiable"),
        (partial(ts.optim.Prodigy, d0=1e-5), "sums over all parameters"),
        (torch.optim.SGD, "Pass it to ts.fuse"),
        (Clamping, "overridden"),
        (NoisyRule, "cannot be traced"),
        (lambda params: ts.fuse(Noisy(params)), "cannot be taken in parts"),
        (fused(Averaging), "which others have a gradient"),
        (fused(GlobalNorm), "needs all gradients"),
    ],
)
def test_what_needs_all_gradients_is_refused_before_anything_changes(make, message):
    model, optimizer = start(make)
    before = contents(optimizer)
    with pytest.raises(ts.TruestepError, match=message):
        inside_step(optimizer, model(0))
    assert_identical(contents(optimizer), before)
    assert not optimizer.state and all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize("scale", [lambda s, x: s.scale(x) / 4, slow(lambda s, x: s.scale([x])[0])])
def test_a_scaled_loss_is_refused_and_another_loss_is_not(scale):
    ours, plain = start(ts.optim.SGD), start(ts.optim.SGD)
    inside_step(ours[1], ours[0](0))
    before, scaler = contents(ours[1]), torch.amp.GradScaler("cpu")
    with pytest.raises(ts.TruestepError, match="GradScaler"):
        inside_step(ours[1], scale(scaler, plain[0](0)))
    assert_identical(contents(ours[1]), before)
    inside_step(ours[1], ours[0](1) * torch.tensor(0.5))


def test_bad_state_and_shared_memory_are_refused_on_entry():
    model, optimizer = start(ts.optim.AdamW)
    inside_step(optimizer, model(0))
    optimizer.state[model.embedding.weight]["exp_avg"] = torch.zeros(3)
    with pytest.raises(ts.TruestepError, match=r"exp_avg.* of embedding.weight has shape \(3,\)"):
        ts.step_in_backward(optimizer).__enter__()
    model, optimizer = start(ts.optim.SGD)
    model.heads[0].bias.data = model.block[2].bias.data
    with pytest.raises(ts.TruestepError, match="share memory"):
        ts.step_in_backward(optimizer).__enter__()


def test_misuse_before_the_first_bucket_changes_nothing():
    (model, optimizer), plain = start(ts.optim.SGD), start(ts.optim.SGD)
    other = ts.optim.SGD(model.parameters())

    def set_rate():
        optimizer.param_groups[0]["lr"] *= 2
        try:
            model(0).backward()
        finally:
            optimizer.param_groups[0]["lr"] /= 2

    for misuse, message in [
        (optimizer.step, "Leave that call out"),
        (ts.step_in_backward(other).__enter__, "another open"),
        (lambda: model(0).backward(create_graph=True), "create_graph"),
        (set_rate, "param_groups have changed"),
    ]:
        with pytest.raises(ts.TruestepError, match=message), ts.step_in_backward(optimizer):
            misuse()
    with pytest.raises(ValueError, match="bucket_bytes"):
        inside_step(optimizer, None, bucket_bytes=-1)
    with pytest.raises(ValueError, match="grad_norm"):
        inside_step(optimizer, None, grad_norm=1.0)
    with pytest.raises(ZeroDivisionError), ts.step_in_backward(optimizer):
        raise ZeroDivisionError
    model.zero_grad()
    model.norm.reset_running_stats()
    inside_step(optimizer, model(0))
    plain_step(plain[1], plain[0](0))
    assert_same_runs((model, optimizer), plain)


@pytest.mark.parametrize("bucket_bytes", [0, 10**9])
def test_a_second_gradient_is_an_error(bucket_bytes):
    model, optimizer = start(ts.optim.SGD)
    with (
        pytest.raises(ts.TruestepError, match=r"partly updated.*heads\.0\.\w+ has had a second"),
        ts.step_in_backward(optimizer, bucket_bytes=bucket_bytes),
    ):
        model(0).backward()
        model(2).backward()


@pytest.mark.parametrize("make", [ts.optim.AdamW, fused(Counting)], ids=["rule", "fused"])
@pytest.mark.parametrize("is_caught", [False, True])
def test_a_backward_that_raises_halfway_says_so(make, is_caught, tmp_path):
    model, optimizer = start(make)
    model.block[0].weight.register_hook(lambda _: 1 / 0)
    with (
        pytest.raises(ts.TruestepError, match=r"partly updated.*ZeroDivisionError") as failure,
        ts.step_in_backward(optimizer, bucket_bytes=0),
    ):
        try:
            model(0).backward()
        except ZeroDivisionError:
            if not is_caught:
                raise
    assert isinstance(failure.value.__cause__, ZeroDivisionError)
    assert model.norm.weight in optimizer.state and model.embedding.weight not in optimizer.state
    assert all(type(p) is nn.Parameter for p in model.parameters())
    with pytest.raises(ts.TruestepError, match="half updated"):
        ts.save(tmp_path, {"model": model})


@pytest.mark.parametrize(
    "use",
    [
        lambda x, w: x @ w.detach(),
        lambda x, w: x @ w.data,
        lambda x, w: x @ (2 * w).detach(),
        lambda x, w: x * w.sum().item(),
        lambda x, w: x @ torch.no_grad()(torch.neg)(w),
    ],
)
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_recomputation_from_a_stepped_weight_is_an_error(use, use_reentrant):
    first, last = nn.Linear(3, 3), nn.Linear(3, 3)
    optimizer = ts.optim.SGD(nn.Sequential(first, last).named_parameters())
    x = first(torch.ones(3))
    x = checkpoint(lambda x: use(x, last.weight).sin(), x, use_reentrant=use_reentrant)
    with pytest.raises(ts.TruestepError, match=r"uses 1\.weight without a gradient"):
        inside_step(optimizer, last(x).sum(), bucket_bytes=0)
