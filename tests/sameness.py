"""Asymmetric parameters, and what "the same result" means."""

import torch

import truestep as ts

# Several of one shape, sizes on both sides of the vector width, a 0-d and an empty tensor.
SHAPES = [(5, 7), (5, 7), (16,), (15,), (3, 2, 33), (1,), (), (0, 3)]

FORMS = {
    "fused": {},
    "foreach": {"foreach": True},
    "loop": {"foreach": False, "fused": False},
    "capturable": {"capturable": True},
    "differentiable": {"differentiable": True},
}
BACKEND_OF = {"fused": "cpu", "capturable": "cpu", "differentiable": "loop"}

# Muon takes only matrices, and has tests of its own.
BUILT_INS = [name for name in ts.optim.__all__ if name not in ("RuleOptimizer", "Muon")]
IN_TORCH = [name for name in BUILT_INS if hasattr(torch.optim, name)]
STAGED = ["Adafactor", "Prodigy"]  # Their steps have several stages, and tests of their own.


class Unfusable(torch.optim.Adafactor):
    """Its step has a call that no program can hold, so it runs as it is, and shards by tensors."""

    def _init_group(self, *lists):
        torch.arange(3)
        return super()._init_group(*lists)


def draw(shape, dtype, generator):
    """Values that every float dtype of 32 bits or more holds alike."""
    narrow = torch.complex64 if dtype.is_complex else torch.float32
    return torch.randn(shape, dtype=narrow, generator=generator).to(dtype)


def parameters(dtype=torch.float32, shapes=SHAPES, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [draw(s, dtype, generator) * 2.0 ** (1 - i % 4) for i, s in enumerate(shapes)]


def set_gradients(params, step, idle=False):
    """The same gradients for any list of these shapes. With `idle`, some have none."""
    generator = torch.Generator().manual_seed(1000 + step)
    for index, param in enumerate(params):
        grad = draw(param.shape, param.dtype, generator) * 2.0 ** -(index % 3)
        param.grad = None if idle and (index + step) % 4 == 0 else grad


def train(optimizer, steps, first=0, idle=True):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for step in range(first, first + steps):
        set_gradients(params, step, idle)
        optimizer.step()
        for group in optimizer.param_groups:
            group["lr"] = group["lr"] * 0.875
    return optimizer


def contents(optimizer):
    """Copies of all weights and state, by place and key."""
    found = {}
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for index, param in enumerate(params):
        for key, value in {"param": param, **optimizer.state.get(param, {})}.items():
            found[index, key] = value.detach().clone() if torch.is_tensor(value) else value
    return found


def assert_identical(found, expected):
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        torch.testing.assert_close(found[key], value, rtol=0, atol=0, equal_nan=True, msg=str(key))


def largest(tensor):
    return tensor.abs().max().item() if tensor.numel() else 0.0


def assert_same(found, plain, exact=None):
    """float64 to 1e-12; float32 within twice the plain code's error, plus eps of the largest."""
    assert found.keys() == plain.keys()
    for key, value in plain.items():
        assert (found[key].dtype, found[key].shape) == (value.dtype, value.shape), key
        if exact is None:
            assert largest(found[key] - value) <= 1e-12 * largest(value), key
        else:
            truth = exact[key]
            allowed = 2 * largest(value - truth) + torch.finfo(value.dtype).eps * largest(truth)
            assert largest(found[key] - truth) <= allowed, key


def ulps_apart(first, second):
    """The largest distance between two 16-bit tensors, in representable values."""
    a, b = (t.contiguous().view(torch.int16).int() for t in (first, second))
    a, b = (torch.where(t < 0, -(t & 0x7FFF), t) for t in (a, b))
    return largest(a - b)


def assert_ran_on(optimizer, backend):
    assert {tensor.backend for tensor in ts.explain(optimizer).tensors} == {backend}
