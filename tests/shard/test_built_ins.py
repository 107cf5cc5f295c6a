import os
import random

import pytest
import torch
from torch import nn

import truestep as ts
from tests.optim.test_own_names import ByShape
from tests.sameness import BUILT_INS, STAGED
from tests.shard.pool import on_ranks
from tests.shard.runs import (
    Model,
    assert_same,
    assert_same_run,
    compare,
    everyones,
    give_gradients,
    state_bytes,
    train,
)

WITH_NORMS = ("Lamb", "Lars")


@pytest.mark.parametrize("name", [name for name in BUILT_INS if name not in STAGED])
@on_ranks(3)
def test_every_built_in_equals_the_unsharded_one(group, name):
    def make(model):
        return getattr(ts.optim, name)(model.groups(), lr=0.01)

    optimizer, expected = compare(group, make, exact=name not in WITH_NORMS)
    assert ts.explain(optimizer).fused_fraction == 1
    assert "even shares" in str(ts.explain(optimizer))
    assert sum(everyones(group, state_bytes(optimizer))) == state_bytes(expected)


@on_ranks(1, 2, 4)
def test_any_number_of_ranks(group):
    compare(group, lambda m: ts.optim.AdamW(m.groups()))
    compare(group, lambda m: ts.optim.Lamb(m.groups()), exact=False)


@pytest.mark.parametrize(
    "options",
    [
        dict(master_weights=True),
        dict(stochastic_rounding=True, rounding_seed=5),
        dict(foreach=True, stochastic_rounding=True),
        dict(foreach=False, fused=False),
        dict(clip_grad_norm=0.5, amsgrad=True),
        dict(capturable=True, skip_nonfinite=True),
    ],
    ids=lambda options: "-".join(options),
)
@on_ranks(3)
def test_options_on_bfloat16(group, options):
    def make(model):
        return ts.optim.AdamW(model.groups(), lr=0.01, **options)

    optimizer, expected = compare(group, make, model=lambda: Model(torch.bfloat16))
    assert_same(optimizer.grad_norm, expected.grad_norm)


@on_ranks(2)
def test_momentum_that_starts_in_the_step_and_complex_weights(group):
    compare(group, lambda m: ts.optim.SGD(m.groups(), lr=0.1, momentum=0.9))
    compare(group, lambda m: ts.optim.Adam(m.groups()), model=lambda: Model(torch.complex64))


@pytest.mark.slow
@on_ranks(2)
def test_on_the_triton_kernels(group):
    os.environ["TRUESTEP_BACKEND"] = "triton"
    optimizer, _ = compare(group, lambda m: ts.optim.Lamb(m.groups()), 2, exact=False)
    assert ts.explain(optimizer).backend == "triton"


@on_ranks(4)
def test_fewer_elements_than_ranks(group):
    def model():
        return nn.ParameterList([torch.tensor([1.0, -2.0, 3.0])])

    compare(group, lambda m: ts.optim.Lamb(m.parameters()), exact=False, model=model)
    compare(group, lambda m: ts.optim.NAdam(m.parameters()), model=model)


@on_ranks(2, 3)
def test_random_models(group):
    for seed in range(4):

        def model(seed=seed):
            draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
            sizes = [1, 2, 3, 7, 16, 33, 300]
            tensors = []
            for _ in range(draw.randint(1, 9)):
                shape = [draw.choice(sizes) for _ in range(draw.randint(0, 2))]
                dtype = draw.choice([torch.float32, torch.float64])
                tensor = torch.randn(shape, generator=generator, dtype=dtype)
                if tensor.ndim and draw.random() < 0.4:
                    tensor = draw.choice([tensor.t(), tensor[..., ::2]])
                tensors.append(nn.Parameter(tensor))
            return nn.ParameterList(tensors)

        compare(group, lambda m: ts.optim.AdamW(m.parameters()), 2, model=model)
        compare(group, lambda m: ts.optim.Lamb(m.parameters()), 2, exact=False, model=model)


