"""Muon against torch's class and a float64 run, and variants that users write."""

import copy
import math

import pytest
import torch
from torch import nn

import truestep as ts
from truestep.engine import calls
from truestep.optim import matrices

SHAPES = [(7, 9), (7, 9), (40, 6), (5, 33), (1, 12), (12, 1), (16, 16)]
FORMS = {
    "cpu": {},
    "foreach": {"foreach": True},
    "loop": {"foreach": False, "fused": False},
}


def make(shapes=SHAPES, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [nn.Parameter(torch.randn(s, generator=generator).to(dtype)) for s in shapes]


def train(optimizer, steps=range(3)):
    params = [p for group in optimizer.param_groups for p in group["params"]]
    for step in steps:
        generator = torch.Generator().manual_seed(step + 1)
        for p in params:
            p.grad = torch.randn(p.numel(), generator=generator).view(p.shape).to(p.dtype)
        optimizer.step()
    return [p.detach().clone() for p in params]


def exact_iteration(matrix, coefficients, steps, eps):
    (a, b, c), x = coefficients, matrix.double()
    x = x / x.norm().clamp(min=eps)
    for _ in range(steps):
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


def backends(optimizer):
    return {outcome.backend for outcome in optimizer._truestep.outcomes()}


@pytest.mark.parametrize("in_bfloat16", [False, True])
@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("cpu", {}),
        ("cpu", {"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "weight_decay": 0}),
        ("cpu", {"ns_steps": 12, "ns_coefficients": (1.875, -1.25, 0.375), "eps": 10.0}),
        ("foreach", {}),
        ("loop", {"ns_steps": 7}),
    ],
)
def test_it_is_as_near_to_float64_as_torchs(form, options, in_bfloat16, monkeypatch):
    monkeypatch.setattr(matrices, "cpu_multiplies_bfloat16", lambda: in_bfloat16)
    ours = ts.optim.Muon(make(), lr=0.1, **options, **FORMS[form])
    theirs = torch.optim.Muon(make(), lr=0.1, **options)
    found, expected = train(ours), train(theirs)
    monkeypatch.setattr(torch.optim._muon, "_zeropower_via_newtonschulz", exact_iteration)
    exact = train(torch.optim.Muon(make(dtype=torch.float64), lr=0.1, **options))
    assert backends(ours) == {form}
    for one, other, right in zip(found, expected, exact):
        assert (one - right).norm() <= 1.5 * (other - right).norm()
    torch.testing.assert_close(
        ours.state_dict()["state"], theirs.state_dict()["state"], atol=0, rtol=0
    )
    assert ours.defaults.keys() - FORMS[form].keys() == theirs.defaults.keys()


@pytest.mark.parametrize("rank", [1, 3])
@pytest.mark.parametrize("steps", [5, 11])
def test_the_gram_iteration_holds_for_matrices_of_low_rank(rank, steps, monkeypatch):
    monkeypatch.setattr(matrices, "cpu_multiplies_bfloat16", lambda: False)
    torch.manual_seed(0)
    matrix = (torch.randn(12, rank) @ torch.randn(rank, 200)).bfloat16()
    arguments = matrices.COEFFICIENTS, steps, 1e-7
    for x in (matrix, matrix.T):
        exact = exact_iteration(x, *arguments)
        theirs = torch.optim._muon._zeropower_via_newtonschulz(x.clone(), *arguments)
        found = ts.optim.Muon.orthogonalize(x, *arguments)
        assert (found - exact).norm() <= (theirs - exact).norm()


def test_state_dicts_go_both_ways():
    for first, second in [(ts.optim.Muon, torch.optim.Muon), (torch.optim.Muon, ts.optim.Muon)]:
        saved, loaded = first(make(), momentum=0.8), second(make())
        train(saved)
        loaded.load_state_dict(copy.deepcopy(saved.state_dict()))
        for optimizer in (saved, loaded):
            train(optimizer, [3])
        torch.testing.assert_close(loaded.state_dict()["state"], saved.state_dict()["state"])


def test_a_group_without_muon_is_adamw():
    params, plain = make([(7, 9), (33,), (5, 4), ()]), make([(7, 9), (33,), (5, 4), ()])
    groups = [{"params": params[:1]}, {"params": params[1:3], "use_muon": False}]
    optimizer = ts.optim.Muon(groups, lr=0.01, weight_decay=0.3)
    own = {"betas": (0.5, 0.6), "eps": 0.1, "lr": 0.2}
    optimizer.add_param_group({"params": params[3:], "use_muon": False} | own)
    groups = [{"params": plain[:3]}, {"params": plain[3:]} | own]
    expected = train(torch.optim.AdamW(groups, lr=0.01, weight_decay=0.3))
    torch.testing.assert_close(train(optimizer)[1:], expected[1:])
    assert backends(optimizer) == {"cpu"}

    resumed = copy.deepcopy(optimizer)
    resumed.load_state_dict(optimizer.state_dict())
    torch.testing.assert_close(train(resumed, [3]), train(optimizer, [3]), atol=0, rtol=0)
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10, max_momentum=0.7)
    assert optimizer.param_groups[0]["momentum"] == 0.7
    assert optimizer.param_groups[1]["betas"] == (0.9, 0.999)


@pytest.mark.parametrize("form", ["cpu", "loop"])
def test_kernels_are_flattened_whatever_their_layout(form):
    shapes = [(6, 3, 3, 3), (40, 2, 5), (4, 2, 1, 3, 2), (0, 4), (5, 7)]
    params = make(shapes)
    params[0].data = params[0].data.to(memory_format=torch.channels_last)
    params[4].data = params[4].data.T.contiguous().T
    flat = make([(shape[0], math.prod(shape[1:])) for shape in shapes])
    found = train(ts.optim.Muon(params, lr=0.1, **FORMS[form]))
    expected = train(ts.optim.Muon(flat, lr=0.1, **FORMS[form]))
    torch.testing.assert_close([p.flatten(1) for p in found], expected, atol=0, rtol=0)


