"""A tensor that a fused step replaces has the strides that it would have unfused."""

import contextlib
import random
import re

import pytest
import torch

import truestep as ts
from tests.fuse.test_held import kind_of
from tests.fuse.test_random_holders import PLACES, statement
from tests.fuse.twins import (
    assert_alike,
    everything,
    our_warnings,
    params_of,
    per_parameter,
    twins,
    weights,
)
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
    """That of a dimension of size 1 means nothing."""
    tensors = [(p, p.grad, *state.values()) for p, state in optimizer.state.items()]
    return [[[s for s, n in zip(t.stride(), t.shape) if n > 1] for t in each] for each in tensors]


@pytest.mark.parametrize(("state", "grad"), [("rows", "channels"), ("channels", "rows")])
@pytest.mark.parametrize(
    "line",
    [
        "s['m'] = g + 0.5 * s['m']",
        "s['m'] = 0.5 * s['m'] + g",
        "s['n'] = g.clone(); s['m'].data = g + s['m']",
        "p.grad = s['m'] + g; p.data = g + p",
        "p.data = (g.reshape(len(p), -1) * 2).reshape(p.shape)",
        "s['n'] = torch.zeros_like(p.mT); s['m'] = s['m'].mT.contiguous().mT * 2",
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


def step_alike(plain, ours, where, error=1e-12):
    """Compares values and strides after one step of each. Returns whether ours was a program."""
    with our_warnings():
        plain.step()
        ours.step()
    assert_alike(everything(ours), everything(plain), error, where)
    assert strides(ours) == strides(plain), where
    return any(each.backend == "foreach" for each in ts.explain(ours).tensors)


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
            plain.is_late = ours.is_late = is_late
            fused += step_alike(plain, ours, where=(seed, line))
    assert fused > len(seeds)


EXPRESSIONS = [
    *("{x}.transpose({d}, {d})", "{x}.movedim({d}, {d})", "{x}.mT", "{x}.unsqueeze({d})"),
    *("{x}.squeeze()", "{x}.flatten({d})", "{x}.reshape(len(p), -1)", "{x}.reshape_as({x})"),
    *("{x}.view_as(p)", "{x}.expand_as({x})", "{x}.contiguous()", "{x}.clone()", "{x}.float()"),
    *("{x}.sum({d})", "{x}.mean({d}, True)", "{x}.norm(dim={d}, keepdim=True)", "{x} @ {x}"),
    *("{x} * {x}", "{x} - {x}", "{x}.addcmul({x}, {x})", "torch.where({x} > 0, {x}, {x})"),
    *("torch.zeros_like({x})", "{x}.sum({d}, True) + {x}", "{x}.amax({d}, True) * {x}.mean(0)"),
    *("2 ** {x}.cos()", "1 - {x}", "{x}.masked_fill({x} > 0, 1)", "{x}.lerp({x}, 0.5)"),
]
ENDS = [
    "s['n'] = {x} * 2",
    "s['n'] = {x}.clone()",
    "s['n'] = {x} + s.get('n', 0)",
    "s['m'] = ({x} * 2).reshape(p.shape).double()",
    "p.data = ({x} * 2).reshape(p.shape).double()",
]


def on_permuted_layouts(kind, shapes, seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)

    def draw(shape):
        order = rng.sample(range(len(shape)), len(shape))
        order = sorted(order) if rng.random() < 0.3 else order
        tensor = torch.empty_permuted(shape, order, dtype=torch.float64)
        return tensor.copy_(torch.randn(shape, generator=generator))

    optimizer = kind([torch.nn.Parameter(draw(shape)) for shape in shapes])
    for p in params_of(optimizer):
        p.grad, optimizer.state[p] = draw(p.shape), {"m": draw(p.shape)}
    return optimizer


def random_views(seed, shapes):
    """Lines that torch accepts, of which the last keeps a result."""
    rng, lines, names = random.Random(seed), [], ["p.data", "g", "s['m']"]
    while len(lines) < 5:
        choices = {"x": names + names[-1:] * 4, "d": [0, 1, -1, -2, 2]}
        template = rng.choice(ENDS) if len(lines) == 4 else rng.choice(EXPRESSIONS)
        line = re.sub(r"{(.)}", lambda m, c=choices: str(rng.choice(c[m[1]])), template)
        line = line if len(lines) == 4 else f"v{len(lines)} = {line}"
        optimizer = on_permuted_layouts(kind_of("\n ".join([*lines, line])), shapes, seed)
        with contextlib.suppress(RuntimeError, IndexError):
            optimizer.step()
            optimizer.step()
            names.append(f"v{len(lines)}")
            lines.append(line)
    return "\n ".join(lines)


@pytest.mark.parametrize(
    "seeds", [range(20), pytest.param(range(20, 1500), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_random_views_of_permuted_tensors(seeds, monkeypatch):
    monkeypatch.setenv("TRUESTEP_BACKEND", "foreach")
    fused = 0
    for seed in seeds:
        rng = random.Random(seed)
        ndim = rng.choice([2, 3, 4])
        shapes = [tuple(rng.choices([1, 2, 2, 3, 4, 5], k=ndim)) for _ in range(2)] * 2
        kind = kind_of(lines := random_views(seed, shapes))
        plain, ours = (on_permuted_layouts(kind, shapes, seed) for _ in range(2))
        ts.fuse(ours)
        for _ in range(2):
            fused += step_alike(plain, ours, where=(seed, shapes, lines), error=1e-5)
    assert fused > len(seeds) / 2


def test_a_view_that_only_splits_dimensions_fuses_with_any_strides():
    plain, fused = pair_of("p.sub_((g.reshape(len(p), -1) * 2).view_as(p))", "rows", "channels")
    plain.step()
    fused.step()
    assert_alike(everything(fused), everything(plain))
    assert ts.explain(fused).fused_fraction == 1


@pytest.mark.parametrize("reads_again", [False, True])
def test_the_write_to_what_may_be_a_copy_is_the_line_to_blame(reads_again):
    def update(self, p, state):
        flat = p.grad.flatten()
        flat.mul_(2)
        p.sub_(p.grad if reads_again else flat.view_as(p))

    optimizer = ts.fuse(per_parameter(update)(params := weights(shapes=[(2, 3)])), strict=True)
    params[0].grad = torch.ones(3, 2, dtype=torch.float64).t()
    with pytest.raises(ts.TruestepError, match=r"may or may not be a copy \(.*flat\.mul_\(2\)\)"):
        optimizer.step()
