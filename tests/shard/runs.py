"""An asymmetric model, gradients that all ranks share, and comparisons with the unsharded run."""

import torch
import torch.distributed as dist
from torch import nn

import truestep as ts


class Model(nn.Module):
    """It has a tie, equal shapes, odd strides, single numbers, and frozen and idle tensors."""

    def __init__(self, dtype=torch.float32, seed=0):
        super().__init__()
        generator = torch.Generator().manual_seed(seed)

        def new(*shape, scale=1.0):
            return (torch.randn(shape, generator=generator) * scale).to(dtype)

        self.embedding = nn.Parameter(new(61, 17))
        self.idle = nn.Parameter(new(30, 11))
        self.a = nn.Parameter(new(7, 9))
        self.b = nn.Parameter(new(7, 9, scale=0.01))
        self.frozen = nn.Parameter(new(40, 9), requires_grad=False)
        self.conv = nn.Parameter(new(11, 3, 3, 3).to(memory_format=torch.channels_last))
        self.turned = nn.Parameter(new(13, 21).t())
        self.late = nn.Parameter(new(19, 5))
        self.bias = nn.Parameter(torch.zeros(33, dtype=dtype))
        self.pair = nn.Parameter(new(2))
        self.gain = nn.Parameter(new())
        self.head = self.embedding
        self.register_buffer("count", torch.arange(3))

    def groups(self):
        matrices = [p for p in self.parameters() if p.ndim > 1]
        return [{"params": matrices}, {"params": [p for p in self.parameters() if p.ndim < 2]}]

    def matrices(self):
        return [p for p in self.parameters() if p.ndim == 2]


def give_gradients(model, step):
    """`late` starts at step 2, `b` misses step 1, and some come transposed."""
    generator = torch.Generator().manual_seed(100 + step)
    for name, p in model.named_parameters():
        grad = torch.randn(p.shape, generator=generator).to(p.dtype)
        if p.ndim == 2 and step % 2:
            grad = grad.t().contiguous().t()
        is_absent = name == "idle" or (name, step) == ("b", 1) or (name == "late" and step < 2)
        p.grad = None if is_absent or not p.requires_grad else grad


def train(model, optimizer, steps):
    for step in steps:
        give_gradients(model, step)
        optimizer.step()


def assert_same(found, expected, exact=True, where=""):
    """Nested values, with equal keys in equal order, and equal types, shapes and dtypes."""
    if isinstance(expected, torch.Tensor):
        tolerance = dict(rtol=0, atol=0) if exact else dict(rtol=2e-6, atol=2e-7)
        torch.testing.assert_close(
            found, expected, **tolerance, equal_nan=True, msg=lambda text: f"{where}: {text}"
        )
    elif isinstance(expected, dict):
        assert set(found) == set(expected), (where, list(found), list(expected))
        for key in expected:
            assert_same(found[key], expected[key], exact, f"{where}/{key}")
    elif isinstance(expected, list | tuple):
        assert type(found) is type(expected) and len(found) == len(expected), where
        for index, pair in enumerate(zip(found, expected)):
            assert_same(*pair, exact, f"{where}/{index}")
    elif isinstance(expected, float) and not exact:
        is_close = found == expected or abs(found - expected) <= 2e-6 * abs(expected)
        assert is_close, (where, found, expected)
    else:
        assert type(found) is type(expected) and found == expected, (where, found, expected)


def whole_state(optimizer):
    if hasattr(optimizer, "consolidate_state_dict"):
        optimizer.consolidate_state_dict(to=None)
    return optimizer.state_dict()


def assert_same_run(found, expected, exact=True):
    """Each is a model and its optimizer."""
    assert_same(found[0].state_dict(), expected[0].state_dict(), exact, "weights")
    assert_same(whole_state(found[1]), whole_state(expected[1]), exact, "state")


def compare(group, make, steps=4, exact=True, model=Model):
    """Train sharded and unsharded, and require the same weights, gradients and state."""
    plain, sharded = model(), model()
    expected, optimizer = ts.fuse(make(plain)), ts.shard(make(sharded), group)
    for step in range(steps):
        train(plain, expected, [step])
        train(sharded, optimizer, [step])
        gradients = [{n: p.grad for n, p in m.named_parameters()} for m in (sharded, plain)]
        assert_same(*gradients, exact, f"gradients of step {step}")
    assert_same_run((sharded, optimizer), (plain, expected), exact)
    return optimizer, expected


def state_bytes(optimizer):
    """The memory behind the state's tensors, apart from single numbers."""
    tensors = [t for s in optimizer.state.values() for t in s.values() if torch.is_tensor(t)]
    return sum(t.untyped_storage().nbytes() for t in tensors if t.numel() != 1)


def everyones(group, value):
    values = [None] * group.size()
    dist.all_gather_object(values, value, group)
    return values
