"""Random steps that write, replace and assign `.data`, while other code holds the tensors."""

import random
import warnings

import pytest
import torch

import truestep as ts
from tests.fuse.twins import assert_alike, params_of, per_parameter, weights

PLACES = ["p", "p.grad", "s['m']", "s['n']"]


def statement(rng):
    target, a, b = (rng.choice(PLACES) for _ in range(3))
    key, value = rng.choice(PLACES[2:]), f"{a} * 0.5 - {b} * 0.25"
    return rng.choice(
        [
            f"{target}.mul_(0.5).add_({a}, alpha=0.25)",
            f"{target}.sub_(0.125)",
            f"{target}.data = {value}",
            f"{rng.choice(PLACES[1:])} = {value}",
            f"{rng.choice(PLACES[1:])} = {value}",
            f"{key} = {rng.choice(['p.data', 'p.grad', 'p.grad.detach()'])}; p.data = {value}",
            f"{key} = p.grad; p.grad = {value}",
            f"{target}.data, {key} = {key}, {value}",
            "s['m'], s['n'] = s['n'], s['m']",
            f"{key}, p.grad = p.grad{rng.choice(['', '.data'])}, {key}{rng.choice(['', '.data'])}",
            f"{target}.copy_({a})",
            f"{rng.choice(PLACES[:2])}.t().contiguous().mul_(2); p.grad = p * 2; p.data = -p.grad",
        ]
    )


def source(rng):
    lines = [statement(rng) for _ in range(rng.randint(1, 3))]
    if rng.random() < 0.5:
        branch = f"if up: {statement(rng)}\n else: {rng.choice(['pass', statement(rng)])}"
        lines.insert(rng.randint(0, len(lines)), branch)
    return "\n ".join(["def update(self, p, s):", "up = p.grad.sum() > 0", *lines])


def run(seed, **options):
    """What the optimizer and the holders have after each step. `options` are those of `ts.fuse`."""
    rng, names, generator = random.Random(seed), {}, torch.Generator().manual_seed(seed)
    exec(source(rng), names)
    optimizer = per_parameter(names["update"])(weights(torch.float64, [(3, 5)] * 4))
    params, held, seen = params_of(optimizer), [], []
    draw = lambda: torch.randn(3, 5, dtype=torch.float64, generator=generator)  # noqa: E731
    has_aliases = rng.random() < 0.4
    for p in params:
        p.grad = draw()
        first = rng.choice([p.grad, p.grad.detach(), p.data, draw()]) if has_aliases else draw()
        optimizer.state[p] = {"m": first, "n": draw()}
    del first
    if options:
        ts.fuse(optimizer, **options)

    def tensors():
        return [t for p in params for t in (p, p.grad, *optimizer.state[p].values())]

    for _ in range(3):
        for p in params:
            p.grad.copy_(draw())
        held += [rng.choice([t, t.detach()]) for t in tensors() if rng.random() < 0.3]
        optimizer.step()
        seen.append([t.detach().clone() for t in (*tensors(), *held)])
    return seen


@pytest.mark.parametrize(
    "seeds", [range(25), pytest.param(range(25, 1000), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_holders_see_the_plain_values(seeds, monkeypatch):
    monkeypatch.setenv("TRUESTEP_BACKEND", "foreach")
    fused = 0
    for seed in seeds:
        with warnings.catch_warnings(record=True) as fallbacks:
            warnings.simplefilter("always")
            found = run(seed, strict=False)
        assert_alike(found, run(seed), where=(seed, source(random.Random(seed))))
        fused += not fallbacks
    assert fused > len(seeds) / 2
