import copy

import pytest
import torch
import torch_optimizer
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.utils._python_dispatch import TorchDispatchMode

import truestep as ts
from tests.move.models import Tied, assert_same, backward, copied, ready, train
from tests.sameness import Unfusable
from truestep.engine import stepper_of


class Clamping:
    """Its `super().step()` runs the hooks a second time, and is not the end of its step."""

    def step(self, closure=None):
        super().step(closure)
        for parameter in self.param_groups[0]["params"]:
            parameter.detach().clamp_(-0.3, 0.3)


def clamping_without_inner_hooks():
    parent = type("NeverInstantiated", (ts.optim.RuleOptimizer,), {})
    parent.initial_state = staticmethod(lambda param: {})
    parent.rule = staticmethod(lambda param, grad, state, *, lr: param - lr * grad)
    return type("Clamped", (Clamping, parent), {})


def clamping(kind):
    kind([nn.Parameter(torch.ones(1))])  # Only then does torch put hooks into the parent's step.
    return type("Clamped", (Clamping, kind), {})


OPTIMIZERS = {
    "ours": lambda params: ts.optim.AdamW(params, lr=0.05),
    "ours, clipped": lambda params: ts.optim.NAdam(params, lr=0.05, clip_grad_norm=0.1),
    "ours, two passes": lambda params: ts.optim.Lamb(params, lr=0.05),
    "ours, loop": lambda params: ts.optim.AdamW(params, lr=0.05, foreach=False, fused=False),
    "ours, capturable": lambda params: ts.optim.NAdam(params, lr=0.05, capturable=True),
    "ours, subclassed": lambda params: clamping(ts.optim.AdamW)(params, lr=0.05),
    "own rule, subclassed": lambda params: clamping_without_inner_hooks()(params, {"lr": 0.05}),
    "torch": lambda params: torch.optim.AdamW(params, lr=0.05),
    "ts.fuse": lambda params: ts.fuse(torch.optim.SGD(params, lr=0.05)),
    "torch, fused": lambda params: torch.optim.AdamW(params, lr=0.05, fused=True),
    "torch, subclassed": lambda params: clamping(torch.optim.SGD)(params, lr=0.05),
    "no hooks": lambda params: torch_optimizer.Lookahead(ts.optim.AdamW(params, lr=0.05), k=2),
}


def averaged_in_step(optimizer):
    """The parameters whose kernel wrote an average too."""
    return [
        outcome.parameter
        for outcome in stepper_of(optimizer).outcomes()
        if outcome.backend == "cpu" and any("average" in slot for slot in outcome.program.written)
    ]


@pytest.mark.parametrize(
    ("kind", "dtype"), [*((kind, torch.float32) for kind in OPTIMIZERS), ("ours", torch.bfloat16)]
)
def test_attached_gives_the_bits_of_update_after_each_step(kind, dtype):
    model, outsider = ts.move(Tied(), dtype), nn.Parameter(torch.ones(3, dtype=dtype))
    model.register_buffer("view", model.first.weight.detach().t())
    optimizer = OPTIMIZERS[kind]([outsider, *(p for p in model.parameters() if p.dim())])
    options = [
        {"decay": [0.9, "equal"], "buffers": "average"},
        {"warmup": 4, "start": 1, "every": 2},
    ]
    attached = [ts.EMA(model, **each).attach(optimizer) for each in options]
    manual = [ts.EMA(model, **each) for each in options]
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    for step in range(6):
        backward(model, step)
        outsider.grad = torch.ones_like(outsider)
        model.scale.detach().add_(0.25)
        if step % 3 == 1:
            model.first.bias.grad = None
        optimizer.step()
        schedule.step()
        for one, other in zip(attached, manual):
            other.update()
            assert one.updates == other.updates
            for index in (0, -1):
                assert_same(one.state_dict(index), other.state_dict(index))
    if kind.startswith("ours") and kind not in ("ours, loop", "ours, subclassed"):
        assert len(averaged_in_step(optimizer)) == 6


@pytest.mark.parametrize("kind", ["ours", "torch", "ts.fuse"])
def test_the_update_takes_its_turn_among_the_post_hooks(kind):
    model, seen = Tied(), []
    optimizer = OPTIMIZERS[kind](model.parameters())
    optimizer.register_step_post_hook(lambda *_: model.first.weight.detach().clamp_(-0.1, 0.1))
    attached, manual = ts.EMA(model, 0.5).attach(optimizer), ts.EMA(model, 0.5)
    optimizer.register_step_post_hook(lambda *_: seen.append(attached.updates))
    for step in range(3):
        train(model, optimizer, [step])
        manual.update()
        assert_same(attached.state_dict(), manual.state_dict())
    assert seen == [1, 2, 3]


