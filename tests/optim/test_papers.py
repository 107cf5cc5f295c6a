"""The optimizers that torch lacks, against public implementations of them."""

import pytest
import pytorch_optimizer as po
import torch
import torch_optimizer as to

import truestep as ts
from tests.sameness import BACKEND_OF, assert_ran_on, assert_same, parameters, set_gradients

SHAPES = [(5, 7), (5, 7), (16, 1), (3, 2, 33)]


class PaperLamb(torch.optim.Optimizer):
    """Algorithm 2 of the paper, with its bias correction, which the packaged LAMBs leave out."""

    def __init__(self, params, **defaults):
        super().__init__(params, defaults)

    def step(self):
        (group,) = self.param_groups
        beta1, beta2 = group["betas"]
        for w in group["params"]:
            t, m, v = self.state.get(w, (0, 0, 0))
            t, m, v = t + 1, beta1 * m + (1 - beta1) * w.grad, beta2 * v + (1 - beta2) * w.grad**2
            self.state[w] = t, m, v
            r = m / (1 - beta1**t) / ((v / (1 - beta2**t)).sqrt() + group["eps"])
            u = r + group["weight_decay"] * w
            w -= group["lr"] * w.norm() / u.norm() * u


ADAM = {"lr": 0.01, "betas": (0.8, 0.95), "eps": 1e-6, "weight_decay": 0.1}
# Without eps and weight decay, the bias correction cancels in the trust ratio.
SCALE_FREE = {"lr": 0.01, "eps": 0.0, "weight_decay": 0.0}
LARS = {"lr": 0.5, "momentum": 0.9, "weight_decay": 0.1, "trust_coefficient": 0.02}
PAIRS = {
    "Lamb": (lambda p, **k: ts.optim.Lamb(p, **ADAM, **k), lambda p: PaperLamb(p, **ADAM)),
    "Lamb, packaged": (
        lambda p, **k: ts.optim.Lamb(p, **SCALE_FREE, **k),
        lambda p: to.Lamb(p, **SCALE_FREE, clamp_value=1e9),
    ),
    "Lars": (lambda p, **k: ts.optim.Lars(p, **LARS, **k), lambda p: po.LARS(p, **LARS)),
    "Lion": (
        lambda p, **k: ts.optim.Lion(p, lr=0.01, weight_decay=0.1, **k),
        lambda p: po.Lion(p, lr=0.01, weight_decay=0.1),
    ),
    "Adan": (
        lambda p, **k: ts.optim.Adan(p, lr=0.01, weight_decay=0.1, **k),
        lambda p: po.Adan(p, lr=0.01, weight_decay=0.1),
    ),
    "AdEMAMix": (
        lambda p, **k: ts.optim.AdEMAMix(p, weight_decay=0.1, alpha_warmup=6, beta3_warmup=6, **k),
        lambda p: po.AdEMAMix(p, weight_decay=0.1, weight_decouple=True, t_alpha_beta3=6),
    ),
}


@pytest.mark.parametrize("form", ["fused", "loop"])
@pytest.mark.parametrize("name", PAIRS)
def test_weights_match_a_public_implementation(name, form):
    ours, theirs = PAIRS[name]
    mine, public = (parameters(torch.float64, SHAPES) for _ in range(2))
    optimizers = (
        ours(mine, **({} if form == "fused" else {"foreach": False, "fused": False})),
        theirs(public),
    )
    for step in range(10):
        for params, optimizer in zip((mine, public), optimizers):
            set_gradients(params, step)
            optimizer.step()
    assert_ran_on(optimizers[0], BACKEND_OF.get(form, form))
    assert_same(dict(enumerate(mine)), dict(enumerate(public)))


def test_lamb_takes_one_norm_for_each_tensor():
    weight, bias = parameters(shapes=[(4, 4), (4,)])
    bias *= 0.01
    before = [weight.clone(), bias.clone()]
    optimizer = ts.optim.Lamb([weight, bias], lr=0.1)
    set_gradients([weight, bias], 0)
    optimizer.step()
    assert_ran_on(optimizer, "cpu")
    for new, old in zip([weight, bias], before):
        assert (new - old).norm() / old.norm() == pytest.approx(0.1, rel=1e-5)


@pytest.mark.parametrize("name", ["Lamb", "Lars"])
def test_a_zero_weight_or_gradient_has_the_ratio_one(name):
    zero, still = torch.zeros(5), torch.ones(5)
    zero.grad, still.grad = torch.ones(5), torch.zeros(5)
    getattr(ts.optim, name)([zero, still], lr=0.1).step()
    torch.testing.assert_close(zero, torch.full((5,), -0.1))
    assert torch.equal(still, torch.ones(5))
