"""Ranks that differ get an error on every rank, and can go on afterwards."""

import copy

import pytest
import torch
from torch import nn

import truestep as ts
from tests.sameness import Unfusable
from tests.shard.pool import group_of, on_ranks
from tests.shard.runs import Model, assert_same, assert_same_run, give_gradients, train

KINDS = pytest.mark.parametrize(
    "kind", [ts.optim.Lamb, torch.optim.Adam, Unfusable], ids=["ours", "fused", "whole"]
)


@on_ranks(2)
def test_on_names_or_shapes(group):
    rank = group.rank()
    with pytest.raises(ts.TruestepError, match=r"bias: .*\(3,\).* on rank 0; .*\(4,\).* on rank 1"):
        ts.shard(ts.optim.Adam(nn.Linear(2, 3 + rank).named_parameters()), group)
    named = [(name, nn.Parameter(torch.ones(2))) for name in ("ab", "ba")[rank]]
    with pytest.raises(ts.TruestepError, match=r"a: .* at 0 in group 0 on rank 0; .* at 1 in"):
        ts.shard(ts.optim.Adam(named), group)
    with pytest.raises(ts.TruestepError, match="the class: Adam on rank 0; Lion on rank 1"):
        ts.shard((ts.optim.Adam, ts.optim.Lion)[rank](Model().parameters()), group)


@KINDS
@on_ranks(3)
def test_in_a_step(group, kind):
    model, plain, is_odd = Model(), Model(), group.rank() == 2
    optimizer = ts.shard(kind(model.named_parameters()), group)
    expected = ts.fuse(kind(plain.named_parameters()))
    for step in range(3):
        give_gradients(model, step)
        model.a.grad = None if is_odd else model.a.grad
        message = "the gradient of a: present on ranks 0, 1; None on rank 2"
        with pytest.raises(ts.TruestepError, match=message):
            optimizer.step()
        train(model, optimizer, [step])
    lr = optimizer.param_groups[0]["lr"]
    optimizer.param_groups[0]["lr"] = 0.5 if is_odd else lr
    with pytest.raises(ts.TruestepError, match=r"lr of group 0: .*; 0\.5 on rank 2"):
        optimizer.step()
    optimizer.param_groups[0]["lr"] = lr
    train(plain, expected, range(3))
    assert_same_run((model, optimizer), (plain, expected), exact=kind is not ts.optim.Lamb)
    optimizer.add_param_group({"params": [("new", nn.Parameter(torch.ones(2 + is_odd)))]})
    with pytest.raises(ts.TruestepError, match=r"new: .*\(3,\)"):
        optimizer.step()


@on_ranks(2)
def test_on_the_weights(group):
    model = Model(seed=group.rank())
    optimizer = ts.shard(ts.optim.Adam(model.named_parameters()), group)
    with pytest.raises(ts.TruestepError, match=r"the values of embedding \(is the model under DDP"):
        train(model, optimizer, [0])


@KINDS
@on_ranks(2)
def test_on_the_gradients_of_equal_weights(group, kind):
    """As when every rank has the same seed, and the model is not under DDP."""
    model = Model()
    optimizer = ts.shard(kind(model.named_parameters()), group)
    with pytest.raises(ts.TruestepError, match=r"the gradient's values of a \(is the model under"):
        train(model, optimizer, [2 + group.rank()])
    assert_same(model.state_dict(), Model().state_dict())


@on_ranks(2)
def test_gradients_may_differ_by_rounding_and_be_not_finite(group):
    near, odd = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.zeros(3))
    optimizer = ts.shard(ts.optim.SGD([near, odd], lr=1.0), group)
    near.grad = torch.tensor([0.0, (1.0049999, 1.0050001)[group.rank()]])
    odd.grad = torch.tensor([torch.inf, -torch.inf, torch.nan])
    optimizer.step()
    assert_same([near.data, odd.data], [-near.grad, -odd.grad], exact=False)


@on_ranks(2)
def test_gradients_may_differ_until_the_closure_has_run(group):
    """As when Lightning accumulates under no_sync(), and a layer is unfrozen in mid-run."""
    model, plain = Model(), Model()
    optimizer = ts.shard(Unfusable(model.parameters()), group)
    for step in (-3, -2, 2, 3):  # `late` starts in a step that makes no attempt to fuse.
        give_gradients(model, step + 2 * group.rank() * (step > 0))
        optimizer.step(lambda step=step: give_gradients(model, step))
    train(plain, Unfusable(plain.parameters()), (-3, -2, 2, 3))
    assert_same(model.state_dict(), plain.state_dict())


@on_ranks(2)
def test_an_option_may_be_a_ranks_own_device_or_path(group):
    model, plain, rank = Model(), Model(), group.rank()
    optimizer = torch.optim.SGD(model.parameters())
    for options in (optimizer.defaults, *optimizer.param_groups):
        options.update(device=f"cuda:{rank}", log=f"logs/{rank}")
    train(model, ts.shard(optimizer, group), [0])
    train(plain, ts.fuse(torch.optim.SGD(plain.parameters())), [0])
    assert_same(model.state_dict(), plain.state_dict())


@on_ranks(2)
def test_on_an_option_that_is_a_string(group):
    model, way = Model(), ("original", "match_rms_adamw")[group.rank()]
    optimizer = ts.shard(torch.optim.Muon(model.matrices(), adjust_lr_fn=way), group)
    with pytest.raises(
        ts.TruestepError, match="adjust_lr_fn of group 0: original on rank 0; match"
    ):
        train(model, optimizer, [0])