@on_ranks(2, 3, 4)
def test_an_embedding_heavy_model_gets_even_shares_from_the_first_step_on(group):
    torch.manual_seed(0)
    model = nn.ModuleDict(dict(embedding=nn.Embedding(5000, 64), head=nn.Linear(16, 16)))
    model.frozen = nn.Parameter(torch.ones(3000, 64), requires_grad=False)
    model.idle = nn.Parameter(torch.ones(2000, 64))
    optimizer = ts.shard(ts.optim.AdamW(model.parameters()), group)
    give_gradients(model, 0)
    whole = 8 * (5000 * 64 + 272)
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert allocated < 1.05 * whole / group.size()
    assert abs(state_bytes(optimizer) - whole / group.size()) < 0.01 * whole / group.size()
    counters = 3 * 4
    sizes = ", ".join(f"{size + counters:,}" for size in everyones(group, state_bytes(optimizer)))
    report = str(ts.explain(optimizer))
    assert f"State bytes by rank: {sizes}." in report
    assert f"sent {state_bytes(optimizer) // 2 * (group.size() - 1):,} bytes" in report


@on_ranks(2)
def test_sparse_gradients(group):
    runs = []
    for is_sharded in (True, False):
        torch.manual_seed(0)
        model = nn.Embedding(50, 4, sparse=True)
        optimizer = ts.optim.Adagrad(model.parameters(), lr=0.1)
        optimizer = ts.shard(optimizer, group) if is_sharded else optimizer
        for step in range(3):
            optimizer.zero_grad()
            model(torch.tensor([1, 1, 30 + step])).square().sum().backward()
            optimizer.step()
        runs.append((model, optimizer))
    assert_same_run(*runs, exact=False)
    assert state_bytes(runs[0][1]) == 50 * 4 * 4 // 2


class Clamped(ts.optim.RuleOptimizer):
    """It reduces by maximum and minimum, and its state starts from all of the tensor."""

    def __init__(self, params):
        super().__init__(params, dict(lr=0.1))

    @staticmethod
    def initial_state(param):
        return {"anchor": param - param.max()}

    @staticmethod
    def rule(param, grad, state, *, lr):
        return param - lr * (grad / grad.max() + state["anchor"] * grad.min())


class Orthogonal(Clamped):
    @staticmethod
    def rule(param, grad, state, *, lr):
        state["anchor"] = state["anchor"] * 0.9 + grad
        return param - lr * state["anchor"] @ grad.t() @ grad / grad.numel()


@on_ranks(3)
def test_rules_of_the_users(group):
    optimizer, expected = compare(group, lambda m: Clamped(m.parameters()))
    assert ts.explain(optimizer).fused_fraction == 1
    for each in (optimizer, expected):
        each.param_groups[0]["params"][0].grad[-1, -1] = torch.nan
        each.step()
        assert each.param_groups[0]["params"][0].isnan().all()

    optimizer, expected = compare(group, lambda m: Orthogonal(m.matrices()))
    assert "in whole tensors" in str(ts.explain(optimizer))
    assert sum(everyones(group, state_bytes(optimizer))) == state_bytes(expected)


@on_ranks(2)
def test_schedulers_a_scaler_hooks_and_a_new_group(group):
    runs = []
    for is_sharded in (True, False):
        model, calls = Model(), []
        first, second = model.groups()
        optimizer = ts.optim.AdamW([first])
        early = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        optimizer.register_step_post_hook(lambda *_, calls=calls: calls.append(1))
        assert not is_sharded or ts.shard(optimizer, group) is optimizer
        late = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
        for step in range(5):
            scaler.scale(torch.ones(()))
            give_gradients(model, step)
            model.a.grad[0, 0] = torch.inf if step == 1 else 1
            scaler.step(optimizer)
            scaler.update()
            if step == 2:
                optimizer.add_param_group(second | {"lr": 0.3})
            elif step < 2:
                early.step()
                late.step()
        assert len(calls) == 4 and isinstance(optimizer, ts.optim.AdamW)
        runs.append((model, optimizer))
    assert_same_run(*runs)