@pytest.mark.parametrize("kind", ["ours", "ts.fuse"])
def test_a_group_that_is_reordered_in_place_swaps_no_averages(kind):
    model = nn.ParameterList([torch.full((3,), float(value)) for value in range(40)])
    optimizer = OPTIMIZERS[kind](model.parameters())
    attached, manual = ts.EMA(model, 0.5).attach(optimizer), ts.EMA(model, 0.5)
    for param in model:
        param.grad = torch.ones(3)
    for step in range(6):
        optimizer.step()
        manual.update()
        if step == 3:
            optimizer.param_groups[0]["params"].reverse()
    assert_same(attached.state_dict(), manual.state_dict())


class Wrapper(torch.optim.Optimizer):
    """It never calls `Optimizer.__init__`, and so runs no hooks."""

    def __init__(self, inner):
        self.inner, self.state = inner, inner.state
        self.param_groups, self.defaults = inner.param_groups, inner.defaults

    def step(self, closure=None):
        return self.inner.step()


@pytest.mark.filterwarnings("ignore:The gradient norm")
def test_a_wrapper_without_hooks_may_be_fused_later_and_its_skipped_steps_do_not_count():
    model = Tied()
    optimizer = Wrapper(torch.optim.SGD(model.parameters(), lr=0.05))
    attached, manual = ts.EMA(model, 0.5).attach(optimizer), ts.EMA(model, 0.5)
    ts.fuse(optimizer, skip_nonfinite=True)
    for step, finite in enumerate([True, False, True]):
        backward(model, step)
        model.scale.grad.fill_(1 if finite else torch.nan)
        optimizer.step()
        if finite:
            manual.update()
    assert attached.updates == 2
    assert_same(attached.state_dict(), manual.state_dict())


def test_the_description_for_other_ranks_tells_emas_apart():
    def described(steps=2, **options):
        model = nn.Linear(2, 2)
        optimizer = ts.optim.SGD(model.parameters())
        ts.EMA(model, **options).attach(optimizer)
        for _ in range(steps):
            optimizer.step()
        return stepper_of(optimizer).extensions[0].describe()

    options = [{}, {"decay": 0.9}, {"warmup": 10}, {"start": 1}, {"every": 2}, {"steps": 3}]
    options += [{"decay": lambda n: 0.5}, {"decay": lambda n: 0.25}]
    assert len({described(**each) for each in options}) == len(options)
    assert described(decay=lambda n: 0.5) == described(decay=lambda n: n / 2)


def test_an_optimizer_fused_after_attach_updates_once_in_its_own_pass():
    model = Tied()
    optimizer = torch.optim.NAdam(model.parameters(), lr=0.05)
    attached, manual = ts.EMA(model, 0.8).attach(optimizer), ts.EMA(model, 0.8)
    for step in range(5):
        if step == 2:
            ts.fuse(optimizer)
        train(model, optimizer, [step])
        manual.update()
    assert attached.updates == 5 and averaged_in_step(optimizer)
    assert_same(attached.state_dict(), manual.state_dict())


