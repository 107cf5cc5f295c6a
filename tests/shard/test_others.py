"""Optimizers that are not ours: fused where they are programs, and in whole tensors otherwise."""

import math
import random
import re
import warnings
from collections import Counter
from contextlib import suppress
from functools import partial

import numpy as np
import pytest
import safetensors
import torch
from torch import nn

import truestep as ts
from tests.sameness import Unfusable
from tests.shard.pool import on_ranks, run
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
from truestep.fuse import use_plain_form


def make(path, model, **options):
    import pytorch_optimizer
    import torch_optimizer

    if path == "Unfusable":
        return Unfusable(model.groups(), **options)
    package, name = path.split(".")
    kind = getattr(
        {"torch": torch.optim, "to": torch_optimizer, "po": pytorch_optimizer}[package], name
    )
    if name == "Lookahead":
        return kind(torch.optim.Adam(model.groups()), k=2)
    needs_matrices = name in ("Muon", "Shampoo", "SOAP")
    return kind(model.matrices() if needs_matrices else model.groups(), **options)


@pytest.mark.parametrize(
    ("path", "options", "exact"),
    [
        ("torch.AdamW", {}, True),
        ("torch.NAdam", dict(foreach=True), True),
        ("torch.SGD", dict(momentum=0.9, nesterov=True), True),
        ("to.Lamb", {}, False),
        ("po.Lookahead", {}, True),
        ("po.AdaBelief", dict(weight_decay=0.1, weight_decouple=False), True),
        ("po.LARS", dict(weight_decay=0.1), False),
        ("to.AggMo", {}, True),
        ("po.Prodigy", {}, False),
        ("po.Lamb", dict(pre_norm=True), False),
        ("po.AdamS", {}, False),
    ],
)
@on_ranks(3)
def test_programs_get_even_shares_on_the_kernels(group, path, options, exact):
    optimizer, _ = compare(group, lambda model: make(path, model, **options), exact=exact)
    report = ts.explain(optimizer)
    assert report.fused_fraction == 1 and "even shares" in str(report), report


@pytest.mark.parametrize(
    ("path", "options"),
    [
        ("Unfusable", {}),
        ("Unfusable", dict(foreach=True)),
        ("torch.Muon", {}),
        ("to.Shampoo", {}),
    ],
)
@on_ranks(3)
def test_other_steps_keep_whole_tensors_and_their_exact_result(group, path, options):
    optimizer, expected = compare(group, lambda model: make(path, model, **options))
    assert "in whole tensors" in str(ts.explain(optimizer)), ts.explain(optimizer)
    sizes = everyones(group, state_bytes(optimizer))
    assert min(sizes) > 0 and max(sizes) < 0.8 * state_bytes(expected), sizes
    # Shampoo keeps a view of a temporary, and every rank must have what two tensors share.
    assert sum(sizes) == state_bytes(expected) or path == "to.Shampoo"


@on_ranks(2)
def test_whole_tensors_are_balanced_and_never_all_on_one_rank(group):
    torch.manual_seed(0)
    model = nn.ParameterList(
        torch.randn(1200, width) for width in (500, 90, 300, 250, 200, 100, 60)
    )
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    use_plain_form(ts.fuse(optimizer))
    optimizer = ts.shard(optimizer, group)
    give_gradients(model, 0)
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
    changes = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = torch.tensor([e.nbytes() for e in sorted(changes, key=lambda e: e.start_ns())]).cumsum(0)
    whole = 8 * 1200 * 1500
    assert abs(state_bytes(optimizer) - whole / 2) < 0.01 * whole
    assert held.max() < 0.85 * whole, held.max() / whole


@on_ranks(2)
def test_torchs_fused_option_gets_even_shares(group):
    model = nn.ModuleDict(dict(embedding=nn.Embedding(5000, 16), head=nn.Linear(16, 16)))
    model.load_state_dict({name: torch.ones_like(t) for name, t in model.state_dict().items()})
    optimizer = ts.shard(torch.optim.AdamW(model.named_parameters(), fused=True), group)
    train(model, optimizer, range(2))
    sizes = everyones(group, state_bytes(optimizer))
    assert ts.explain(optimizer).fused_fraction == 1 and max(sizes) < 0.51 * sum(sizes)


