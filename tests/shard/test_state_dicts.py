import copy
import io
import os
import pickle

import pytest
import torch

import truestep as ts
from tests.sameness import Unfusable
from tests.shard.pool import on_ranks
from tests.shard.runs import (
    Model,
    assert_same,
    assert_same_run,
    compare,
    everyones,
    state_bytes,
    train,
    whole_state,
)

KINDS = pytest.mark.parametrize(
    "kind",
    [ts.optim.AdamW, torch.optim.AdamW, Unfusable],
    ids=["ours", "fused", "whole"],
)


@KINDS
@on_ranks(3)
def test_a_consolidated_dict_is_the_plain_one_and_never_stale(group, kind):
    model, plain = Model(), Model()
    optimizer, expected = ts.shard(kind(model.groups()), group), ts.fuse(kind(plain.groups()))
    assert_same(optimizer.state_dict(), expected.state_dict())
    optimizer.consolidate_state_dict()
    assert not optimizer.state  # Reading has changed nothing.
    for pair in [(model, optimizer), (plain, expected)]:
        train(*pair, [0])
    before = copy.deepcopy(expected.state_dict())
    optimizer.consolidate_state_dict(to=1)
    if group.rank() == 1:
        found = optimizer.state_dict()
        assert list(found["state"]) == list(before["state"])
        torch.save(found, file := io.BytesIO())
        assert_same(torch.load(io.BytesIO(file.getvalue()), weights_only=True), before)
    else:
        with pytest.raises(ts.TruestepError, match="holds only its share"):
            optimizer.state_dict()
    train(model, optimizer, [1, 2])
    with pytest.raises(ts.TruestepError, match="consolidate_state_dict"):
        optimizer.state_dict()
    if group.rank() == 1:
        assert_same(found, before)


@KINDS
@on_ranks(3)
def test_a_plain_dict_in_any_order_loads_and_stays_untouched(group, kind):
    plain = Model()
    expected = ts.fuse(kind(plain.groups(), lr=0.05))
    train(plain, expected, range(2))
    given = copy.deepcopy(expected.state_dict())
    given["state"] = dict(reversed(given["state"].items()))
    before = copy.deepcopy(given)
    model = copy.deepcopy(plain)
    optimizer = ts.shard(kind(model.groups()), group)
    optimizer.load_state_dict(given)
    assert state_bytes(optimizer) < 0.6 * state_bytes(expected)
    for pair in [(model, optimizer), (plain, expected)]:
        train(*pair, range(2, 4))
    assert_same_run((model, optimizer), (plain, expected))
    assert_same(given, before)


@pytest.mark.parametrize("kind", [ts.optim.Adan, torch.optim.AdamW], ids=["ours", "fused"])
@on_ranks(2)
def test_state_of_the_wrong_shape_is_refused_by_name(group, kind):
    optimizer, expected = compare(group, lambda model: kind(model.named_parameters()), 2)
    given = copy.deepcopy(expected.state_dict())
    given["state"][2]["exp_avg"] = given["state"][2]["exp_avg"].t()
    with pytest.raises(ts.TruestepError, match=r"a: 'exp_avg' has shape \(9, 7\)"):
        optimizer.load_state_dict(given)
    given["param_groups"][0]["params"].pop()
    with pytest.raises(ValueError, match="doesn't match the size"):
        optimizer.load_state_dict(given)
    assert_same(whole_state(optimizer), expected.state_dict())


@KINDS
@on_ranks(2)
def test_hooks_fire_once_and_see_whole_tensors(group, kind):
    optimizer, expected = compare(group, lambda model: kind(model.groups()), 1)
    seen = []
    optimizer.register_state_dict_post_hook(lambda _, given: seen.append(copy.deepcopy(given)))
    optimizer.register_load_state_dict_pre_hook(lambda _, given: seen.append(copy.deepcopy(given)))
    share = state_bytes(optimizer)
    optimizer.load_state_dict(whole_state(optimizer))
    assert_same(seen, [expected.state_dict()] * 2)
    assert state_bytes(optimizer) == share


@on_ranks(2)
def test_a_share_is_not_pickled_as_if_it_were_all(group):
    optimizer, _ = compare(group, lambda model: ts.optim.Adam(model.groups()), 1)
    for call in (pickle.dumps, copy.deepcopy):
        with pytest.raises(ts.TruestepError, match="cannot be copied or pickled"):
            call(optimizer)
    with pytest.raises(ValueError, match="from 0 to 1"):
        optimizer.consolidate_state_dict(to=2)


@on_ranks(2)
def test_an_edit_of_the_state_ends_a_consolidation(group):
    optimizer, _ = compare(group, lambda model: ts.optim.Adam(model.groups()), 1)
    optimizer.consolidate_state_dict(to=None)
    for state in optimizer.state.values():
        state["exp_avg"].zero_()
    with pytest.raises(ts.TruestepError, match="consolidate_state_dict"):
        optimizer.state_dict()
    assert not any(state["exp_avg"].any() for state in whole_state(optimizer)["state"].values())


