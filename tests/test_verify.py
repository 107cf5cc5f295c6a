import random
import re
from functools import partial

import numpy as np
import pytest
import pytorch_optimizer
import torch
import torch_optimizer

import truestep as ts
from benchmarks import census
from tests.fuse.twins import per_parameter
from tests.sameness import Unfusable
from truestep.trace import LOWERINGS


class FlatLamb(torch_optimizer.Lamb):
    """One trust ratio for all tensors, as if they lay in one buffer."""

    @torch.no_grad()
    def step(self):
        params = [p for p in self.param_groups[0]["params"] if p.grad is not None]
        before = [p.clone() for p in params]
        super().step()
        moves = [(p - old) / self.state[p]["trust_ratio"] for p, old in zip(params, before)]
        flat = [torch.cat([t.flatten() for t in tensors]).norm() for tensors in (before, moves)]
        for p, old, move in zip(params, before, moves):
            p.copy_(old + move * flat[0] / flat[1] * self.param_groups[0]["lr"])


class WrongNAdam(torch.optim.NAdam):
    """Takes the gradient in the place of the first moment."""

    @torch.no_grad()
    def step(self):
        super().step()
        (group,) = self.param_groups
        beta1, beta2 = group["betas"]
        for p in (p for p in group["params"] if p.grad is not None):
            state = self.state[p]
            step = state["step"].item()
            mu_next = beta1 * (1 - 0.5 * 0.96 ** ((step + 1) * group["momentum_decay"]))
            denominator = (state["exp_avg_sq"] / (1 - beta2**step)).sqrt() + group["eps"]
            size = group["lr"] * mu_next / (1 - state["mu_product"].item() * mu_next)
            p.addcdiv_(state["exp_avg"] - p.grad, denominator, value=size)


def test_a_faithful_step_is_the_same():
    report = ts.verify(torch_optimizer.Lamb, steps=8)
    assert report.ok
    assert (report.fused_fraction, report.fused_steps, report.notes) == (1, 8, ())
    assert "zero_bias" in str(report)


@pytest.mark.parametrize(
    ("wrong", "right"), [(FlatLamb, torch_optimizer.Lamb), (WrongNAdam, torch.optim.NAdam)]
)
def test_it_names_the_first_tensor_key_and_step_that_differ(wrong, right):
    report = ts.verify(wrong, reference=right, steps=4)
    assert not report.ok
    found = report.difference
    assert (found.tensor, found.key, found.step) == ("weight", "data", 1)
    assert "NOT the same: data of weight differs at step 1" in str(report)


def test_it_catches_a_wrong_kernel(monkeypatch):
    lerp = LOWERINGS["lerp"]
    monkeypatch.setitem(LOWERINGS, "lerp", lambda graph, a, b, w: lerp(graph, a, b, w * (1 + 1e-9)))
    found = ts.verify(torch.optim.Adam, steps=2).difference
    assert (found.key, found.step) == ("exp_avg", 1)
    assert "in float64" in found.description


def test_it_catches_state_that_a_resume_loses():
    class Forgetful(torch.optim.SGD):
        def load_state_dict(self, state_dict):
            pass

    report = ts.verify(
        lambda p: Forgetful(p, momentum=0.9), lambda p: torch.optim.SGD(p, momentum=0.9), steps=6
    )
    assert (report.difference.key, report.difference.step) == ("momentum_buffer", 4)


def test_a_fallback_is_the_same_and_says_why():
    report = ts.verify(Unfusable, steps=2)
    assert report.ok
    assert report.fused_fraction == 0
    assert "Not fused" in str(report)


def test_a_class_that_computes_in_float32_is_held_to_a_true_float64_run():
    def radam(params, decay=0.5):
        return torch_optimizer.RAdam(params, lr=0.5, weight_decay=decay)

    report = ts.verify(radam, steps=4)
    assert report.ok
    assert "only float32 was compared" in str(report)
    # The weights are off by about 10 eps.
    found = ts.verify(lambda params: radam(params, 0.500003), radam, steps=4).difference
    assert found.key == "data"