class Combined(torch.optim.Optimizer):
    """It holds its inner optimizers in a list or a dict."""

    def __init__(self, inner, holder):
        super().__init__([group for each in inner for group in each.param_groups], {})
        self.inner = holder(enumerate(inner))

    def step(self, closure=None):
        for each in dict(self.inner).values():
            each.step()

    def state_dict(self):
        return {"inner": [each.state_dict() for each in dict(self.inner).values()]}


@pytest.mark.parametrize(("holder", "choice"), [(list, "even shares"), (dict, "whole tensors")])
@on_ranks(2)
def test_inner_optimizers_in_containers(group, holder, choice):
    def make(model):
        if choice == "even shares":
            return Combined([torch.optim.Adam(model.groups())], holder)
        first, second = model.groups()
        return Combined([Unfusable([first]), torch.optim.Adam([second])], holder)

    optimizers = compare(group, make)
    held, whole = (sum(map(state_bytes, dict(each.inner).values())) for each in optimizers)
    assert choice in str(ts.explain(optimizers[0]))
    assert sum(everyones(group, held)) == whole


class Changing(torch.optim.Optimizer):
    """Momentum, which in steps 2 and 3 is a matrix product, or else is read by numpy."""

    def __init__(self, params, way):
        super().__init__(params, dict(lr=0.1, way=way))

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            group["count"] = count = group.get("count", -1) + 1
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p]
                if not state:
                    state["velocity"] = torch.zeros_like(p)
                update = state["velocity"].mul_(0.5).add_(p.grad)
                if count in (2, 3) and group["way"] == "product":
                    update = update @ (update.t() @ update) / p.numel()
                if count in (2, 3) and group["way"] == "numpy":
                    update.numpy()[0] = 0
                if count in (2, 3) and group["way"] == "raise" and p.shape == (21, 13):
                    raise ValueError("no such shape")
                if group["way"] == "catch":
                    with suppress(IndexError):
                        update = update.index_select(0, torch.full((len(p),), 999))
                p.sub_(update, alpha=group["lr"])


@on_ranks(3)
def test_a_step_that_stops_being_fusable_regathers_its_state_and_goes_on(group):
    for steps, choice in [(2, "even shares"), (4, "in whole tensors"), (8, "even shares")]:
        optimizer, expected = compare(group, lambda m: Changing(m.matrices(), "product"), steps)
        assert choice in str(ts.explain(optimizer))
        assert sum(everyones(group, state_bytes(optimizer))) == state_bytes(expected)


@on_ranks(2)
def test_a_step_that_reaches_raw_memory_is_replicated_with_a_warning(group):
    with pytest.warns(ts.TruestepWarning, match=r"cannot be sharded, because .* numpy\(\)"):
        optimizer, expected = compare(group, lambda m: Changing(m.matrices(), "numpy"), 4)
    assert state_bytes(optimizer) == state_bytes(expected)
    assert "not at all" in str(ts.explain(optimizer))


@on_ranks(2)
def test_a_step_that_raises_halfway_asks_for_a_checkpoint(group):
    model = Model()
    optimizer = ts.shard(Changing(model.matrices(), "raise"), group)
    train(model, optimizer, range(2))
    optimizer.consolidate_state_dict(to=None)
    saved = optimizer.state_dict()
    with pytest.raises(ValueError, match="no such shape"):
        train(model, optimizer, [2])
    for call in (optimizer.step, optimizer.consolidate_state_dict):
        with pytest.raises(ts.TruestepError, match="stopped halfway"):
            call()
    optimizer.load_state_dict(saved)
    optimizer.param_groups[0]["way"] = "product"
    train(model, optimizer, [2])


@on_ranks(2)
def test_a_step_that_catches_what_one_rank_raises_is_an_error_on_all(group):
    model = Model()
    optimizer = ts.shard(Changing(model.matrices(), "catch"), group)
    with pytest.raises(ts.TruestepError, match="did not run the same operations"):
        train(model, optimizer, [0])


@torch.compile(backend="eager", fullgraph=True)
def whitened(matrix):
    return matrix @ (matrix.t() @ matrix) / matrix.numel()


