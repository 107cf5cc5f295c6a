"""What a fused step does before its kernels run also holds on pieces of the parameters."""

import math
import threading
from functools import partial

import prodigyopt
import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import truestep as ts
from tests.fuse.twins import assert_alike, everything, params_of, per_parameter, weights
from tests.sameness import set_gradients
from tests.shard.pool import on_ranks
from tests.shard.runs import compare


def checked_and_assigned(self, p, state):
    state["m"] = state.get("m", 0) + p.grad
    p.mul_(0.9)
    p.data = p - state["m"] * math.sqrt(1.5 - p.grad.norm().item())


@on_ranks(2)
def test_a_precheck_of_clipped_gradients_and_assigned_data(group):
    kind = per_parameter(checked_and_assigned)
    options = dict(strict=True, clip_grad_norm=1.0, skip_nonfinite=True)
    compare(group, lambda model: ts.fuse(kind(model.matrices()), **options), 3, exact=False)


@pytest.mark.parametrize("strict", [True, False])
@on_ranks(2)
def test_all_ranks_raise_for_a_tensor_that_one_holds(group, strict):
    kind = per_parameter(lambda self, p, state: p.sub_(p.grad, alpha=1 / p.norm().item()))
    plain = kind(weights(shapes=[(3, 4)] * 4))
    optimizer = ts.shard(ts.fuse(kind(weights(shapes=[(3, 4)] * 4)), strict=strict), group)
    set_gradients(params_of(optimizer), 0)
    with pytest.raises(ZeroDivisionError):
        optimizer.step()
    if strict:
        for each in (plain, optimizer):
            set_gradients(params := params_of(each), 0)
            params[2].data.fill_(1)
            each.step()
        assert_alike(everything(optimizer)["data"], everything(plain)["data"])


@pytest.mark.parametrize("can_wait", [True, False])
@on_ranks(2)
def test_one_rank_alone_has_effects(group, can_wait):
    is_first = torch.distributed.get_rank(group) == 0

    class Chatty(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            for p in params_of(self) if is_first and can_wait else ():
                print(p.ndim)
            if is_first and not can_wait:
                threading.Event().wait(0)
            for p in params_of(self):
                if p.grad is not None:
                    p.sub_(p.grad, alpha=0.1 if p.norm() > 0 else 0.2)

    compare(group, lambda model: ts.fuse(Chatty(model.matrices())), 3, exact=False)


def with_a_global_norm(params):
    class Clipped(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            live = [p for p in params_of(self) if p.grad is not None]
            if any(p.grad.isnan().any() for p in live):
                return
            largest = max(p.grad.abs().max().item() for p in live)
            norm = torch.stack([p.grad.norm() for p in live]).norm()
            for p in live if torch.distributed.get_rank() == 0 else ():
                print(p.ndim)  # so that one rank alone records all parameters
            for p in live:
                self.state[p].setdefault("m", torch.zeros_like(p)).lerp_(p.grad / norm, 0.5)
                p.sub_(self.state[p]["m"], alpha=0.1 / largest)

    return Clipped(params)


def with_a_running_total(params):
    def update(self, p, state):
        self.total = getattr(self, "total", 1) + p.grad.norm().item()
        p.sub_(state.setdefault("m", torch.zeros_like(p)).add_(p.grad), alpha=1 / self.total)

    return per_parameter(update)(params)


@pytest.mark.parametrize(
    "make",
    [
        partial(prodigyopt.Prodigy, d0=1e-2, slice_p=3),
        with_a_global_norm,
        pytest.param(partial(prodigyopt.Prodigy, d0=1e-2), marks=pytest.mark.slow),
        pytest.param(with_a_running_total, marks=pytest.mark.slow),
    ],
)
@on_ranks(2)
def test_totals_are_of_whole_tensors(group, make):
    optimizer, _ = compare(group, lambda m: ts.fuse(make(m.matrices()), True), 3, exact=False)
    report = ts.explain(optimizer)
    assert report.fused_fraction == 1 and "even shares" in str(report), report


@pytest.mark.slow
@on_ranks(2)
def test_totals_are_of_whole_tensors_under_fsdp2(group):
    def run(mesh):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(7, 5), torch.nn.Linear(5, 1)).double()
        if mesh is not None:
            fully_shard(model, mesh=mesh)
        optimizer = ts.fuse(prodigyopt.Prodigy(model.parameters(), d0=1e-3), strict=True)
        for _ in range(4):
            model(torch.randn(3, 7).double()).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        whole = [p.full_tensor() if mesh else p for p in model.parameters()]
        return [p.detach() for p in whole], optimizer.param_groups[0]["d_hat"]

    assert_alike(run(DeviceMesh.from_group(group, "cpu")), run(None), 1e-10)