def test_other_shapes_and_bad_options_are_refused():
    model = nn.Linear(3, 4)
    with pytest.raises(ValueError, match=r'bias has shape \(4,\).*"use_muon": False'):
        ts.optim.Muon(model.named_parameters())
    optimizer = ts.optim.Muon([model.weight])
    with pytest.raises(ValueError, match="has shape"):
        optimizer.add_param_group({"params": [model.bias]})
    assert len(optimizer.param_groups) == 1
    with pytest.raises(RuntimeError, match="complex"):
        ts.optim.Muon(make([(2, 3)], torch.complex64))
    for bad in [{"ns_steps": 100}, {"ns_coefficients": (1, 2)}, {"adjust_lr_fn": "x"}]:
        with pytest.raises(ValueError, match=next(iter(bad))):
            ts.optim.Muon([model.weight], **bad)

    optimizer.add_param_group({"params": [model.bias], "use_muon": False})
    optimizer.param_groups[1]["use_muon"] = True
    before = model.weight.detach().clone()
    with pytest.raises(ValueError, match=r"\[1\].* has shape \(4,\)"):
        train(optimizer)
    assert torch.equal(model.weight, before) and not optimizer.state


def test_state_of_the_wrong_shape_changes_nothing(monkeypatch):
    monkeypatch.setattr(calls, "ROUND_ON_CPU", 1)
    optimizer = ts.optim.Muon(params := make())
    before = train(optimizer)
    optimizer.state[params[5]]["momentum_buffer"] = torch.zeros(1, 12)
    with pytest.raises(ts.TruestepError, match=r"momentum_buffer.*\[5\] has shape \(1, 12\)"):
        optimizer.step()
    torch.testing.assert_close(params, before, atol=0, rtol=0)


def test_clipping_and_an_ema_are_those_of_the_plain_code():
    model, plain = nn.ParameterList(make()), nn.ParameterList(make())
    optimizer = ts.optim.Muon(model.parameters(), lr=0.1, clip_grad_norm=2.0, skip_nonfinite=True)
    ema, plain_ema = ts.EMA(model, 0.5).attach(optimizer), ts.EMA(plain, 0.5)
    reference = ts.optim.Muon(plain.parameters(), lr=0.1)
    reference.register_step_pre_hook(lambda *_: nn.utils.clip_grad_norm_(plain, 2.0) and None)
    reference.register_step_post_hook(lambda *_: plain_ema.update())
    torch.testing.assert_close(train(optimizer), train(reference), atol=1e-3, rtol=0)
    torch.testing.assert_close(optimizer.state_dict()["state"], reference.state_dict()["state"])
    for name, _ in model.named_parameters():
        torch.testing.assert_close(ema[name], plain_ema[name], atol=1e-3, rtol=0)
    assert backends(optimizer) == {"cpu"}


STACKS = []


@ts.optim.Muon.on_matrices
def reverse_columns(stack, factor, *, times):
    STACKS.append(tuple(stack.shape))
    for _ in range(times):
        stack = stack.flip(-1) * factor
    return stack


class Variant(ts.optim.Muon):
    @staticmethod
    def rule(param, grad, state, *, lr, momentum, ns_steps):
        state["momentum_buffer"] = state["momentum_buffer"] * momentum + grad
        update = reverse_columns(state["momentum_buffer"], momentum, times=ns_steps)
        update = update / update.norm(dim=1, keepdim=True)
        return param - lr * reverse_columns(update * grad, 2.0, times=1)


def test_a_variant_runs_on_the_kernels_in_stacks_of_bounded_size(monkeypatch):
    monkeypatch.setattr(calls, "ROUND_ON_CPU", 200)
    shapes = [(7, 9)] * 7 + [(20, 30)]
    expected = train(Variant(make(shapes), lr=0.1, **FORMS["loop"]))
    STACKS.clear()
    found = train(optimizer := Variant(make(shapes), lr=0.1))
    torch.testing.assert_close(found, expected)
    assert backends(optimizer) == {"cpu"}
    assert STACKS[:8:2] == [(1, 20, 30), (3, 7, 9), (3, 7, 9), (1, 7, 9)]
    assert "reverse_columns" in ts.explain(optimizer).program


def test_a_function_that_returns_another_shape_is_an_error():
    class Wrong(ts.optim.Muon):
        @staticmethod
        def rule(param, grad, state):
            return param - ts.optim.Muon.on_matrices(torch.sum)(grad)

    params = make()
    with pytest.raises(ValueError, match="sum must return a tensor of the shape"):
        train(Wrong(params))
    torch.testing.assert_close(params, make(), atol=0, rtol=0)


def test_autocast_does_not_reach_the_products():
    expected = train(ts.optim.Muon(make(), lr=0.1))
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(train(ts.optim.Muon(make(), lr=0.1)), expected, atol=0, rtol=0)


def test_it_is_differentiable():
    lr, (weights,) = torch.tensor(0.1, requires_grad=True), make([(4, 9)])
    param = weights.clone()
    param.grad = grad = torch.randn(4, 9, requires_grad=True)
    ts.optim.Muon([param], lr=lr, weight_decay=0, differentiable=True).step()
    by_lr, by_grad = torch.autograd.grad(param.sum(), [lr, grad])
    torch.testing.assert_close(by_lr, (param - weights).sum() / lr)
    assert by_grad.abs().sum() > 0
