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
    "gradient's data assigned, then replaced": "g.data = g.mul_(3) * 2; p.grad = g + p",
    "gradient's data assigned, or replaced": "if up: g.data = g * 2\n else: p.grad = g + p",
    "state's data assigned, then replaced": "s['m'].data = s['m'] * 2; s['m'] = s['m'] + g",
    "state given the gradient's memory": "s['m'].data = g; p.grad = g + p",
    "a copy of the gradient written": "p.grad = g.mul_(3).t().contiguous().mul_(2).t() + p",
}


def kind_of(line):
    names = {"torch": torch}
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


def test_a_held_gradient_that_moves_to_the_state_is_clipped():
    kind = kind_of("s['m'] = g; p.grad = g * 2")
    plain, fused = twins(kind, few_weights, strict=True, clip_grad_norm=0.5)
    for optimizer in plain, fused:
        set_gradients(params_of(optimizer), 0)
    held = params_of(fused)[0].grad
    torch.nn.utils.clip_grad_norm_(params_of(plain), 0.5)
    plain.step()
    fused.step()
    assert_alike(everything(fused), everything(plain))
    assert fused.state[params_of(fused)[0]]["m"] is held


def test_holders_of_weights_that_have_masters():
    kind = kind_of(STEPS["parameter written, then assigned"])
    optimizer = ts.fuse(kind(params := few_weights(torch.bfloat16)), master_weights=True)
    set_gradients(params, 0)
    view, before = params[0].detach(), params[0].detach().clone()
    optimizer.step()
    assert torch.equal(view, before / 2) and not torch.equal(view, params[0])


@on_ranks(2)
def test_one_rank_alone_holds_weights_and_gradients(group):
    kind = kind_of(
        "g.data = g.mul_(2) * 3; p.grad = g + p; p.data = p.mul_(0.5) - g if up else p.sub_(g)"
    )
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
    ("alias", "line"),
    [
        ("grad", "s['m'] = 0.9 * s['m'] + g; g.mul_(0.5)"),
        ("grad", "d = g - s['m']; s['m'] = g; p.grad = g + d + p; p.sub_(p.grad)"),
        ("data", "d = p - s['m']; s['m'] = p.clone(); p.sub_(g - 0.5 * d)"),
        ("data", "d = p - s['m']; s['m'] = p.data; p.data = p.data - g + 0.5 * d"),
    ],
)
def test_state_that_is_an_alias_fuses_if_it_is_read_before_the_write(alias, line):
    seen = []
    for optimizer in twins(kind_of(line), few_weights, strict=True):
        set_gradients(params := params_of(optimizer), 0)
        optimizer.state.update({p: {"m": getattr(p, alias)} for p in params})
        for _ in range(3):
            optimizer.step()
        seen.append(everything(optimizer))
    assert_alike(seen[1], seen[0])


@pytest.mark.parametrize(
    ("state", "grad", "line", "fuses"),
    [
        (slice(5, 20), slice(15), "g.mul_(2); s['m'] = s['m'] + g", False),
        (slice(15), slice(5, 20), "g.mul_(2); s['m'] = s['m'] + g", False),
        (slice(5, 20), slice(15), "s['m'] = s['m'] + g; g.mul_(2)", True),
        (slice(15, 30), slice(15), "g.mul_(2); s['m'] = s['m'] + g", True),
        (slice(1, 30, 2), slice(0, 30, 2), "g.mul_(2); s['m'] = s['m'] + g", True),
    ],
)
def test_state_and_gradient_that_are_views_of_one_buffer(state, grad, line, fuses):
    seen = []
    for optimizer in twins(kind_of(line), few_weights):
        buffers = torch.arange(150.0, dtype=torch.float64).view(5, 30)
        for p, buffer in zip(params_of(optimizer), buffers):
            optimizer.state[p]["m"], p.grad = buffer[state].view(3, 5), buffer[grad].view(3, 5)
        with our_warnings() as messages:
            optimizer.step()
        seen.append([everything(optimizer), buffers])
    assert_alike(seen[1], seen[0])
    assert not messages if fuses else "both grad and state.m" in messages[0]


def test_an_alias_that_only_a_total_reads_sees_a_write_to_the_gradient():
    class Hypergradient(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            group, total = self.param_groups[0], 0.0
            for p in group["params"]:
                p.grad.add_(p, alpha=0.5)
                total += (p.grad * self.state[p].get("last", 0)).sum().item()
                self.state[p]["last"] = p.grad
            for p in group["params"]:
                p.sub_(p.grad, alpha=0.1 / (1 + abs(total)))

    pair = twins(Hypergradient, few_weights)
    with our_warnings() as messages:
        for optimizer in pair:
            set_gradients(params_of(optimizer), 0)
            optimizer.step()
            optimizer.step()
    assert_alike(everything(pair[1]), everything(pair[0]))
    assert "both grad and state.last" in messages[0]


@pytest.mark.parametrize(
    ("call", "layout", "fuses"),
    [
        ("contiguous()", lambda g: g.contiguous(memory_format=torch.channels_last), True),
        ("reshape(2, -1)", lambda g: g.contiguous(memory_format=torch.channels_last), True),
        ("contiguous()", lambda g: torch.stack([g, g], -1)[..., 0], True),
        ("flatten()", lambda g: torch.stack([g, g], -1)[..., 0], False),  # a view
    ],
)
def test_a_held_gradient_is_written_through_what_may_be_a_copy(call, layout, fuses):
    kind, seen = kind_of(f"p.grad = g.{call}.mul_(2).reshape(p.shape) + p"), []
    for optimizer in twins(kind, lambda: weights(shapes=[(2, 3, 4, 5)] * 3)):
        set_gradients(params := params_of(optimizer), 0)
        for p in params:
            p.grad = layout(p.grad)
        seen.append([p.grad for p in params])
        with our_warnings() as messages:
            optimizer.step()
        seen[-1] += [p.grad for p in params]
    assert_alike(seen[1], seen[0])
    assert not messages if fuses else "through a reshape of grad" in messages[0]


def test_strides_that_the_original_step_may_have_changed_are_not_trusted():
    kind = kind_of("p.data = p.data.t().contiguous().mul_(0.5).t() - g")
    optimizer = ts.fuse(kind(params := few_weights()), strict=True)
    set_gradients(params, 0)
    views = [params[0].detach()]
    optimizer.step()
    optimizer.step()
    views.append(params[0].detach())
    with pytest.raises(ts.TruestepError, match="through a reshape of param"):
        optimizer.step()


def test_holders_see_the_original_step_where_the_kernel_is_refused():
    seen = []
    for optimizer in twins(kind_of("p.data = p.mul_(0.5) - s['m'].add_(g)"), few_weights):
        set_gradients(params := params_of(optimizer), 0)
        flat = torch.ones(20, dtype=torch.float64)
        optimizer.state.update(
            {p: {"m": flat[i : i + 15].view(3, 5)} for i, p in enumerate(params)}
        )
        seen.append([params[0].detach(), params[0].grad])
        with our_warnings() as messages:
            optimizer.step()
    assert_alike(seen[1], seen[0])
    assert "share memory" in messages[0]
