"""Steps that magnify the last bits of a sum, in which a kernel and torch differ."""

import pytest
import pytorch_optimizer
import torch

import truestep as ts
from tests.fuse.twins import assert_falls_back, assert_fuses, per_parameter, weights
from truestep.fuse.errors import BY_DOT_PRODUCT, CHANGE_OF_TOTAL


def with_total(rate_of):
    class WithTotal(torch.optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {"last": 3.0, "power": 1.0})
            self.last, self.cell = 3.0, torch.tensor(3.0, dtype=torch.float64)

        @torch.no_grad()
        def step(self):
            group, total = self.param_groups[0], 0.0
            for p in group["params"]:
                total += p.square().sum()
            rate = rate_of(self, group, total.sqrt())
            for p in group["params"]:
                p.sub_(p.grad * rate, alpha=0.01)

    return WithTotal


def change_in_the_group(self, group, norm):
    change, group["last"] = norm - group["last"], norm.clone()
    return change


def change_in_an_attribute(self, group, norm):
    change, self.last = self.last - norm.item(), norm.item()
    return change


def change_in_a_tensor(self, group, norm):
    change = norm - self.cell
    self.cell.copy_(norm)
    return change


def running_mean(self, group, norm):
    group["last"] += 0.1 * (norm.item() - group["last"])
    return group["last"]


def threshold(self, group, norm):
    group["norm"] = norm
    return (norm - self.cell).clamp(min=0.1)


def clipped_to_the_mean(self, group, norm):
    clipped = min(norm.item(), group["last"])
    group["last"] += 0.1 * (clipped - group["last"])
    return clipped


def decays(self, group, norm):
    rate = norm.item()
    group["power"] *= 0.999
    group["last"] = group["last"] - group["last"] / 2
    return rate * (1.0 - group["power"])


@pytest.mark.parametrize("rate", [change_in_the_group, change_in_an_attribute, change_in_a_tensor])
def test_the_change_of_a_total_is_left_to_the_original(rate):
    assert_falls_back(with_total(rate), CHANGE_OF_TOTAL)


def test_asgd_is_left_to_the_original_from_its_first_step():
    assert_falls_back(pytorch_optimizer.ASGD, CHANGE_OF_TOTAL)


@pytest.mark.parametrize("rate", [running_mean, threshold, clipped_to_the_mean, decays])
def test_other_differences_fuse(rate):
    assert_fuses(with_total(rate))


def test_a_float32_total_keeps_a_small_term_between_two_that_cancel():
    class Summing(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            group, total = self.param_groups[0], torch.zeros(())
            for p in group["params"]:
                total.add_(p.grad.sum())
                p.sub_(p.grad)
            group["total"] = total

    params = weights(torch.float32, [(4,)] * 3)
    for p, value in zip(params, (2.0**30, 1.0, -(2.0**30))):
        p.grad = torch.full_like(p, value)
    optimizer = ts.fuse(Summing(params, {}), strict=True)
    optimizer.step()
    assert optimizer.param_groups[0]["total"] == 4


def dividing_by(divisor):
    return per_parameter(lambda self, p, state: p.sub_(p.grad / divisor(p + 1, p.grad), alpha=1e-3))


@pytest.mark.parametrize(
    "divisor", [lambda a, b: -a.flatten().dot(b.flatten()), lambda a, b: (a * b).sum().abs().item()]
)
def test_a_division_by_a_dot_product_falls_back_in_float64_alone(divisor):
    assert_falls_back(dividing_by(divisor), BY_DOT_PRODUCT)
    assert_fuses(dividing_by(divisor))  # with strict=True
    assert_fuses(dividing_by(divisor), 1, error=1e-4, make_weights=lambda: weights(torch.float32))


def test_a_division_by_a_sum_of_squares_fuses_in_float64():
    assert_fuses(dividing_by(lambda a, b: b.flatten().dot(b.flatten())))


def test_a_stack_of_vectors_is_not_said_to_couple_the_parameters():
    pair = assert_falls_back(
        lambda params: pytorch_optimizer.SWATS(params, foreach=True),
        "it uses stack, other than on a plain list",
    )
    assert "another" not in ts.explain(pair[1]).reasons[0]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["DAdaptLion", "DAdaptAdan"])
def test_totals_of_either_sign_stay_within_the_bound(kind):
    report = ts.verify(getattr(pytorch_optimizer, kind), steps=120)
    assert report.ok, report
    assert report.fused_steps == 120