@pytest.mark.parametrize("kind", [ts.optim.SGD, Unfusable], ids=["ours", "whole"])
@on_ranks(2)
def test_on_the_schedule_of_an_ema(group, kind):
    rank = group.rank()
    for options, shown in [
        ({"decay": (0.5, 0.75)[rank]}, r"0\.5.* on rank 0; .*0\.75.* on rank 1"),
        ({"decay": lambda _: (0.5, 0.75)[rank]}, r"0\.5 on rank 0; .*0\.75 on rank 1"),
        ({"every": 1 + rank}, "every 1.* on rank 0; .*every 2.* on rank 1"),
    ]:
        model = Model()
        ema = ts.EMA(model, **options)
        ema.update()  # The first update copies, whatever the decay.
        optimizer = ts.shard(kind(model.parameters()), group)
        ema.attach(optimizer)
        with pytest.raises(ts.TruestepError, match=f"attached EMA 0: .*{shown}"):
            train(model, optimizer, [0])
        assert ema.updates == 1 and torch.equal(model.a, Model().a)


@on_ranks(2)
def test_on_skipping(group):
    model = Model()
    optimizer = ts.shard(ts.optim.Adam(model.parameters(), skip_nonfinite=True), group)
    give_gradients(model, 0)
    model.a.grad[0, 0] = torch.inf if group.rank() else 0
    with pytest.raises(ts.TruestepError, match="is taken on rank 0; is skipped on rank 1"):
        optimizer.step()
    model.a.grad[0, 0] = torch.inf
    with pytest.warns(ts.TruestepWarning, match="skipped"):
        optimizer.step()
    assert optimizer.skipped and not optimizer.state


@on_ranks(2)
def test_a_rank_that_fails_tells_the_others(group):
    model = Model()
    optimizer = ts.shard(ts.optim.Adam(model.named_parameters()), group)
    train(model, optimizer, [0])
    if group.rank() == 1:
        optimizer.state[model.embedding]["exp_avg"] = torch.ones(3)
    weights = model.embedding.clone()
    with pytest.raises(ts.TruestepError, match="embedding has shape") as caught:
        train(model, optimizer, [0])
    assert ("failed on rank 1" in str(caught.value)) == (group.rank() == 0)
    assert torch.equal(model.embedding, weights)


@on_ranks(2)
def test_what_cannot_be_sharded(group):
    with pytest.raises(ts.TruestepError, match="differentiable"):
        ts.shard(ts.optim.Adam(Model().parameters(), differentiable=True), group)
    first = nn.Parameter(torch.ones(8))
    twins = nn.ParameterList([first, nn.Parameter(first.data)])
    optimizer = ts.shard(ts.optim.Adam(twins.named_parameters()), group)
    with pytest.raises(ts.TruestepError, match="data of 0 and the data of 1 share memory"):
        train(twins, optimizer, [0])
    assert ts.shard(optimizer, group) is optimizer
    with pytest.raises(ts.TruestepError, match="another process group"):
        ts.shard(optimizer, group_of(3))
    if group.rank() == 1:
        with pytest.raises(ValueError, match="not a member"):
            ts.shard(optimizer, group_of(1))


@on_ranks(2)
def test_on_a_tensor_hyperparameter_clipping_or_an_ema(group):
    rank, model = group.rank(), Model()
    for options, message in [
        ({"lr": torch.tensor(0.5 + rank)}, r"lr of group 0: 0\.5 on rank 0; 1\.5 on rank 1"),
        ({"clip_grad_norm": 1.0 + rank}, r"clip_grad_norm: 1\.0 on rank 0; 2\.0 on rank 1"),
    ]:
        with pytest.raises(ts.TruestepError, match=message):
            train(model, ts.shard(ts.optim.SGD(model.parameters(), **options), group), [0])
    optimizer = ts.shard(ts.optim.SGD(model.parameters()), group)
    ema = ts.EMA(model).attach(optimizer) if rank == 0 else None
    with pytest.raises(ts.TruestepError, match="attached EMAs: 1 on rank 0; 0 on rank 1"):
        train(model, optimizer, [0])
    assert ema is None or ema.updates == 0
    assert torch.equal(model.a, Model().a)


@KINDS
@on_ranks(2)
def test_on_what_was_loaded(group, kind):
    model, plain = Model(), Model()
    expected, saved = ts.fuse(kind(plain.parameters())), []
    for step in (2, 3):
        train(plain, expected, [step])
        saved.append(copy.deepcopy(expected.state_dict()))
    model.load_state_dict(plain.state_dict())
    optimizer = ts.shard(kind(model.parameters()), group)
    for other in ("absent", "at step 1"):
        if group.rank() == 0 or other != "absent":
            optimizer.load_state_dict(saved[1 - group.rank()])
        message = f"the load since the last step: at step 2 on rank 0; {other} on rank 1"
        for call in (optimizer.consolidate_state_dict, lambda: train(model, optimizer, [4])):
            with pytest.raises(ts.TruestepError, match=message):
                call()
    optimizer.load_state_dict(saved[1])
    for pair in [(model, optimizer), (plain, expected)]:
        train(*pair, [4])
    assert_same_run((model, optimizer), (plain, expected), exact=kind is not ts.optim.Lamb)