class Helped(torch.optim.Optimizer):
    def __init__(self, params, way):
        super().__init__(params, dict(way=way))
        self.inner = ts.optim.Lamb(self.param_groups[0]["params"]) if way == "wrapped" else None

    @torch.no_grad()
    def step(self, closure=None):
        (group,) = self.param_groups
        for p in (p for p in group["params"] if p.grad is not None):
            total = self.state[p].setdefault("total", torch.zeros_like(p)).add_(p.grad)
            p.sub_(whitened(total), alpha=0.01)
        if group["way"] == "native" or (group["way"] == "later" and group.get("has_begun")):
            safetensors.serialize({})
        group["has_begun"] = True
        if self.inner:
            self.inner.step()


@on_ranks(2)
def test_helpers_that_are_compiled_native_or_ours(group):
    optimizer, expected = compare(group, lambda m: Helped(m.matrices(), "compiled"), 2)
    assert sum(everyones(group, state_bytes(optimizer))) == state_bytes(expected)
    native = "calls native code, safetensors"
    for way, reason in [("native", native), ("later", native), ("wrapped", "it wraps")]:
        with pytest.warns(ts.TruestepWarning, match=f"cannot be sharded, because .*{reason}"):
            compare(group, lambda m, way=way: Helped(m.matrices(), way), 2)


@pytest.mark.parametrize("kind", [ts.optim.Adam, torch.optim.Adam, torch.optim.Muon])
@on_ranks(2)
def test_state_that_the_user_resets(group, kind):
    runs = []
    for is_sharded in (True, False):
        model = Model()
        optimizer = ts.fuse(kind(model.matrices()))
        optimizer = ts.shard(optimizer, group) if is_sharded else optimizer
        train(model, optimizer, range(3))
        for p, state in optimizer.state.items():
            state["momentum_buffer" if kind is torch.optim.Muon else "exp_avg"] = p.detach() * 0.1
        train(model, optimizer, [3])
        del optimizer.state[model.embedding]
        train(model, optimizer, [4])
        runs.append((model, optimizer))
    assert_same_run(*runs)


class Tangled(torch.optim.Optimizer):
    """All the ways we know for one parameter's update to depend on the others."""

    def __init__(self, params):
        super().__init__(params, {})
        self.total = torch.zeros(5)

    @torch.no_grad()
    def step(self, closure=None):
        params = [p for p in self.param_groups[0]["params"] if p.grad is not None]
        norms = torch.tensor([p.grad.norm() for p in params])
        scale = math.sqrt(sum(p.grad.square().mean().item() for p in params)) / norms.max()
        for position, (p, other) in enumerate(zip(params, params[1:] + params[:1])):
            state = self.state[p]
            if not state:
                state["rows"] = [torch.zeros(p.shape[0]), torch.ones(p.shape)]
                state["view"], state["last"] = state["rows"][1][0], p.grad
            state["rows"][0] += (p.grad - state["last"]).sum(1) + other.flatten()[:3].sum()
            state["rows"][1].lerp_(p.grad, 0.5)
            state["last"] = p.grad.mul_(scale)
            self.total += p[0, :5] * p.grad[p.grad > 0].mean()
            noise = torch.randn_like(p) * max(p[0].tolist())
            change = state["rows"][0][:, None] * state["view"] + self.total.std() + noise
            p.data = p - 0.01 * change / (position + 1)


@on_ranks(3)
def test_nothing_is_assumed_about_a_step(group):
    runs = []
    for is_sharded in (True, False):
        model = Model()
        optimizer = Tangled(model.matrices())
        optimizer = ts.shard(optimizer, group) if is_sharded else optimizer
        torch.manual_seed(0)
        train(model, optimizer, range(3))
        with torch.inference_mode():
            train(model, optimizer, [3])
        runs.append((model, optimizer))
    assert "in whole tensors" in str(ts.explain(runs[0][1]))
    assert_same(runs[0][1].total, runs[1][1].total)
    assert_same_run(*runs)


