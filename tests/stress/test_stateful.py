"""All that a training script does to its optimizer, in any order, beside plain torch."""

import copy
import tempfile

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

import truestep as ts
from tests.sameness import assert_identical, contents, parameters, set_gradients

SHAPES = [(5, 7), (5, 7), (17,), (), (3, 2, 3, 3), (17,)]
DECAY, THRESHOLD = 0.75, 2.0
KINDS = {
    "AdamW": {"amsgrad": True},
    "NAdam": {"weight_decay": 0.1},
    "SGD": {"momentum": 0.9, "dampening": 0.1},
    "RMSprop": {"momentum": 0.5},
}
tensors = st.integers(0, len(SHAPES) - 1)


def new_model():
    return torch.nn.ParameterList(parameters(torch.float64, SHAPES))


class Training(RuleBasedStateMachine):
    @initialize(name=st.sampled_from(sorted(KINDS)), fused=st.booleans())
    def begin(self, name, fused):
        self.name, self.fused, self.steps, self.held = name, fused, 0, 3
        self.run = self.new_run()
        self.twin = new_model()
        self.plain = getattr(torch.optim, name)(list(self.twin)[:3], foreach=False, **KINDS[name])
        self.averages = None

    def new_run(self):
        model = new_model()
        groups = [
            {"params": list(model)[:3]},
            *({"params": [p]} for p in list(model)[3 : self.held]),
        ]
        if self.fused:
            optimizer = getattr(torch.optim, self.name)(groups, **KINDS[self.name])
            optimizer = ts.fuse(optimizer, strict=True, clip_grad_norm=THRESHOLD)
        else:
            make = getattr(ts.optim, self.name)
            optimizer = make(groups, clip_grad_norm=THRESHOLD, **KINDS[self.name])
        return {
            "model": model,
            "optimizer": optimizer,
            "ema": ts.EMA(model, DECAY).attach(optimizer),
        }

    def sides(self):
        return (self.run["model"], self.run["optimizer"]), (self.twin, self.plain)

    @rule(count=st.integers(1, 3), idle=st.booleans())
    def step(self, count, idle):
        for self.steps in range(self.steps + 1, self.steps + 1 + count):  # noqa: B020
            for model, _ in self.sides():
                set_gradients(list(model), self.steps, idle)
                for param in model:
                    param.grad = param.grad if param.requires_grad else None
            torch.nn.utils.clip_grad_norm_(list(self.twin)[: self.held], THRESHOLD)
            for _, optimizer in self.sides():
                optimizer.step()
            assert all(t.backend == "cpu" for t in ts.explain(self.run["optimizer"]).tensors)
            live = [param.detach().clone() for param in self.twin]
            self.averages = [a.lerp(p, 1 - DECAY) for a, p in zip(self.averages or live, live)]

    @rule(lr=st.sampled_from([0.0, 1e-3, 0.05]), decay=st.sampled_from([0, 0.1]))
    def schedule(self, lr, decay):
        for _, optimizer in self.sides():
            optimizer.param_groups[-1].update(lr=lr, weight_decay=decay)

    @rule()
    def add_group(self):
        if self.held < len(SHAPES):
            for model, optimizer in self.sides():
                optimizer.add_param_group({"params": [model[self.held]], "lr": 0.02})
            self.held += 1

    @rule(index=tensors)
    def freeze_or_thaw(self, index):
        for model, _ in self.sides():
            model[index].requires_grad_(not model[index].requires_grad)

    @rule(index=tensors, transposed=st.booleans())
    def replace_data(self, index, transposed):
        for model, _ in self.sides():
            data = model[index].data * 0.5
            model[index].data = (
                data.transpose(0, -1).contiguous().transpose(0, -1) if transposed else data
            )

    @rule(layout=st.sampled_from([torch.channels_last, torch.contiguous_format]))
    def move(self, layout):
        ts.move(self.run["model"], "cpu", memory_format=layout, optimizer=self.run["optimizer"])

    @rule()
    def swap_the_average_in(self):
        with self.run["ema"].applied():
            for found, expected in zip(self.run["model"], self.averages or self.twin):
                torch.testing.assert_close(found, expected, rtol=1e-11, atol=1e-12)

    @rule()
    def round_trip_the_state_dict(self):
        optimizer = self.run["optimizer"]
        if not (self.fused and self.name == "NAdam"):  # whose own load changes mu_product's dtype
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))

    @rule()
    def resume_from_a_checkpoint(self):
        fresh = self.new_run()
        with tempfile.TemporaryDirectory() as folder:
            ts.save(f"{folder}/run", self.run)
            ts.load(f"{folder}/run", fresh)
        assert_identical(contents(fresh["optimizer"]), contents(self.run["optimizer"]))
        for new, old in zip(fresh["model"], self.run["model"]):
            new.requires_grad_(old.requires_grad)
        self.run = fresh

    @invariant()
    def agrees_with_torch(self):
        found, expected = contents(self.run["optimizer"]), contents(self.plain)
        torch.testing.assert_close(found, expected, rtol=1e-11, atol=1e-12)


@pytest.mark.parametrize("examples", [12, pytest.param(500, marks=pytest.mark.slow)])
def test_any_order_of_events_gives_torchs_result(examples):
    options = settings(
        max_examples=examples,
        stateful_step_count=20,
        deadline=None,
        derandomize=True,
        database=None,
    )
    run_state_machine_as_test(Training, settings=options)
