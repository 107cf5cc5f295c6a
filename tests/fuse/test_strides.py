"""A tensor that a fused step replaces has the strides that it would have unfused."""

import random

import pytest
import torch

import truestep as ts
from tests.fuse.test_held import kind_of
from tests.fuse.test_random_holders import PLACES, statement
from tests.fuse.twins import assert_alike, everything, our_warnings, params_of, twins, weights
from tests.sameness import set_gradients

FORMATS = {"rows": torch.contiguous_format, "channels": torch.channels_last}


def pair_of(line, state, grad):
    pair = twins(kind_of(line), lambda: weights(shapes=[(2, 3, 4, 5)] * 3))
    for optimizer in pair:
        set_gradients(params := params_of(optimizer), 0)
        for p in params:
            p.grad = p.grad.contiguous(memory_format=FORMATS[grad])
            optimizer.state[p]["m"] = torch.ones_like(p, memory_format=FORMATS[state])
    return pair


def strides(optimizer):
    tensors = [(p, p.grad, *state.values()) for p, state in optimizer.state.items()]
    return [[tensor.stride() for tensor in each] for each in tensors]


@pytest.mark.parametrize(("state", "grad"), [("rows", "channels"), ("channels", "rows")])
@pytest.mark.parametrize(
    "line",
    [
        "s['m'] = g + 0.5 * s['m']",
        "s['m'] = 0.5 * s['m'] + g",
        "s['n'] = g.clone(); s['m'].data = g + s['m']",
        "p.grad = s['m'] + g; p.data = g + p",
        "s['m'] = g + s['m'] if up else s['m'].add_(g)",
    ],
)
def test_new_tensors_have_the_strides_of_the_plain_step(line, state, grad):
    plain, fused = pair_of(line, state, grad)
    plain.step()
    fused.step()
    assert_alike(everything(fused), everything(plain))
    assert strides(fused) == strides(plain)
    assert ts.explain(fused).fused_fraction == 1


@pytest.mark.parametrize(("state", "grad"), [("rows", "channels"), ("channels", "rows")])
def test_a_later_write_through_what_may_be_a_copy(state, grad):
    line = "s['m'] = g + (s['m'].contiguous().mul_(2) + s['m'] if self.is_late else s['m'])"
    plain, fused = pair = pair_of(line, state, grad)
    with our_warnings():
        for optimizer in pair:
            for optimizer.is_late in (False, True):
                optimizer.step()
    assert_alike(everything(fused), everything(plain))


def random_line(rng):
    """Random writes and replacements, and one late write that hits a copy or a view."""
    reshape = rng.choice(["contiguous()", "flatten()", "t().contiguous()", "t().reshape(-1)"])
    lines = [statement(rng) for _ in range(rng.randint(1, 3))]
    late = f"if self.is_late: {rng.choice(PLACES)}.{reshape}.add_(1)"
    lines.insert(rng.randint(0, len(lines)), late)
    return "\n ".join(lines)


def on_random_layouts(kind, seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)

    def draw():
        values = torch.randn(3, 5, dtype=torch.float64, generator=generator)
        return values.t().contiguous().t() if rng.random() < 0.4 else values

    optimizer = kind([torch.nn.Parameter(draw()) for _ in range(3)])
    for p in params_of(optimizer):
        p.grad, optimizer.state[p] = draw(), {"m": draw(), "n": draw()}
    return optimizer


@pytest.mark.parametrize(
    "seeds", [range(15), pytest.param(range(15, 500), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_random_steps_on_random_layouts(seeds, monkeypatch):
    monkeypatch.setenv("TRUESTEP_BACKEND", "foreach")
    fused = 0
    for seed in seeds:
        kind = kind_of(line := random_line(random.Random(seed)))
        plain, ours = on_random_layouts(kind, seed), ts.fuse(on_random_layouts(kind, seed))
        for is_late in (False, False, True):
            with our_warnings():
                for optimizer in (plain, ours):
                    optimizer.is_late = is_late
                    optimizer.step()
            assert_alike(everything(ours), everything(plain), where=(seed, line))
            assert strides(ours) == strides(plain), (seed, line)
            fused += any(each.backend == "foreach" for each in ts.explain(ours).tensors)
    assert fused > len(seeds)