@pytest.mark.parametrize("name", ["LBFGS", "Adafactor", "Adam"])
@on_ranks(2)
def test_closures_and_clipping_under_ddp(group, name):
    runs = []
    for is_sharded in (True, False):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 3))
        wrapped = nn.parallel.DistributedDataParallel(
            model, process_group=group, gradient_as_bucket_view=True
        )
        options = dict(max_iter=3, tolerance_change=0) if name == "LBFGS" else {}
        optimizer = getattr(torch.optim, name)(model.parameters(), **options)
        ts.fuse(optimizer, clip_grad_norm=0.1)
        optimizer = ts.shard(optimizer, group) if is_sharded else optimizer
        data = torch.randn(4, 6) + group.rank()

        def closure(optimizer=optimizer, wrapped=wrapped, data=data):
            optimizer.zero_grad()
            loss = wrapped(data).square().mean()
            loss.backward()
            torch.distributed.all_reduce(loss.detach(), group=group)
            return loss

        runs.append((model, optimizer, [optimizer.step(closure).item() for _ in range(3)]))
    assert runs[0][2] == runs[1][2]
    assert_same_run(*runs)


@on_ranks(2)
def test_methods_of_its_own_see_the_whole_state(group):
    runs = []
    for is_sharded in (True, False):
        model = Model()
        optimizer = ts.fuse(make("po.ScheduleFreeAdamW", model))
        optimizer = ts.shard(optimizer, group) if is_sharded else optimizer
        optimizer.train()
        train(model, optimizer, range(3))
        if group.rank() == 0:
            optimizer.train()  # It looks at no state, so it needs no other rank.
        optimizer.eval()
        evaluated = {name: value.clone() for name, value in model.state_dict().items()}
        optimizer.train()
        train(model, optimizer, [3])
        runs.append((model, optimizer, evaluated))
    assert_same(runs[0][2], runs[1][2])
    assert_same_run(*runs)
    assert state_bytes(runs[0][1]) < 0.51 * state_bytes(runs[1][1])


def stop_and_resume(path, is_tidy, shard, folder):
    """Five steps, with a save and a load into fresh objects after the third."""
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    for steps in (range(3), range(3, 5)):
        model = Model()
        if is_tidy:
            del model.conv, model.turned, model.gain, model.idle, model.frozen
        optimizer = shard(ts.fuse(make(path, model)))
        getattr(optimizer, "train", bool)()
        if steps[0]:
            ts.load(folder, {"model": model, "optimizer": optimizer})
        train(model, optimizer, [2 * step + 2 for step in steps] if is_tidy else steps)
        if not steps[0]:
            ts.save(folder, {"model": model, "optimizer": optimizer})
    return model.state_dict(), ts.explain(optimizer)


def same_when_sharded(group, path, folder):
    """How it was sharded; None if it needs a closure or other arguments."""
    warnings.simplefilter("ignore")
    for is_tidy in (False, True):  # Many take no odd strides, single numbers or idle tensors.
        try:
            expected, plain = stop_and_resume(
                path, is_tidy, lambda o: o, folder / str(group.rank())
            )
        except Exception:
            continue
        shard = partial(ts.shard, process_group=group)
        found, report = stop_and_resume(path, is_tidy, shard, folder / "sharded")
        # Sharding keeps a step on the kernels even where the original would be quicker.
        assert_same(found, expected, exact=report.fused_fraction == 0)
        assert report.fused_fraction >= plain.fused_fraction
        return re.search(r"ranks (in even|in whole|not)", str(report))[1]
    return None


@pytest.mark.slow
def test_every_packaged_optimizer(tmp_path):
    import pytorch_optimizer
    import torch_optimizer

    packages = {"torch": torch.optim, "to": torch_optimizer, "po": pytorch_optimizer}
    choices, different = Counter(), []
    for prefix, package in packages.items():
        for name, kind in vars(package).items():
            if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer):
                try:
                    choice = run(same_when_sharded, 2, f"{prefix}.{name}", tmp_path)[0]
                except (AssertionError, pytest.fail.Exception) as error:
                    choice = str(error)
                    different.append(f"{prefix}.{name}")
                choices[choice] += 1
                print(f"{prefix}.{name}: {choice}", flush=True)
    assert not different and choices["in even"] > 130 and choices["in whole"] > 10, choices
