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
}
START = """
def update(self, p, state):
    if not state:
        state.update(m=torch.zeros_like(p), v=p.grad * 2, cell=p.new_ones(()), number=0.5, count=0)
    x, y = p.grad + 1, state['m']
"""


def expand(text, generator):
    while "{" in text:
        before, _, rest = text.partition("{")
        number = f"{generator.uniform(0.1, 0.9):.3f}"
        choice = number if rest[0] == "n" else generator.choice(CHOICES[rest[0]])
        text = before + (f"({choice})" if rest[0] == "s" else choice) + rest[2:]
    return text.replace("p.grad -=", "p.grad.data -=")


def block(generator, depth, count):
    for _ in range(count):
        indent = "    " * depth
        if depth < 3 and generator.random() < 0.12:
            yield indent + expand("if {t}.mean() + 0.01 * {s} > 0.0123:", generator)
            yield from block(generator, depth + 1, 2)
            if generator.random() < 0.5:
                yield indent + "else:"
                yield from block(generator, depth + 1, 1)
        else:
            yield indent + expand(generator.choice(STATEMENTS), generator)


def is_fused_alike(seed):
    source = START + "\n".join(block(random.Random(seed), 1, 8)) + "\n    p.sub_(x * y.cos())"
    namespace = {"torch": torch}
    exec(source, namespace)
    # Compiling takes most of the time, and a tensor of one element gets programs of its own.
    shapes = [(3, 7), (3, 7), (3, 7), (18,), (1,) if seed % 3 == 0 else (2,)]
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
