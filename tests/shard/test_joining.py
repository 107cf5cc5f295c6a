"""Uneven inputs under torch's Join, against the unsharded optimizer under `Join([model])`."""

import gc
import inspect
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.distributed.algorithms import Join

import truestep as ts
from tests.sameness import Unfusable
from tests.shard.pool import WORLD, like_nccl, on_ranks, quick_only
from tests.shard.runs import assert_same, everyones, whole_state

BATCHES = [3, 6, 0, 5]  # by rank


def network(group):
    torch.manual_seed(0)
    layers = nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 7), nn.Tanh(), nn.Linear(7, 1)
    return nn.parallel.DistributedDataParallel(nn.Sequential(*layers), process_group=group)


def batches(group):
    generator = torch.Generator().manual_seed(group.rank())
    return torch.randn(BATCHES[group.rank()], 4, 6, generator=generator)


def backward(model, batch):
    (loss := model(batch).square().mean()).backward()
    return loss


def plainly(model, optimizers, index, batch):
    backward(model, batch)
    for optimizer in optimizers:
        optimizer.step()
    model.zero_grad()


def scheduled_and_clamped(model, optimizers, index, batch):
    optimizers[0].param_groups[0]["lr"] = 0.1 / (index + 1)
    model.module[0].weight.data.clamp_(-0.3, 0.3)
    plainly(model, optimizers, index, batch)


def accumulating(model, optimizers, index, batch):
    """Rounds without a step, among them some ranks' last."""
    with nullcontext() if index % 2 else model.no_sync():
        backward(model, batch)
    if index % 2:
        optimizers[0].step()
        model.zero_grad()


def scaled(model, optimizers, index, batch):
    """One overflow comes after all other ranks have finished."""
    scaler = vars(model).setdefault("scaler", torch.amp.GradScaler("cpu"))
    scaler.scale(model(batch).square().mean() * (torch.inf if index == 4 else 1)).backward()
    scaler.step(optimizers[0])
    scaler.update()
    model.zero_grad()


def with_a_closure(model, optimizers, index, batch):
    model.zero_grad()
    optimizers[0].step(lambda: backward(model, batch))


def with_one_norm(model, optimizers, index, batch):
    backward(model, batch)
    norm = 2 * ts.grad_norm(*optimizers)
    for optimizer in optimizers:
        optimizer.step(grad_norm=norm)
    model.zero_grad()


def adamw(params):
    return [ts.optim.AdamW(params, lr=0.05, clip_grad_norm=0.1)]


CASES = {
    "scheduled": (adamw, scheduled_and_clamped),
    "accumulating": (adamw, accumulating),
    "scaled": (lambda params: [ts.fuse(torch.optim.AdamW(params, lr=0.05, fused=True))], scaled),
    "closure": (adamw, with_a_closure),
    "two optimizers": (lambda params: adamw(params[:2]) + adamw(params[2:]), with_one_norm),
    "fused": (lambda params: [ts.fuse(torch.optim.NAdam(params, lr=0.05))], with_a_closure),
    "whole tensors": (lambda params: [Unfusable(params)], plainly),
}


def check(group, case, listed=2):
    make, iteration = CASES[case]
    found = []
    for is_sharded in (True, False):
        model = network(group)
        optimizers = make(list(model.parameters()))
        ema = ts.EMA(model, 0.5).attach(optimizers[-1])
        sharded = [ts.shard(each, group) for each in optimizers if is_sharded]
        with Join([model, *sharded[:listed]]) if listed else model.join():
            for index, batch in enumerate(batches(group)):
                iteration(model, optimizers, index, batch)
        states = [whole_state(each)["state"] for each in optimizers]
        found.append([dict(model.state_dict()), states, dict(ema.state_dict())])
    # Unsharded, only the rank with the most inputs has the state of all steps.
    assert_same(found[0], everyones(group, found[1])[1])


@pytest.mark.parametrize("case", quick_only(CASES, "scheduled", "accumulating", "closure"))
@on_ranks(3)
def test_ranks_without_inputs_follow_the_others(group, case):
    check(group, case)


@pytest.mark.parametrize("listed", quick_only([0, 1], 0))
@on_ranks(3)
def test_optimizers_that_the_join_does_not_list_are_followed_too(group, listed):
    check(group, "two optimizers", listed)


@pytest.mark.slow
@on_ranks(WORLD)
def test_on_a_device_group(group):
    check(like_nccl(group), "scheduled")


@on_ranks(2)
def test_a_join_can_be_entered_again_and_steps_can_follow_it(group):
    model = network(group)
    optimizer = ts.shard(*adamw(model.parameters()), group)
    join = Join([model, optimizer])
    for epoch in range(3):
        with join if epoch < 2 else Join([model, optimizer]):
            for batch in batches(group):
                plainly(model, [optimizer], 0, batch)
        assert all(p.grad is None for p in model.parameters())
    plainly(model, [optimizer], 0, batch)
    assert [state["step"] for state in optimizer.state.values()] == [3 * 6 + 1] * 6
    assert_same(*everyones(group, dict(model.state_dict())))


@on_ranks(2)
def test_an_optimizer_alone_and_throwing_at_the_first_end(group):
    weight = torch.zeros(10)
    optimizer = ts.shard(ts.optim.SGD([weight], lr=1.0, momentum=0.5), group)
    with Join([optimizer]):
        for _ in range(1 + group.rank()):
            weight.grad = torch.ones(10)
            optimizer.step()
    assert weight.tolist() == [-2.5] * 10
    with (
        pytest.raises(RuntimeError, match="exhausted"),
        Join([optimizer], throw_on_early_termination=True),
    ):
        for _ in range(1 + group.rank()):
            optimizer.step()


@on_ranks(2)
def test_a_join_of_other_models_gives_its_usual_result_and_none_is_kept_alive(group):
    def train(model, joinables):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with Join(joinables):
            for batch in batches(group):
                plainly(model, [optimizer], 0, batch)

    model, expected = network(group), network(group)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("__enter__", "__exit__"):
            patch.setattr(Join, name, inspect.unwrap(getattr(Join, name)))
        train(expected, [expected])
    sharded = ts.shard(ts.optim.SGD([torch.zeros(4)]), group)
    train(model, [model])
    assert_same(dict(model.state_dict()), dict(expected.state_dict()))
    with pytest.raises(ValueError, match="optimizers last"):
        train(model, [sharded, model])
    references = weakref.ref(model), weakref.ref(sharded)
    del model, sharded
    gc.collect()
    assert [each() for each in references] == [None, None]


@on_ranks(2)
def test_what_a_rank_cannot_follow_is_an_error_on_all(group):
    model = network(group)
    optimizer = ts.shard(torch.optim.LBFGS(model.parameters(), max_iter=2), group)
    for joinables in ([optimizer, model], [model, optimizer, network(group)]):
        with pytest.raises(ValueError, match="optimizers last"), Join(joinables):
            pass
    with pytest.raises(ts.TruestepError, match="closure"), Join([model, optimizer]):
        for batch in batches(group):
            with_a_closure(model, [optimizer], 0, batch)
