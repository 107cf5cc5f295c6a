"""Random step functions, fused against plain."""

import random

import pytest
import torch

import truestep as ts
from tests.fuse.twins import our_warnings, per_parameter, take_steps, twins, weights

# These keep errors small, and leave no value within rounding of a threshold but by chance.
EXPRESSIONS = [
    *("{t} + {t}", "{t} - {n} * {t}", "{t} * {t}.tanh()", "{t} / ({t}.square() + 1)", "-{t}"),
    *("torch.lerp({t}, {t}, {n})", "{t}.addcmul({t}.sin(), {t}, value={n})", "{t}.clone()"),
    *("torch.where({t} > 0.123, {t}, {t})", "{t}.clamp(-{n}, {n})", "torch.maximum({t}, {t})"),
    *("({t}.abs() + {n}).sqrt()", "{t} * {s}", "{t}.add({t}, alpha={s})", "torch.zeros_like({t})"),
    *("{t}.detach()", "{t}.data", "{t}.to(torch.float64)", "{t}.view(-1).view_as({t})", "{t}"),
]
SCALARS = [
    *("{t}.norm().tanh()", "{t}.mean().cos()", "{t}.abs().max().sigmoid()", "{n}"),
    *("{t}.sum().sin().item()", "state['cell'].cos()", "{s} * {s}", "state['number']"),
]
STATEMENTS = [
    *("{v} = {e}", "{v} = {e}", "{w}.add_({e}, alpha={n})", "{w}.mul_({s})", "{w}.copy_({e})"),
    *("{w}.lerp_({e}, {n})", "torch.add({t}, {e}, out={w})", "{w}.tanh_()", "{w} -= {e}"),
    *("state['{k}'] = ({e}).clone()", "state['m'], state['v'] = state['v'], state['m']"),
    *("state['cell'].add_({s})", "state['number'] = float({s})", "state['count'] += 1"),
    *("torch._foreach_mul_([{w}], {n})", "{w}[{t} > 0.123] = {n}", "p.data = ({e}).clone()"),
]
CHOICES = {
    "t": ["p", "p.grad", "state['m']", "state['v']", "x", "y"],
    "w": ["p", "p", "p.grad", "state['m']", "state['v']", "x", "y"],
    "v": ["x", "y"],
    "k": ["m", "v"],
    "e": EXPRESSIONS,
    "s": SCALARS,
    "S": STATEMENTS,
}
START = """
def update(self, p, state):
    if not state:
        state.update(m=torch.zeros_like(p), v=p.grad * 2, cell=p.new_ones(()), number=0.5, count=0)
    x, y = p.grad + 1, state['m']
"""


# The same with rows (r), columns (c) and every third element (f), which are kept in the state too.
WITH_AXES = CHOICES | {
    "r": [
        *("state['r']", "state['r']", "{t}.mean(-1)", "{t}.amax(-1)", "{t}.norm(dim=-1).tanh()"),
        *("{r} * {s}", "{r}.sub({r}.mean(-1, keepdim=True))", "{t}.mT.min(-2).values.cos()"),
        "({t} @ {c}.unsqueeze(-1)).squeeze(-1).sin()",
    ],
    "c": [
        *("state['c']", "state['c']", "{t}.mean(-2)", "{t}.var(-2, False).tanh()"),
        *("{c}.lerp({c}, {n})", "torch.ones(p.shape[:-2] + p.shape[-1:]).to(p)"),
    ],
    "f": ["state['f']", "{t}.flatten()[::3]", "{f}.mul({f}.cos())"],
    "e": [
        *EXPRESSIONS[:6],
        *("{t} * {r}.unsqueeze(-1).cos()", "{t} - {c}[..., None, :]", "{t}.mT.sin().mT + p"),
        *("({r}.tanh()[..., None] @ {c}.unsqueeze(-2))", "{t} - {t}.mean(0)"),
        "({t}.reshape(len(p), -1) - {t}.flatten(1).mean(1, True)).view_as(p)",
    ],
    "s": [
        *SCALARS,
        *("{r}.mean().sin()", "{c}.max().tanh().item()", "{f}.dot({f}).cos()"),
        *("max({n}, {t}.mean().cos())", "min({r}.norm(), {n}) * {n}"),
    ],
    "S": [
        *STATEMENTS,
        *("state['r'].mul_({n}).add_({r})", "state['c'].lerp_({c}, {n})") * 3,
        *("state['r'] = {r}.clone()", "state['c'].copy_({c})", "state['f'].add_({f})") * 2,
        *("{w}.mT.sub_({r}.unsqueeze(-2))", "state['c'].unsqueeze(-2).sub_({t}.amin(-2, True))"),
        "torch.maximum(state['r'], {r}, out=state['r'])",
    ],
}
START_WITH_AXES = """
    if 'r' not in state:
        state.update(c=p.new_zeros(p.shape[:-2] + p.shape[-1:]), r=p.new_ones(p.shape[:-1]))
        state['f'] = p.flatten()[::3].clone()
"""
SHAPES_WITH_AXES = [(3, 3), (1, 5), (18, 1), (2, 2, 2), (3, 1, 3), (2, 3, 2, 17), (3, 9)]


