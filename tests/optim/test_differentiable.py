import pytest
import torch

import truestep as ts
from tests.sameness import BUILT_INS, parameters

SMOOTH = {
    "SGD": {"momentum": 0.9, "dampening": 0.1, "weight_decay": 0.1},
    "Adam": {"betas": (0.8, 0.9), "eps": 0.01, "weight_decay": 0.1, "amsgrad": True},
    "RAdam": {"betas": (0.8, 0.9), "eps": 0.01, "weight_decay": 0.1},
    "RMSprop": {"alpha": 0.9, "eps": 0.01, "momentum": 0.5, "centered": True},
    "Adadelta": {"rho": 0.9, "eps": 0.01},
    "Adagrad": {"lr_decay": 0.1, "eps": 0.01},
    "Adafactor": {"beta2_decay": -0.7, "eps": (0.01, 0.001), "d": 1.1, "weight_decay": 0.1},
    "Prodigy": {"betas": (0.8, 0.9), "eps": 0.01, "weight_decay": 0.1, "use_bias_correction": True},
    "Rprop": {"etas": (0.5, 1.2)},
    "ASGD": {"lambd": 0.1, "alpha": 0.7, "weight_decay": 0.1},
    "Lars": {"momentum": 0.9, "weight_decay": 0.1, "trust_coefficient": 0.5},
    "Lion": {"weight_decay": 0.1},
    "NAdam": {"betas": (0.8, 0.9), "eps": 0.01, "momentum_decay": 0.1},
    "Adan": {"betas": (0.8, 0.7, 0.9), "eps": 0.01, "weight_decay": 0.1},
    "AdEMAMix": {"betas": (0.8, 0.9, 0.95), "alpha": 2.0, "eps": 0.01, "weight_decay": 0.1},
}
ADAM_LIKE = {"betas": (0.8, 0.9), "eps": 0.01, "weight_decay": 0.1}


@pytest.fixture
def float64_counters():
    """Finite differences would drown in the rounding of a float32 `mu_product` or `eta`."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def leaf(value):
    return torch.as_tensor(value, dtype=torch.float64).clone().requires_grad_()


def unrolled(name, param, grads, state=None, **options):
    param = param.clone()
    if name == "Prodigy":
        options["d0"] = 0.5  # steps of 1e-6 would be lost in the tolerance
    optimizer = getattr(ts.optim, name)([param], differentiable=True, **options)
    if state:
        optimizer.state[param] = {key: value.clone() for key, value in state.items()}
    for grad in grads:
        param.grad = grad * param.clone().cos()
        optimizer.step()
    return param, optimizer.state[param]


@pytest.mark.usefixtures("float64_counters")
@pytest.mark.parametrize("name", BUILT_INS)
def test_gradients_through_several_steps(name):
    options = {"lr": 0.1} | SMOOTH.get(name, ADAM_LIKE)
    flags = {key: value for key, value in options.items() if isinstance(value, bool)}
    keys = [key for key in options if key not in flags]
    steps = 4 if name == "RAdam" else 2  # its rectifier starts at the sixth
    param, *grads = parameters(torch.float64, [(3,)] * (2 * steps + 1))
    _, state = unrolled(name, param, grads[:steps], **options)
    counters = {key: value for key, value in state.items() if value.ndim == 0}
    # Rprop leaves exact zeros in its state, at which it jumps.
    tensors = {key: value + 0.01 for key, value in state.items() if value.ndim}

    def run(param, grads, *rest):
        values = {k: tuple(v) if v.ndim else v for k, v in zip(keys, rest)}
        start = counters | dict(zip(tensors, rest[len(keys) :]))
        param, state = unrolled(name, param, grads, start, **flags, **values)
        return param, *(state[key] for key in tensors)

    inputs = [param, torch.stack(grads[steps:]), *(options[k] for k in keys), *tensors.values()]
    assert torch.autograd.gradcheck(run, [leaf(value) for value in inputs], fast_mode=True)


@pytest.mark.usefixtures("float64_counters")
@pytest.mark.parametrize("name", BUILT_INS)
def test_gradients_from_the_first_step_with_clipping(name):
    """The first momentum buffer, and state that starts from the learning rate, are not detached."""
    param, *grads = parameters(torch.float64, [(3,)] * 4)
    options = SMOOTH.get(name, ADAM_LIKE)

    def run(param, grads, lr):
        return unrolled(name, param, grads, lr=lr, clip_grad_norm=0.3, **options)[0]

    inputs = [leaf(param), leaf(torch.stack(grads)), leaf(0.1)]
    assert torch.autograd.gradcheck(run, inputs, fast_mode=True)


@pytest.mark.parametrize("name", BUILT_INS)
def test_a_gradient_element_of_zero_gives_a_finite_meta_gradient(name):
    param, grad, lr = leaf([1.0, 2.0]), leaf([0.0, 0.5]), leaf(0.1)
    unrolled(name, param, [grad, grad], lr=lr)[0].square().sum().backward()
    assert all(tensor.grad.isfinite().all() for tensor in (param, grad, lr))


def test_adam_at_lr_zero_with_a_zero_second_moment_keeps_the_weights():
    param = leaf([1.0, 2.0])
    assert torch.equal(unrolled("Adam", param, [torch.zeros(2)], lr=0.0)[0], param)


def test_a_leaf_is_refused_by_name_before_anything_changes():
    fine, param = torch.ones(2), torch.ones(2, requires_grad=True)
    fine.grad, param.grad = torch.ones(2), torch.ones(2)
    optimizer = ts.optim.Adam([("fine", fine), ("head", param)], differentiable=True)
    with pytest.raises(RuntimeError, match="head is a leaf"):
        optimizer.step()
    assert not optimizer.state and torch.equal(fine, torch.ones(2))