@pytest.mark.parametrize("capturable", [False, True])
@pytest.mark.parametrize("kind", ["ours", "torch", "torch, fused"])
def test_a_step_that_gradscaler_skips_leaves_no_trace(kind, capturable):
    model, scaler = Tied(), torch.amp.GradScaler("cpu")
    optimizer = OPTIMIZERS[kind](model.parameters())
    attached = ts.EMA(model, "equal", every=2, capturable=capturable).attach(optimizer)
    manual = ts.EMA(model, "equal", every=2)
    for factor in [torch.inf, 1, 1, torch.inf, 1, torch.inf]:
        optimizer.zero_grad()
        scaler.scale(model(torch.arange(7)).square().mean() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        if factor == 1:
            manual.update()
        assert attached.updates == manual.updates
        assert_same(attached.state_dict(), manual.state_dict())


@pytest.mark.filterwarnings("ignore:The gradient norm")
@pytest.mark.parametrize("capturable", [False, True])
def test_a_step_skipped_for_its_norm_leaves_no_trace(capturable):
    model = Tied()
    optimizer = ts.optim.NAdam(model.parameters(), skip_nonfinite=True, capturable=capturable)
    attached, manual = ts.EMA(model, "equal").attach(optimizer), ts.EMA(model, "equal")
    for step, finite in enumerate([False, True, True, False, True]):
        backward(model, step)
        model.scale.grad.fill_(1 if finite else torch.nan)
        model.second.bias.add_(1)
        optimizer.step()
        if finite:
            manual.update()
        assert attached.updates == manual.updates
        assert_same(attached.state_dict(), manual.state_dict())


class Recording(TorchDispatchMode):
    """Keeps operations as a CUDA graph does, and likewise cannot read a value on the host."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func is not torch.ops.aten._local_scalar_dense.default
        result = func(*args, **(kwargs or {}))
        self.calls.append((func, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, result in self.calls:
            fresh = func(*args, **kwargs)
            if not (func.is_view or func._schema.is_mutable):
                pairs = zip(*map(torch.utils._pytree.tree_leaves, (result, fresh)))
                for old, new in pairs:
                    if isinstance(old, torch.Tensor):
                        old.copy_(new)


def test_a_capturable_update_can_be_recorded_once_and_replayed(monkeypatch):
    options = {"decay": [0.9, "equal", lambda n: 1 - 1 / (n + 3)], "warmup": 5, "every": 2}
    model = Tied().double()
    captured, manual = ts.EMA(model, capturable=True, **options), ts.EMA(model, **options)
    captured.update()
    with monkeypatch.context() as patch:
        patch.setenv("TRUESTEP_BACKEND", "foreach")
        for module in ("schedule", "updating"):
            patch.setattr(f"truestep.average.{module}.is_capturing", lambda: True)
        with Recording() as graph:
            captured.update()
        with pytest.raises(ts.TruestepError, match="capturable=True"):
            manual.update()
    manual.update()
    manual.update()
    for step in range(7):
        train(model, torch.optim.SGD(model.parameters(), lr=0.1), [step])
        graph.replay()
        manual.update()
    assert captured.updates == manual.updates == 5
    for index in range(3):
        torch.testing.assert_close(
            captured.state_dict(index), manual.state_dict(index), rtol=1e-12, atol=1e-14
        )


@pytest.mark.parametrize("kind", ["ours", "torch", "no hooks"])
def test_a_mismatch_refuses_the_whole_step_and_detach_lets_go(kind):
    model = Tied()
    optimizer = OPTIMIZERS[kind](list(model.parameters()))
    ema = ts.EMA(model).attach(optimizer).attach(optimizer)
    train(model, optimizer, range(2))
    model.register_buffer("new", torch.ones(1))
    before = copied(model.state_dict())
    with pytest.raises(ts.TruestepError, match="new: only in the model"):
        optimizer.step()
    assert_same(model.state_dict(), before)
    with pytest.raises(ts.TruestepError, match="another optimizer"):
        ema.attach(torch.optim.SGD(model.parameters()))
    ema.detach()
    optimizer.step()
    assert ema.updates == 2


@pytest.mark.parametrize("kind", ["ours", "torch"])
def test_only_real_steps_count(kind):
    model = Tied()
    optimizer = OPTIMIZERS[kind](model.parameters())
    ema = ts.EMA(model).attach(optimizer)
    get_optimizer_state_dict(model, optimizer)
    copy.deepcopy(optimizer).step()
    assert ema.updates == 0
    optimizer.step()
    with pytest.warns(ts.TruestepWarning, match="attached"):
        ema.update()
    assert ema.updates == 2


@pytest.mark.parametrize("kind", ["ours", "torch"])
def test_a_step_and_an_update_inside_a_compiled_function(kind):
    model = nn.Linear(3, 2)
    optimizer = OPTIMIZERS[kind](model.parameters())
    attached, inside, outside = (ts.EMA(model, "equal") for _ in range(3))
    attached.attach(optimizer)
    model(torch.ones(3)).sum().backward()

    @torch.compile(backend="eager")
    def step():
        optimizer.step()
        inside.update()

    for _ in range(3):
        step()
        outside.update()
    assert_same(attached.state_dict(), outside.state_dict())
    assert_same(inside.state_dict(), outside.state_dict())


def test_a_bad_decay_refuses_the_whole_step():
    for kind in ("ours", "torch"):
        model = Tied()
        optimizer = OPTIMIZERS[kind](model.parameters())
        ts.EMA(model, lambda updates: 2).attach(optimizer)
        train(model, optimizer, [0])
        before = copied(model.state_dict())
        with pytest.raises(ValueError, match=r"Invalid decay: 2\.0 after 1"):
            optimizer.step()
        assert_same(model.state_dict(), before)


def test_an_attached_ema_follows_a_move_at_once():
    model = Tied()
    optimizer = ts.optim.AdamW(model.parameters(), lr=0.05)
    ema = ts.EMA(model, 0.5).attach(optimizer)
    train(model, optimizer, range(2))
    ts.move(model, ready("lazy"), optimizer=optimizer)
    assert {entry.held[0].device.type for entry in ema._store.entries} == {"lazy"}
    ts.move(model, "cpu", torch.float64, optimizer=optimizer)
    before = ema["head.weight"].clone()
    train(model, optimizer, [2])
    assert torch.equal(ema["head.weight"], before.lerp(model.head.weight, 0.5))
    assert len(averaged_in_step(optimizer)) == 7


@pytest.mark.parametrize(
    "make",
    [
        OPTIMIZERS["ours"],
        lambda params: ts.fuse(torch.optim.AdamW(params)),
        lambda params: ts.fuse(Unfusable(params)),
    ],
    ids=["ours", "fuse", "unfusable"],
)
def test_two_parameters_over_one_memory_are_not_stepped_twice(make):
    model = Tied()
    model.load_state_dict(model.state_dict(), assign=True)
    backward(model)
    before = copied(model.state_dict())
    with pytest.raises(ts.TruestepError, match=r"embed\.weight.* head\.weight share memory"):
        make(model.named_parameters()).step()
    assert_same(model.state_dict(), before)
