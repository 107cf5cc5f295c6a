"""Steps that tell parameters apart get the original's result."""

import pytest
import torch

import truestep as ts
from tests.fuse.twins import (
    assert_alike,
    assert_fuses,
    everything,
    our_warnings,
    params_of,
    per_parameter,
    take_steps,
    twins,
    weights,
)
from tests.sameness import set_gradients
from truestep.fuse import planner
from truestep.fuse.watch.loops import Loops

SPECIAL = 2  # neither the first nor the last of its shape, nor of all


def scaled_by(scale):
    """SGD whose step size is `scale(optimizer, place, parameter)`."""

    class Scaled(torch.optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {"lr": 0.1, "step": 0})
            self.ids = {id(params[SPECIAL])}
            self.names = {p: f"layer{place}" for place, p in enumerate(params)}
            self.own = list(params)

        @torch.no_grad()
        def step(self):
            (group,) = self.param_groups
            group["step"] += 1
            for place, p in enumerate(group["params"]):
                if p.grad is not None:
                    p.sub_(p.grad, alpha=group["lr"] * scale(self, place, p))

    return Scaled


WAYS = {
    "position": lambda self, place, p: 1 + (place == SPECIAL),
    "identity": lambda self, place, p: 1 + (id(p) in self.ids),
    "is": lambda self, place, p: 1 + (p is self.own[SPECIAL]),
    "name": lambda self, place, p: 1 + (self.names[p] == "layer2"),
    "a table by id": lambda self, place, p: (
        vars(self).setdefault("by_id", {}).setdefault(id(p), 1 + place)
    ),
    "count": lambda self, place, p: len(params_of(self)),
    "sizes": lambda self, place, p: 100 / sum(each.numel() for each in params_of(self)),
    "on one branch": lambda self, place, p: 2 if p.norm() > 0 and id(p) in self.ids else 1,
    "on the other": lambda self, place, p: 1 if p.norm() == 0 or id(p) not in self.ids else 2,
}


@pytest.mark.parametrize("way", WAYS)
def test_it_is_recorded_in_full_and_still_fuses(way):
    _, fused = assert_fuses(scaled_by(WAYS[way]), steps=3)
    reason = "it nests" if way in ("count", "sizes") else "tells parameters apart"
    assert reason in str(ts.explain(fused))


def test_a_step_that_keeps_its_own_list_of_parameters():
    class Listing(torch.optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {})
            self.own = list(params)

        def step(self):
            for p in self.own:
                p.data.sub_(p.grad)

    assert_fuses(Listing)


def test_an_attribute_is_part_of_the_class_and_may_change():
    pair = assert_fuses(scaled_by(lambda self, place, p: getattr(p, "lr_scale", 1.0)))
    for step, scale in enumerate([0.5, 3.0]):
        for optimizer in pair:
            params_of(optimizer)[SPECIAL].lr_scale = scale
        take_steps(pair, 1, first=step)
    assert not ts.explain(pair[1]).notes


def test_shape_decides():
    _, fused = assert_fuses(scaled_by(lambda self, place, p: p.ndim + 1 / p.shape[0]))
    assert not ts.explain(fused).notes


def test_shape_begins_to_decide():
    assert_fuses(scaled_by(lambda self, i, p: p.ndim if self.param_groups[0]["step"] > 2 else 1))


def test_a_warm_up_from_zero_hides_nothing():
    pair = twins(scaled_by(WAYS["identity"]), strict=True)
    for step in range(3):
        for optimizer in pair:
            optimizer.param_groups[0]["lr"] = step / 10
        take_steps(pair, 1, first=step)


def test_a_parameter_that_gets_its_first_gradient_late():
    pair = twins(scaled_by(WAYS["identity"]), strict=True)
    for step in range(3):
        for optimizer in pair:
            set_gradients(params := params_of(optimizer), step)
            params[SPECIAL].grad = params[SPECIAL].grad if step else None
            optimizer.step()
    assert_alike(everything(pair[1]), everything(pair[0]))