@on_ranks(2)
def test_weights_that_get_new_memory_or_strides_and_state_from_before(group):
    runs = []
    for is_sharded in (True, False):
        model = Model()
        optimizer = ts.optim.AdamW(model.groups())
        train(model, optimizer, [0])
        earlier = optimizer.state_dict()
        optimizer = ts.shard(optimizer, group) if is_sharded else optimizer
        assert earlier["state"][0]["exp_avg"].shape == (61, 17)
        train(model, optimizer, [1, 2])
        model.embedding.data = model.embedding.data.clone()
        train(model, optimizer, [3])
        model.embedding.data = model.embedding.data.t().contiguous().t()
        train(model, optimizer, [4])
        runs.append((model, optimizer))
    assert_same_run(*runs)


@on_ranks(2)
def test_under_ddp_with_bucket_views(group):
    runs = []
    for is_sharded in (True, False):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(300, 700), nn.Tanh(), nn.Linear(700, 3))
        wrapped = nn.parallel.DistributedDataParallel(
            model, process_group=group, gradient_as_bucket_view=True
        )
        optimizer = ts.optim.NAdam(model.parameters(), clip_grad_norm=0.1)
        optimizer = ts.shard(optimizer, group) if is_sharded else optimizer
        torch.manual_seed(group.rank())
        for _ in range(3):
            optimizer.zero_grad(set_to_none=False)
            wrapped(torch.randn(4, 300)).square().mean().backward()
            stale = model[2].weight.square().sum()
            optimizer.step()
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                stale.backward()
        runs.append((model, optimizer))
    assert_same_run(*runs)


def test_without_a_process_group_it_is_the_optimizer_itself():
    optimizer = torch.optim.SGD(Model().parameters())
    assert ts.shard(optimizer) is optimizer and type(optimizer) is torch.optim.SGD
    with pytest.raises(TypeError, match="Optimizer"):
        ts.shard(Model())


class Damped(ts.optim.AdamW):
    """From `start` on, it reads its state beside the built-in step."""

    start, steps = 0, 0

    @torch.no_grad()
    def step(self):
        self.damp()
        super().step()
        self.damp()
        self.steps += 1

    def damp(self):
        for p, state in self.state.items() if self.steps >= self.start else ():
            p.mul_(1 - 0.01 * state["exp_avg"].max())


@on_ranks(3)
def test_a_subclass_that_reads_the_state_gets_all_of_it(group):
    def make(model, start):
        optimizer = Damped(model.groups())
        optimizer.start = start
        return optimizer

    optimizer, expected = compare(group, lambda model: make(model, 9))
    assert state_bytes(optimizer) < 0.4 * state_bytes(expected)
    for start in (0, 2):
        with pytest.warns(ts.TruestepWarning, match="reads the state outside of super") as caught:
            optimizer, _ = compare(group, lambda model, start=start: make(model, start))
        assert len(caught) == 1 and "not at all" in str(ts.explain(optimizer))


@on_ranks(3)
def test_state_that_depends_on_the_shape(group):
    optimizer, _ = compare(group, lambda model: ByShape(model.groups(), clip_grad_norm=1.0))
    assert "even shares" in str(ts.explain(optimizer))


@pytest.mark.parametrize("is_sharded_first", [False, True])
@on_ranks(2)
def test_the_average_waits_for_a_wrapper_of_the_step(group, is_sharded_first):
    model = Model()
    optimizer = ts.optim.AdamW(model.groups(), lr=0.1, clip_grad_norm=1.0)
    attached, manual = ts.EMA(model, 0.5).attach(optimizer), ts.EMA(model, 0.5)
    inner = (ts.shard(optimizer, group) if is_sharded_first else optimizer).step
    optimizer.step = lambda: (inner(), model.a.data.clamp_(-0.2, 0.2))
    ts.shard(optimizer, group)
    for step in range(3):
        train(model, optimizer, [step])
        manual.update()
    assert_same(dict(attached.state_dict()), dict(manual.state_dict()))
