import math

import pytest
import torch

import truestep as ts
from tests.sameness import (
    BACKEND_OF,
    FORMS,
    assert_identical,
    assert_ran_on,
    assert_same,
    contents,
    parameters,
    set_gradients,
    train,
)


def clipped_by_torch(dtype, threshold):
    params = parameters(dtype)
    optimizer = torch.optim.NAdam([{"params": params[:3]}, {"params": params[3:], "lr": 0.1}])
    optimizer.register_step_pre_hook(
        lambda *_: setattr(
            optimizer, "grad_norm", torch.nn.utils.clip_grad_norm_(params, threshold)
        )
    )
    return train(optimizer, 5)


@pytest.mark.parametrize("threshold", [0.5, 1e3, math.inf])
@pytest.mark.parametrize("form", FORMS)
def test_clipping_gives_torchs_result_and_leaves_the_gradients(form, threshold):
    exact = clipped_by_torch(torch.float64, threshold)
    for dtype in torch.float64, torch.float32:
        params, twins = parameters(dtype), parameters(dtype)
        groups = [{"params": params[:3]}, {"params": params[3:], "lr": 0.1}]
        optimizer = train(ts.optim.NAdam(groups, clip_grad_norm=threshold, **FORMS[form]), 5)
        assert_ran_on(optimizer, BACKEND_OF.get(form, form))
        if dtype == torch.float64:
            assert_same(contents(optimizer), contents(exact))
        else:
            plain = clipped_by_torch(dtype, threshold)
            assert_same(contents(optimizer), contents(plain), contents(exact))
        torch.testing.assert_close(optimizer.grad_norm, exact.grad_norm.to(dtype))
        set_gradients(twins, 4, idle=True)
        assert_identical(*(dict(enumerate(p.grad for p in each)) for each in (params, twins)))


def test_the_norm_is_summed_in_float64():
    param = torch.zeros(3_000_000)
    param.grad = torch.full_like(param, 1e20)
    optimizer = ts.optim.SGD([param], clip_grad_norm=1.0)
    optimizer.step()
    assert optimizer.grad_norm == param.grad.double().norm().float()


@pytest.mark.parametrize("threshold", [0, -1.0, math.nan, "1", True])
def test_a_threshold_must_be_above_zero(threshold):
    with pytest.raises(ValueError, match="None for no clipping"):
        ts.optim.AdamW(parameters(), clip_grad_norm=threshold)


@pytest.mark.filterwarnings("ignore::truestep.TruestepWarning")
@pytest.mark.parametrize("bad", [math.inf, math.nan])
@pytest.mark.parametrize("form", [*FORMS.values(), {"capturable": True, "foreach": True}])
@pytest.mark.parametrize(
    ("name", "options"), [("Lamb", {}), ("SGD", {"momentum": 0.9, "dampening": 0.5})]
)
def test_a_step_with_a_norm_that_is_not_finite_leaves_no_trace(name, options, form, bad):
    def make():
        return getattr(ts.optim, name)(parameters(), skip_nonfinite=True, **options, **form)

    optimizer, undisturbed = make(), make()
    params = optimizer.param_groups[0]["params"]
    for step in range(3):
        set_gradients(params, step)
        params[2].grad[3] = bad
        optimizer.step()
        assert optimizer.skipped and not optimizer.grad_norm.isfinite()
        assert_identical(contents(optimizer), contents(undisturbed))
        for each in optimizer, undisturbed:
            assert not train(each, 1, step, idle=False).skipped


def test_a_skipped_step_warns():
    param = torch.ones(2)
    param.grad = torch.tensor([1.0, math.inf])
    with pytest.warns(ts.TruestepWarning, match="skipped"):
        ts.optim.AdamW([param], clip_grad_norm=1.0, skip_nonfinite=True).step()


def test_one_norm_serves_several_optimizers():
    params, twins = parameters(torch.float64), parameters(torch.float64)
    ours = (
        ts.optim.AdamW(params[:3], clip_grad_norm=1.0),
        ts.optim.SGD(params[3:], clip_grad_norm=1),
    )
    theirs = torch.optim.AdamW(twins[:3]), torch.optim.SGD(twins[3:])
    for step in range(3):
        set_gradients(params, step)
        set_gradients(twins, step)
        norm = ts.grad_norm(*ours)
        torch.testing.assert_close(ts.grad_norm(*theirs, theirs[0]), norm, rtol=1e-14, atol=0)
        torch.nn.utils.clip_grad_norm_(twins, 1.0)
        for mine, plain in zip(ours, theirs):
            mine.step(grad_norm=norm)
            plain.step()
            assert mine.grad_norm is norm
    assert_same(dict(enumerate(params)), dict(enumerate(twins)))


def test_a_norm_without_a_use_is_refused():
    with pytest.raises(ValueError, match="needs clip_grad_norm"):
        ts.optim.SGD(parameters()).step(grad_norm=1.0)


def test_without_gradients_the_norm_is_zero():
    optimizer = ts.optim.AdamW(parameters(), clip_grad_norm=1.0)
    optimizer.step()
    assert optimizer.grad_norm == 0 and not optimizer.state


def test_a_step_that_the_scaler_skips_leaves_no_trace():
    def run(cls):
        param = torch.nn.Parameter(torch.arange(20.0))
        optimizer, scaler = cls([param], momentum=0.9, dampening=0.5), torch.amp.GradScaler("cpu")
        for factor in (math.inf, 1.0, 2.0):
            optimizer.zero_grad()
            scaler.scale((param * factor).square().sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        return contents(optimizer)

    assert_identical(run(ts.optim.SGD), run(torch.optim.SGD))


def test_a_sparse_gradient_counts_in_the_norm_with_its_repeats_summed():
    table, bias = torch.zeros(5, 2), torch.zeros(1)
    table.grad = torch.sparse_coo_tensor(
        [[1, 1]], [[1.0, 0], [2, 0]], (5, 2), check_invariants=True
    )
    bias.grad = torch.tensor([4.0])
    optimizer = ts.optim.SGD([table, bias], lr=1.0, clip_grad_norm=2.5)
    optimizer.step()
    assert optimizer.grad_norm == 5
    assert [table[1, 0], bias[0]] == pytest.approx([-1.5, -2], rel=1e-6)
