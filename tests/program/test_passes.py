import random

import pytest
import torch

import truestep as ts
from tests.sameness import assert_same, parameters, train
from truestep.engine import Engine, Job
from truestep.program import chain, schedule
from truestep.trace import Graph

SLOTS = ["param", "grad", "a", "b"]


def test_lamb_stores_its_moments_in_the_first_pass_and_reads_no_gradient_in_the_second():
    report = ts.explain(train(ts.optim.Lamb(parameters()), 1))
    program = report._outcomes[0].program
    first, second = schedule(program).passes
    assert [name for name, _ in first.stores] == ["state['exp_avg']", "state['exp_avg_sq']"]
    assert set(second.loads.values()) == {"param", "state['exp_avg']", "state['exp_avg_sq']"}


def random_update(seed, slots):
    """New values for some slots, from any of the old ones and from reductions at any depth."""
    rng = random.Random(seed)
    values = list(slots.values())
    for _ in range(rng.randint(1, 9)):
        x, y = rng.choice(values), rng.choice(values)
        choices = [
            x + y,
            x * y.tanh(),
            x / (y.norm() + 1),
            x - y.mean(),
            x + y.abs().max(),
            x.maximum(y),
        ]
        values.append(rng.choice(choices))
    return {name: rng.choice(values) for name in rng.sample(SLOTS, rng.randint(1, 4))}


def traced(seed):
    graph = Graph()
    stores = random_update(seed, {name: graph.tensor(name, torch.float64) for name in SLOTS})
    return graph.finish({name: value.node for name, value in stores.items()})


@pytest.mark.parametrize("backend", [None, "foreach"])
@pytest.mark.parametrize("seed", range(20))
def test_random_programs_in_a_chain_keep_their_meaning_when_cut(seed, backend):
    shapes = [(37,), (4, 5)]
    columns = {name: parameters(torch.float64, shapes, seed=i) for i, name in enumerate(SLOTS)}
    expected = {}
    for row in range(len(shapes)):
        slots = {name: column[row].clone() for name, column in columns.items()}
        for each in (seed, seed + 100):
            slots |= random_update(each, slots)
        expected |= {(name, row): value for name, value in slots.items()}
    ready = Engine().prepare(
        [Job(chain(traced(seed), traced(seed + 100)), columns, {}, backend)], str
    )
    ready.run()
    assert {outcome.backend for outcome in ready.outcomes()()} == {backend or "cpu"}
    assert_same({(name, row): columns[name][row] for name, row in expected}, expected)