def expand(text, generator, choices):
    while "{" in text:
        before, _, rest = text.partition("{")
        number = f"{generator.uniform(0.1, 0.9):.3f}"
        choice = number if rest[0] == "n" else generator.choice(choices[rest[0]])
        text = before + (f"({choice})" if rest[0] in "srcf" else choice) + rest[2:]
    return text.replace("p.grad -=", "p.grad.data -=")


def block(generator, choices, depth, count):
    for _ in range(count):
        indent = "    " * depth
        if depth < 3 and generator.random() < 0.12:
            yield indent + expand("if {t}.mean() + 0.01 * {s} > 0.0123:", generator, choices)
            yield from block(generator, choices, depth + 1, 2)
            if generator.random() < 0.5:
                yield indent + "else:"
                yield from block(generator, choices, depth + 1, 1)
        else:
            yield indent + expand("{S}", generator, choices)


def is_fused_alike(seed, has_axes=False):
    generator = random.Random(seed)
    # Compiling takes most of the time, and a tensor of one element gets programs of its own.
    shapes = [(3, 7), (3, 7), (3, 7), (18,), (1,) if seed % 3 == 0 else (2,)]
    if has_axes:
        shapes = [(3, 7), generator.choice(SHAPES_WITH_AXES), (3, 7), (4, 5), (3, 7)]
    lines = [*block(generator, WITH_AXES if has_axes else CHOICES, 1, 6 if has_axes else 8)]
    # Without the factor, this would cancel down to the last bit of `cos` where x is p, and y small.
    lines.append("    p.sub_(0.75 * x * y.cos())")
    source = START + START_WITH_AXES * has_axes + "\n".join(lines)
    namespace = {"torch": torch}
    exec(source, namespace)
    pair = twins(per_parameter(namespace["update"]), lambda: weights(shapes=shapes))
    print(source)
    with our_warnings() as messages:
        take_steps(pair, 3, idle=seed % 2, error=1e-9)
    print(*messages)
    return not messages and ts.explain(pair[1]).fused_fraction == 1


def test_a_few():
    assert sum(map(is_fused_alike, range(12))) >= 10


@pytest.mark.slow
@pytest.mark.parametrize("first", range(100, 1100, 50))
def test_many(first):
    assert sum(map(is_fused_alike, range(first, first + 50))) >= 40


def test_a_few_with_axes():
    assert all(is_fused_alike(seed, has_axes=True) for seed in range(2))


@pytest.mark.slow
@pytest.mark.parametrize("first", range(100, 500, 20))
def test_many_with_axes(first):
    assert sum(is_fused_alike(seed, has_axes=True) for seed in range(first, first + 20)) >= 15