def test_a_change_to_the_optimizer_between_steps_is_noticed():
    pair = twins(scaled_by(WAYS["identity"]), strict=True)
    for optimizer in pair:
        optimizer.ids.clear()
    take_steps(pair, 3)
    for optimizer in pair:
        optimizer.ids.add(id(params_of(optimizer)[SPECIAL]))
    take_steps(pair, 1, first=3)


def test_two_stand_ins_notice_a_late_use_of_position():
    assert_fuses(scaled_by(lambda self, i, p: 1 + i * (self.param_groups[0]["step"] > 2)))


def late(self, place, p):
    return 1 + (self.param_groups[0]["step"] > 6 and id(p) in self.ids)


def test_a_late_use_of_identity_pays_from_that_step_on():
    pair = twins(scaled_by(late), strict=True)
    for step in range(8):
        take_steps(pair, 1, first=step)
        assert bool(ts.explain(pair[1]).notes) == (step >= 6)
    (note,) = ts.explain(pair[1]).notes
    assert f"test_planner.py:{late.__code__.co_firstlineno + 1}" in note and "group of" in note


def test_the_periodic_check_is_a_net_under_the_watching(monkeypatch):
    monkeypatch.setattr(planner, "CHECK_INTERVAL", 9)
    monkeypatch.setattr(Loops, "pay", lambda *_: None)
    optimizer = ts.fuse(scaled_by(late)(params := weights()), strict=True)
    set_gradients(params, 0)
    for _ in range(8):
        optimizer.step()
    before = everything(optimizer)
    with pytest.raises(ts.TruestepError, match="up to 8 steps"):
        optimizer.step()
    assert_alike(everything(optimizer), before, 0)
    optimizer.step()
    assert_alike(params[SPECIAL].data, before["data"][SPECIAL] - 0.2 * params[SPECIAL].grad)


def test_recording_in_full_assumes_nothing():
    assert_fuses(scaled_by(late), steps=8, record_in_full=True)


@pytest.mark.parametrize("options", [{}, {"record_in_full": True}])
def test_a_count_of_the_branches_that_were_taken(options):
    class Picky(torch.optim.SGD):
        def step(self):
            if sum([bool(p.norm() == 0) for p in params_of(self)]) != 1:
                super().step()

    with our_warnings():
        take_steps(twins(Picky, **options), 2)


def test_a_filter_by_the_data_is_confirmed_on_the_real_branches():
    class Filtering(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            if live := [p for p in params_of(self) if p.norm() > 0]:
                torch._foreach_sub_(live, [p.grad for p in live])

    assert "through a branch" in str(ts.explain(assert_fuses(Filtering)[1]))


def test_the_quick_recording_does_not_grow_with_the_parameters(monkeypatch):
    optimizer = ts.fuse(per_parameter(lambda self, p, state: p.sub_(p.grad))(params := weights()))
    set_gradients(params, 0)
    optimizer.step()
    runs, run = [], planner.Sandbox.run
    monkeypatch.setattr(
        planner.Sandbox,
        "run",
        lambda self, members, *a, **k: runs.append(members) or run(self, members, *a, **k),
    )
    optimizer.step()
    assert list(map(len, runs)) == [2]


def test_a_late_count_of_parameters_in_shared_state():
    def counting(self, place, p):
        if self.param_groups[0]["step"] == 4:
            self.param_groups[0]["resets"] = self.param_groups[0].get("resets", 0) + 1
        return 1

    assert_fuses(scaled_by(counting), steps=5)


def test_a_full_recording_makes_rows_for_parameters_of_different_dimensions():
    def update(self, p, state):
        state.setdefault("row", p.new_zeros(len(p)))
        p.sub_(p.grad)

    shapes = [(5, 7), (5, 3, 2)]
    assert_fuses(
        per_parameter(update), 2, make_weights=lambda: weights(shapes=shapes), record_in_full=True
    )
