"""LAMB as people write it, and the ways in which fused optimizers are known to go wrong."""

import gc
import weakref

import pytest
import pytorch_lamb
import torch
import torch_optimizer
from torch.profiler import ProfilerActivity, profile

import truestep as ts
from tests.fuse.twins import (
    assert_alike,
    assert_fuses,
    everything,
    params_of,
    per_parameter,
    take_steps,
    twins,
    weights,
)
from tests.sameness import SHAPES, set_gradients, ulps_apart


def lamb_with(read):
    def update(self, p, state):
        if not state:
            state.update(m=torch.zeros_like(p), v=torch.zeros_like(p))
        state["m"].lerp_(p.grad, 0.1)
        state["v"].mul_(0.99).addcmul_(p.grad, p.grad, value=0.01)
        direction = state["m"] / (state["v"].sqrt() + 1e-6)
        size, length = read(p.norm()), read(direction.norm())
        ratio = 1.0 if size == 0 or length == 0 else min(size, 10) / length
        state.update(size=size, length=length, ratio=ratio)
        p.add_(direction, alpha=-self.defaults["lr"] * ratio)

    return per_parameter(update)


LAMBS = {
    "torch_optimizer": lambda p: torch_optimizer.Lamb(p, weight_decay=0.01, debias=True),
    "pytorch_lamb": pytorch_lamb.Lamb,
    "item": lamb_with(torch.Tensor.item),
    "float": lamb_with(lambda norm: float(norm)),
}


@pytest.mark.parametrize("name", LAMBS)
def test_lamb_fuses_in_two_passes_and_leaves_the_same_state(name):
    _, fused = assert_fuses(LAMBS[name], idle=True)
    report = ts.explain(fused)
    assert {tensor.passes for tensor in report.tensors} == {2}
    assert not report.notes


def test_tensors_of_one_shape_take_different_branches():
    _, fused = assert_fuses(torch_optimizer.Lamb, steps=1)
    ratios = [type(fused.state[p]["trust_ratio"]) for p in params_of(fused)[4:7]]
    assert ratios == [int, torch.Tensor, torch.Tensor]


@pytest.mark.parametrize("kind", [torch_optimizer.Lamb, torch.optim.NAdam])
def test_scalar_and_empty_parameters(kind):
    assert_fuses(kind, steps=3, error=1e-7, make_weights=lambda: weights(shapes=SHAPES))


def test_strides_never_matter():
    def strided():
        params = weights(shapes=[(6, 4), (6, 4), (6, 8), (2, 3, 4, 5)])
        params[1].data = params[1].data.t().contiguous().t()
        params[2].data = (params[2].data + 1)[:, ::2]
        params[3].data = params[3].data.to(memory_format=torch.channels_last)
        return params

    pair = twins(torch_optimizer.Lamb, strided, strict=True)
    for step in range(3):
        for optimizer in pair:
            set_gradients(params := params_of(optimizer), step)
            params[0].grad = params[0].grad.t().contiguous().t()
            optimizer.step()
    assert_alike(everything(pair[1]), everything(pair[0]))
    assert ts.explain(pair[1]).fused_fraction == 1
    for plain, fused in zip(*map(params_of, pair)):
        assert pair[1].state[fused]["exp_avg"].stride() == pair[0].state[plain]["exp_avg"].stride()
    between = [params_of(each)[2].as_strided((6, 4), (8, 2), 1) for each in pair]
    assert torch.equal(*between)


def test_state_starts_with_the_first_gradient_and_stands_still_without_one():
    assert_fuses(lambda params: torch.optim.SGD(params, momentum=0.9), steps=6, idle=True)


def test_backward_through_a_graph_from_before_the_step_raises():
    params = weights()
    optimizer = ts.fuse(torch.optim.SGD(params), strict=True)
    loss = params[0].square().sum()
    set_gradients(params, 0)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def kahan(self, p, state):
    if not state:
        state["lost"] = torch.zeros_like(p)
    lost = state["lost"].add_(p.grad, alpha=-0.003)
    before = p.clone()
    p.add_(lost)
    lost.add_(before.sub_(p))


SIXTEEN_BITS = {
    "SGD": lambda params: torch.optim.SGD(params, lr=0.1, momentum=0.9),
    "AdamW": lambda params: torch.optim.AdamW(params, lr=0.01, eps=1e-3),
    "Lamb": lambda params: torch_optimizer.Lamb(params, lr=0.01, eps=1e-3),
    "Kahan": per_parameter(kahan),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", SIXTEEN_BITS)
def test_sixteen_bit_steps_from_the_same_state_are_within_one_ulp(name, dtype):
    pair = twins(SIXTEEN_BITS[name], lambda: weights(dtype, [(64,), (64,), (8, 32)]), strict=True)
    for step in range(4):
        for optimizer in pair:
            set_gradients(params_of(optimizer), step)
            optimizer.step()
        for plain, fused in zip(*map(params_of, pair)):
            expected, found = ({"p": p.data} | o.state[p] for o, p in zip(pair, (plain, fused)))
            for key, value in expected.items():
                if torch.is_tensor(value) and value.dtype == dtype:
                    assert ulps_apart(found[key].reshape(-1), value.reshape(-1)) <= 1, (step, key)
                    found[key].copy_(value)
    assert ts.explain(pair[1]).fused_fraction == 1


def test_a_rebound_tensor_that_someone_holds_keeps_its_value():
    pair = assert_fuses(torch_optimizer.Lamb, steps=2)
    states = [pair[1].state[p] for p in params_of(pair[1])]
    held = [states[0]["adam_norm"], states[1]["adam_norm"].detach()]
    values = [tensor.item() for tensor in held]
    take_steps(pair, 1, first=2)
    assert [tensor.item() for tensor in held] == values
    assert states[0]["adam_norm"].item() != values[0]


def rebinding(self, p, state):
    state["m"] = 0.9 * state.get("m", 0) + p.grad
    p.data = p.data - 0.1 * state["m"] / state["m"].norm()


@pytest.mark.parametrize("kind", [torch_optimizer.Lamb, per_parameter(rebinding)])
def test_a_step_makes_no_temporary_and_no_reference_cycle(kind):
    params = weights(torch.float32, [(300, 100), (300, 100), (30000,)])
    optimizer = ts.fuse(kind(params), strict=True)
    set_gradients(params, 0)
    for _ in range(4):
        optimizer.step()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        optimizer.step()
    assert max(event.cpu_memory_usage for event in profiler.events()) < 1000

    del profiler
    gc.freeze()
    gc.disable()
    try:
        optimizer.step()
        assert gc.collect() == 0
        gone = weakref.ref(optimizer)
        del optimizer
        assert gone() is None
    finally:
        gc.unfreeze()
        gc.enable()


def test_a_schedule_compiles_nothing():
    pair = assert_fuses(torch_optimizer.Lamb, steps=3)
    before = ts.explain(pair[1]).program
    for optimizer in pair:
        optimizer.param_groups[0].update(lr=0.123, betas=(0.8, 0.9))
    take_steps(pair, 1, first=3)
    assert ts.explain(pair[1]).program == before
