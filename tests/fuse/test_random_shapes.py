"""Random views, reductions and broadcasts, on shapes whose sizes coincide or are 1.

Much of what torch accepts here pairs elements that no kernel can. It must then fall back.
"""

import copy
import random
import warnings

import pytest
import torch

import truestep as ts
from tests.fuse.twins import params_of, per_parameter, take_steps, weights

EXPRESSIONS = [
    *("{x}.sum({d})", "{x}.mean({d}, keepdim=True)", "{x}.amax(({d}, {d}))", "{x}.norm(dim={d})"),
    *("{x}.unsqueeze({d})", "{x}.squeeze()", "{x}.squeeze({d})", "{x}.transpose({d}, {d})"),
    *("{x}.flatten()", "{x}.flatten({d})", "{x}.reshape(-1, 1)", "{x}.reshape(len(p), -1)"),
    *("{x}.reshape(-1, p.size(-1))", "{x}.reshape_as({x})", "{x}.expand_as({x})", "{x}[None]"),
    *("{x}.reshape(-1)[::{k}]", "{x}[..., None]", "{x}.clone()", "{x}.contiguous()", "{x} @ {x}"),
    *("{x} * {x}", "{x} - {x}", "{x} + {x}", "{x} * {x}.numel()", "{x}.new_ones({x}.shape)"),
    *("torch.ones(p.size({d})).to(p)", "{x}.mean({d}).mul({x})", "{x}.sub({x}.sum({d}, True))"),
]
WRITES = ["{x}.mul_(0.5)", "{x}.add_({x}.clone())", "{x}.copy_({x}.cos())"]


def build(lines):
    """Each value is blended into the state, so that the next step has to guess its shape."""
    source = "def update(self, p, state):\n    g = p.grad\n    " + "\n    ".join(lines)
    namespace = {"torch": torch}
    exec(source, namespace)
    return per_parameter(namespace["update"])


def runs(lines, shapes):
    optimizer = build(lines)(weights(shapes=shapes))
    try:
        take_steps((optimizer, optimizer), 2)
    except (RuntimeError, IndexError, TypeError):
        return False
    return True


def random_lines(draw, shapes):
    lines, names = [], ["p.data", "g"]
    choices = {"x": names, "d": [0, 1, -1, -2, 2], "k": [2, 3]}

    def filled(text):
        start, *parts = text.split("{")
        choices["x"] = [*names, names[-1], names[-1]]
        return start + "".join(f"{draw.choice(choices[part[0]])}{part[2:]}" for part in parts)

    while len(names) < 7:
        name, is_write = f"v{len(names)}", draw.random() < 0.1
        new = [filled(draw.choice(WRITES))]
        if not is_write:
            new = [f"{name} = {filled(draw.choice(EXPRESSIONS))}"]
            old = f"state.setdefault('{name}', torch.zeros({name}.shape).to(p))"
            new += [draw.choice([f"{old}.add_({name})", f"state['{name}'] = {old} + {name}"])]
        if runs(lines + new, shapes):
            lines += new
            names += [] if is_write else [name]
    return lines


def is_fused_alike(seed):
    draw = random.Random(seed)
    ndim = draw.choice([1, 2, 2, 3, 3, 4])
    shapes = [tuple(draw.choice([1, 2, 2, 3, 3, 4]) for _ in range(ndim)) for _ in range(3)]
    shapes = [shapes[0], *shapes[1 : draw.randint(1, 3)], shapes[0]]
    lines = random_lines(draw, shapes)
    print(shapes, *lines, sep="\n")
    kind = build(lines)
    plain, fused = kind(weights(shapes=shapes)), ts.fuse(kind(weights(shapes=shapes)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ts.TruestepWarning)
        take_steps((plain, fused), 1, error=1e-9)
        resumed = ts.fuse(kind(params_of(fused)))
        resumed.load_state_dict(copy.deepcopy(fused.state_dict()))
        plain.load_state_dict(plain.state_dict())
        take_steps((plain, resumed), 1, first=1, error=1e-9)
    print(*ts.explain(resumed).reasons)
    return ts.explain(resumed).backend != "original"


@pytest.fixture(autouse=True)
def nothing_is_compiled(monkeypatch):
    monkeypatch.setenv("TRUESTEP_BACKEND", "foreach")


def test_a_few():
    assert sum(map(is_fused_alike, range(6))) >= 3


@pytest.mark.slow
@pytest.mark.parametrize("first", range(100, 2100, 200))
def test_many(first):
    assert sum(map(is_fused_alike, range(first, first + 200))) >= 100