def test_a_single_number_that_the_plain_run_rounds_luckily_is_no_alarm():
    report = ts.verify(census.factory(pytorch_optimizer.AdamMini), steps=3)
    assert report.ok and "judged without" not in str(report)


def test_an_optimizer_that_is_fused_already_is_compared_with_its_original_step(monkeypatch):
    monkeypatch.setitem(LOWERINGS, "addcdiv", LOWERINGS["addcmul"])
    assert not ts.verify(lambda params: ts.fuse(torch.optim.Adam(params)), steps=1).ok


def test_a_built_in_is_compared_with_its_loop():
    report = ts.verify(ts.optim.NAdam, steps=4)
    assert (report.ok, report.fused_fraction) == (True, 1)


def test_the_callers_generators_and_default_dtype_stay():
    before = random.getstate(), torch.get_rng_state()
    ts.verify(torch.optim.SGD, steps=1)
    assert random.getstate() == before[0]
    assert torch.equal(torch.get_rng_state(), before[1])
    assert torch.get_default_dtype() == torch.float32


def test_bad_input():
    with pytest.raises(TypeError, match="must return an Optimizer"):
        ts.verify(lambda params: None)
    with pytest.raises(ValueError, match="Invalid learning rate"):
        ts.verify(lambda params: torch.optim.SGD(params, lr=-1))
    with pytest.raises(ValueError, match="Invalid steps"):
        ts.verify(torch.optim.SGD, steps=0)


@pytest.mark.parametrize(
    "kept", [lambda lr: np.float64(lr), lambda lr: {str(lr): 1}], ids=["numpy", "keys"]
)
def test_numpys_floats_and_inner_keys_are_compared(kept):
    def keeping(value):
        return per_parameter(lambda self, p, state: state.update(kept=value))

    report = ts.verify(keeping(kept(0.1)), reference=keeping(kept(0.2)), steps=1)
    assert report.difference.key.startswith("kept")


@pytest.mark.parametrize(("dtype", "least", "most"), [("int8", 0.3, 5), ("bfloat16", 0.02, 0.5)])
@pytest.mark.parametrize(
    "kind", [ts.optim.AdamW, ts.optim.Adagrad, partial(ts.Fused, optimizer=torch.optim.Adam)]
)
def test_narrow_state_is_left_out_and_measured(kind, dtype, least, most):
    report = ts.verify(partial(kind, state_dtype=dtype), steps=6)
    assert report.ok and report.fused_fraction == 1
    (note,) = report.notes
    assert least < float(re.search(r"off by (.*)%", note)[1]) < most


class CountsInPython(torch.optim.Optimizer):
    def __init__(self, params, lr=0.01):
        super().__init__(params, {"lr": lr, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for p in (p for p in group["params"] if p.grad is not None):
            state = self.state[p]
            state["step"] = state.get("step", 0) + 1
            state["square_avg"] = 0.99 * state.get("square_avg", 0) + 0.01 * p.grad.square()
            p.sub_(p.grad / (state["square_avg"].sqrt() + 1e-8), alpha=group["lr"])


def test_numbers_are_compared_with_a_reference_by_value():
    assert ts.verify(ts.optim.RMSprop, reference=CountsInPython, steps=4).ok


def test_other_keys_do_not_hide_other_weights():
    assert ts.verify(ts.optim.Adam, reference=CountsInPython, steps=2).difference.key == "data"


def test_a_class_that_leaves_out_the_base_constructor():
    class Proxy(torch.optim.Optimizer):
        def __init__(self, params):
            self.inner = torch.optim.SGD(params)
            self.param_groups, self.state = self.inner.param_groups, self.inner.state

        def step(self):
            self.inner.step()

    assert ts.verify(Proxy, steps=2).ok
