"""What the capturable and foreach forms promise beyond their values."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import truestep as ts
from tests.sameness import (
    BUILT_INS,
    assert_identical,
    assert_ran_on,
    assert_same,
    contents,
    parameters,
    set_gradients,
    train,
)


class Recording(TorchDispatchMode):
    """Like a CUDA graph: it refuses host reads, and replays operations on the same tensors."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func not in (
            torch.ops.aten._local_scalar_dense.default,
            torch.ops.aten.equal.default,
        )
        result = func(*args, **(kwargs or {}))
        self.calls.append((func, args, kwargs or {}, result))
        return result

    def replay(self):
        new = {}
        for func, args, kwargs, result in self.calls:
            args, kwargs = tree_map_only(torch.Tensor, lambda t: new.get(id(t), t), (args, kwargs))
            new.update(zip(map(id, tree_leaves(result)), tree_leaves(func(*args, **kwargs))))


@pytest.mark.parametrize("form", [{}, {"foreach": False, "fused": False}], ids=["default", "loop"])
@pytest.mark.parametrize("name", BUILT_INS)
def test_a_recorded_capturable_step_replays_under_a_changing_lr(name, form):
    def make(**options):
        params = parameters(torch.float64, [(5, 7), (3,), ()])
        if name == "SGD":
            options["momentum"] = 0.9
        return params, getattr(ts.optim, name)(params, clip_grad_norm=1.0, **options)

    lr = torch.tensor(0.01, dtype=torch.float64)
    params, captured = make(lr=lr, capturable=True, skip_nonfinite=not form, **form)
    twins, eager = make(lr=0.01)
    set_gradients(params, 0)
    graph = Recording()
    for step in range(22):
        set_gradients(twins, step)
        for param, twin in zip(params, twins):
            param.grad.copy_(twin.grad)
        eager.param_groups[0]["lr"] = lr.fill_(0.01 / (1 + step)).item()
        eager.step()
        if step == 0:
            captured.step()
        elif step == 1:
            with graph:
                captured.step()
        else:
            graph.replay()
    assert_same(contents(captured), contents(eager))


@pytest.mark.parametrize("name", BUILT_INS)
def test_capturable_keeps_counters_on_the_device_and_reads_nothing(name):
    """The meta device has no values to read."""
    for capturable in (True, False):
        params = [torch.empty(shape, device="meta") for shape in [(3, 4), (5,)]]
        optimizer = getattr(ts.optim, name)(params, capturable=capturable)
        for param in params:
            param.grad = torch.empty_like(param)
        optimizer.step()
        optimizer.step()
        assert ts.explain(optimizer).reasons == ("there are no kernels for meta devices",)
        for value in optimizer.state[params[0]].values():
            assert value.is_meta == (capturable or value.ndim > 0 or name == "Prodigy")


def test_loading_puts_counters_and_lr_where_the_target_needs_them():
    source = train(torch.optim.NAdam(parameters(), lr=torch.tensor(0.5)), 2)
    lr = torch.tensor(0.1)
    params = [param.to("meta") for param in parameters()]
    target = ts.optim.NAdam(params, lr=lr, capturable=True)
    target.load_state_dict(source.state_dict())
    assert target.param_groups[0]["capturable"] and target.param_groups[0]["lr"] is lr
    assert lr.is_meta and all(value.is_meta for value in target.state[params[0]].values())


@pytest.mark.parametrize("form", [{}, {"foreach": True}])
def test_one_group_may_mix_devices_and_dtypes(form):
    def mixed():
        dtypes = [torch.float32, torch.float64, torch.bfloat16] * 3
        return [param.to(dtype) for param, dtype in zip(parameters(), dtypes)]

    params, absent = mixed(), torch.empty(4, device="meta")
    together = ts.optim.NAdam([*params, absent], **form)
    twins = mixed()
    apart = [ts.optim.NAdam([twin], **form) for twin in twins]
    for step in range(3):
        set_gradients(params, step)
        set_gradients(twins, step)
        absent.grad = torch.empty_like(absent)
        for optimizer in [together, *apart]:
            optimizer.step()
    assert_identical(dict(enumerate(params)), dict(enumerate(twins)))
    assert together.state[absent]["step"] == 3


def peak_extra_bytes(optimizer):
    train(optimizer, 1, idle=False)
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
    events = profile.profiler.kineto_results.events()
    held = peak = 0
    for event in sorted((e for e in events if e.name() == "[memory]"), key=lambda e: e.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


@pytest.mark.parametrize("name", ["NAdam", "Lamb"])
def test_extra_memory_does_not_grow_with_the_model(name, monkeypatch):
    # Slices that even the small model fills, on any number of threads.
    monkeypatch.setattr("truestep.backends.foreach.slices.ACCELERATOR_SLICE", 1 << 17)

    def peak(shapes, **options):
        optimizer = getattr(ts.optim, name)(parameters(shapes=shapes), **options)
        extra = peak_extra_bytes(optimizer)
        assert_ran_on(optimizer, "foreach" if options.get("foreach") else "cpu")
        return extra

    small, large = [(300_000,)] + [(40_000,)] * 4, [(2_000_000,)] + [(40_000,)] * 30
    assert 0 < peak(large, foreach=True) < 1.05 * peak(small, foreach=True)
    assert peak(large, clip_grad_norm=1.0) < 1000
