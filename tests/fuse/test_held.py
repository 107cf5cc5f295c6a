"""Other code that holds a tensor, or a view of one, sees what it would see unfused."""

import pytest
import torch

import truestep as ts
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
from tests.shard.pool import on_ranks

STEPS = {
    "state written, then replaced": "s['m'] = s['m'].mul_(0.5) + g",
    "state written, then reused": "s['n' if 'm' in s else 'm'] = s.popitem()[1].mul_(2) + g",
    "state replaced on one branch": "s['m'] = s['m'] + g if up else s['m'].sub_(g)",
    "state left alone on one branch": "if up: s['m'] = s['m'] + g",
    "state's data assigned": "s['m'].data = s['m'].mul_(0.5) + g",
    "gradient written, then replaced": "p.grad = g.mul_(2) + p",
    "gradient replaced on one branch": "p.grad = g + p if up else g.mul_(2)",
    "gradient's data assigned": "g.data = g + p if up else g.mul_(2) - p",
    "gradient moved to the state": "s['m'] = g.add_(s['m']); p.grad = g * 2",
    "parameter written, then assigned": "p.data = p.mul_(0.5) - g",
    "parameter assigned on one branch": "p.data = p - g if up else p.sub_(g)",
    "parameter and state traded": "s['m'], p.data = p.data, s['m'].sub_(g)",
}


def kind_of(line):
    names = {}
    exec(f"def update(self, p, s):\n g = p.grad; up = g.sum() > 0\n {line}", names)
    return per_parameter(names["update"])


def few_weights(dtype=torch.float64):
    return weights(dtype, [(3, 5)] * 5)


def seen_by_holders(optimizer, holds_state=True):
    """Some parameters have holders of the tensors themselves, some of views, and one has none."""
    params, held, seen = params_of(optimizer), [], []
    if holds_state:
        optimizer.state.update({p: {"m": torch.ones_like(p)} for p in params})
    for step in range(3):
        set_gradients(params, step)
        for place, p in enumerate(params[1:]):
            tensors = [p.grad, *(optimizer.state[p].values() if holds_state else ())]
            held += [p.detach(), *(t.detach() if place % 2 else t for t in tensors)]
        optimizer.step()
        seen.append([t.clone() for t in (*held, *params, *(p.grad for p in params))])
    return seen


@pytest.mark.parametrize("name", STEPS)
def test_holders_see_each_write(name):
    plain, fused = twins(kind_of(STEPS[name]), few_weights, strict=True)
    assert_alike(seen_by_holders(fused), seen_by_holders(plain))
    assert_alike(everything(fused), everything(plain))
    assert ts.explain(fused).fused_fraction == 1


def test_holders_of_weights_that_have_masters():
    kind = kind_of(STEPS["parameter written, then assigned"])
    optimizer = ts.fuse(kind(params := few_weights(torch.bfloat16)), master_weights=True)
    set_gradients(params, 0)
    view, before = params[0].detach(), params[0].detach().clone()
    optimizer.step()
    assert torch.equal(view, before / 2) and not torch.equal(view, params[0])


@on_ranks(2)
def test_one_rank_alone_holds_weights_and_gradients(group):
    kind = kind_of("p.grad = g.mul_(2) + p; p.data = p.mul_(0.5) - g if up else p.sub_(g)")
    plain, sharded = kind(few_weights()), ts.shard(ts.fuse(kind(few_weights()), True), group)
    if group.rank() == 0:
        assert_alike(seen_by_holders(sharded, False), seen_by_holders(plain, False))
    for step in range(3 * group.rank()):
        set_gradients(params_of(sharded), step)
        sharded.step()


def test_a_tensor_whose_data_is_assigned_stays_the_same_object():
    kind = kind_of("g.data = g + p; s['m'].data = s['m'] + g")
    optimizer = ts.fuse(kind(params := few_weights()), strict=True)
    set_gradients(params, 0)
    optimizer.state.update({p: {"m": torch.ones_like(p)} for p in params})
    grad, m = params[0].grad, optimizer.state[params[0]]["m"]
    optimizer.step()
    assert grad is params[0].grad and m is optimizer.state[params[0]]["m"]


def test_state_that_is_the_gradient_itself_sees_a_write_to_the_gradient():
    """As after `zero_grad(set_to_none=False)`."""
    pair = twins(kind_of("g.add_(p); s['m'] = 0.9 * s['m'] + g if s else g"), few_weights)
    with our_warnings() as messages:
        for optimizer in pair:
            set_gradients(params_of(optimizer), 0)
            for _ in range(3):
                optimizer.step()
    assert_alike(everything(pair[1]), everything(pair[0]))
    assert "both grad and state.m" in messages[0]
    assert ts.explain(pair[1]).fused_fraction == 1


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("g.data = g * 2; p.grad = g + p", "cannot be followed"),
        ("p.data = p.mul_(0.5) - s['m'].add_(g)", "share memory"),
    ],
)
def test_holders_see_the_original_step_where_the_kernel_is_refused(line, reason):
    seen = []
    for optimizer in twins(kind_of(line), few_weights):
        set_gradients(params := params_of(optimizer), 0)
        flat = torch.ones(20, dtype=torch.float64)
        optimizer.state.update(
            {p: {"m": flat[i : i + 15].view(3, 5)} for i, p in enumerate(params)}
        )
        seen.append([params[0].detach(), params[0].grad])
        with our_warnings() as messages:
            optimizer.step()
    assert_alike(seen[1], seen[0])
    assert reason in messages[0]