@KINDS
@on_ranks(3)
def test_a_parameter_that_leaves_the_groups_comes_back_with_its_state(group, kind):
    model, plain = Model(), Model()
    runs = (model, ts.shard(kind(model.groups()), group)), (plain, ts.fuse(kind(plain.groups())))
    for each, optimizer in runs:
        train(each, optimizer, [2])
        embedding = optimizer.param_groups[0]["params"].pop(0)
        train(each, optimizer, [3])
        optimizer.add_param_group({"params": [embedding]})
        train(each, optimizer, [4])
    assert_same_run(*runs)


@KINDS
@on_ranks(2)
def test_pieces_that_are_handed_to_another_parameter_are_refused_by_name(group, kind, tmp_path):
    model, plain = Model(), Model()
    optimizer = ts.shard(kind(model.named_parameters()), group)
    expected = ts.fuse(kind(plain.named_parameters()))
    for pair in [(model, optimizer), (plain, expected)]:
        train(*pair, [2])
    saved, old = whole_state(optimizer), model.embedding
    model.embedding = model.head = torch.nn.Parameter(old.detach().clone())
    optimizer.param_groups[0]["params"][0] = model.embedding
    optimizer.state[model.embedding] = optimizer.state.pop(old)
    for call in (
        optimizer.consolidate_state_dict,
        lambda: ts.save(tmp_path, {"optimizer": optimizer}),
        lambda: train(model, optimizer, [3]),
    ):
        with pytest.raises(ts.TruestepError, match=r"state of embedding has .* state\.pop\(old\)"):
            call()
    optimizer.load_state_dict(saved)  # as the error advises
    for pair in [(model, optimizer), (plain, expected)]:
        train(*pair, [3])
    assert_same_run((model, optimizer), (plain, expected))


@on_ranks(2)
def test_a_load_that_must_gather_does_not_hang_on_one_rank(group):
    optimizer, expected = compare(group, lambda m: ts.optim.Adam(m.groups()), 1)
    optimizer.register_load_state_dict_post_hook(lambda _: None)
    if group.rank() == 0:
        os.environ["TRUESTEP_TIMEOUT"] = "0.1"
        with pytest.raises(ts.TruestepError, match=r"load_state_dict\(\) must be called on all 2"):
            optimizer.load_state_dict(expected.state_dict())
        del os.environ["TRUESTEP_TIMEOUT"]
    everyones(group, None)
    assert_same(whole_state(optimizer), expected.state_dict())


@on_ranks(2)
def test_a_hook_that_needs_whole_tensors_is_refused_in_a_save(group, tmp_path):
    optimizer, expected = compare(group, lambda m: ts.optim.Adam(m.named_parameters()), 1)
    for each in (optimizer, expected):
        each.register_state_dict_post_hook(lambda _, d: {"x": d["state"][0]["exp_avg"].half()})
    with pytest.raises(ts.TruestepError, match="a hook of it, computes with the state's tensors"):
        ts.save(tmp_path / "run", {"optimizer": optimizer})
    assert_same(whole_state(optimizer), expected.state_dict())


@on_ranks(2)
def test_a_wrapper_is_not_saved_as_if_it_were_the_sharded_optimizer_inside(group, tmp_path):
    from pytorch_optimizer import Lookahead

    inner = ts.shard(ts.optim.Adam(Model().named_parameters()), group)
    ts.save(tmp_path, {"optimizer": inner})
    run = {"optimizer": Lookahead(inner)}
    for call in (ts.save, ts.load, lambda _, run: ts.shard(run["optimizer"], group)):
        with pytest.raises(ts.TruestepError, match="Lookahead wraps a sharded Adam"):
            call(tmp_path, run)


class Several:
    """It does what a checkpoint asks of an optimizer, and has no base class."""

    def __init__(self, inner):
        self.optimizers, self.param_groups = [inner], inner.param_groups

    def state_dict(self):
        return self.optimizers[0].state_dict()

    def load_state_dict(self, state_dict):
        self.optimizers[0].load_state_dict(state_dict)


@pytest.mark.parametrize("base", [object, torch.optim.Optimizer])
@on_ranks(2)
def test_a_wrappers_list_is_saved_unless_it_holds_a_sharded_optimizer(group, base, tmp_path):
    model, folder = Model(), tmp_path / str(group.rank())
    inner = ts.optim.Adam(model.parameters(), lr=0.5)
    run = {"model": model, "optimizer": type("Several", (Several, base), {})(inner)}
    ts.save(folder, run)
    inner.param_groups[0]["lr"] = 0.25
    ts.load(folder, run)
    assert inner.param_groups[0]["lr"] == 0.5
    ts.shard(inner, group)
    for call in (ts.save, ts.load):
        with pytest.raises(ts.TruestepError, match="Several wraps a sharded Adam"):
            call(folder, run)
