import gc
import weakref
from functools import partial
from itertools import pairwise

import pytest
import pytorch_optimizer
import torch
import torch_optimizer
from torch import nn
from torch.utils.checkpoint import checkpoint

import truestep as ts
from tests.backward.runs import assert_same_runs, inside_step, plain_step, start
from tests.sameness import BUILT_INS, assert_identical, assert_ran_on, contents
from truestep.torch_internals.autograd import SHOWS_SAVED_TENSORS

slow = partial(pytest.param, marks=pytest.mark.slow)


class Counting(torch.optim.Optimizer):
    """It counts once for each group, replaces its state, and decays weights without a gradient."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1, "count": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            for p in group["params"]:
                p.mul_(0.99)
                if p.grad is not None:
                    state = self.state[p]
                    state["sum"] = state.get("sum", torch.zeros_like(p)) * 0.5 + p.grad
                    state["norm"] = p.grad.norm().item()
                    p.sub_(state["sum"], alpha=group["lr"] / group["count"])


class Layerwise(Counting):
    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for depth, p in enumerate(group["params"]):
                if p.grad is not None:
                    p.sub_(p.grad, alpha=group["lr"] * 0.9**depth)


def fused(kind, **options):
    return lambda params: ts.fuse(kind(params), strict=True, **options)


def compare(make, dtype=torch.float32, backend="cpu", **options):
    """With a schedule, an EMA, heads that take turns, and gradients from an earlier backward."""
    runs, averages = [], []
    for take in (partial(inside_step, **options), plain_step):
        model, optimizer = run = start(make, dtype)
        ema = ts.EMA(model, 0.5).attach(optimizer)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        for number in range(5):
            if number == 3:
                model(10, head=0).backward()
            take(optimizer, model(number))
            schedule.step()
        assert ema.updates == 5
        assert_ran_on(optimizer, backend)
        runs.append(run)
        averages.append(ema.state_dict())
    assert_same_runs(*runs)
    assert_identical(*averages)
    assert len(ts.explain(runs[0][1]).tensors) == len(ts.explain(runs[1][1]).tensors)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("bucket_bytes", [None, slow(0), slow(10**9)])
def test_a_built_in_gives_the_bits_of_the_plain_loop(bucket_bytes):
    compare(ts.optim.AdamW, bucket_bytes=bucket_bytes)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(BUILT_INS) - {"Prodigy", "Muon"}))
def test_every_built_in(name):
    compare(getattr(ts.optim, name))


@pytest.mark.parametrize(
    ("options", "backend"),
    [
        ({"foreach": False, "fused": False}, "loop"),
        slow({"foreach": True}, "foreach"),
        slow({"stochastic_rounding": True}, "cpu"),
        slow({"master_weights": True}, "cpu"),
        slow({"capturable": True}, "cpu"),
    ],
)
def test_forms_and_options(options, backend):
    compare(partial(ts.optim.AdamW, **options), torch.bfloat16, backend)


@pytest.mark.parametrize(
    "kind",
    [
        Counting,
        slow(Layerwise),
        slow(torch.optim.AdamW),
        slow(torch_optimizer.Lamb),
        slow(pytorch_optimizer.AdaBelief),
        slow(partial(torch.optim.SGD, momentum=0.9)),
        slow(partial(torch.optim.NAdam, foreach=True)),
    ],
)
def test_a_fused_optimizer_gives_the_bits_of_the_plain_loop(kind):
    compare(fused(kind))


@pytest.mark.parametrize("make", [ts.optim.SGD, fused(Counting)], ids=["rule", "fused"])
def test_gradients_are_freed_while_backward_runs_and_state_stays_in_place(make):
    model = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(32)))
    optimizer, gradients, alive = make(model.parameters()), [], []

    def note(p):
        gradients.append(weakref.ref(p.grad.untyped_storage()))
        alive.append(sum(each() is not None for each in gradients))

    for p in model.parameters():
        p.register_post_accumulate_grad_hook(note)
    addresses = []
    gc.disable()
    try:
        for _ in range(3):
            inside_step(optimizer, model(torch.ones(8)).sum())
            addresses.append([s["sum"].data_ptr() for s in optimizer.state.values() if s])
    finally:
        gc.enable()
    assert max(alive) == 2 and not any(each() for each in gradients)
    assert addresses[1] == addresses[2]


@pytest.mark.parametrize("kind", [ts.optim.SGD, slow(torch.optim.AdamW)])
def test_clipping_by_the_norm_of_the_last_step(kind):
    make = fused(kind, clip_grad_norm=0.1)
    ours, plain, last = start(make), start(make), 0.0
    for number in range(3):
        inside_step(ours[1], ours[0](number), grad_norm=last)
        plain[0](number).backward()
        expected = ts.grad_norm(plain[1])
        plain[1].step(grad_norm=last)
        plain[1].zero_grad()
        last = ours[1].grad_norm
        assert last > 0.1
        torch.testing.assert_close(last, expected)
    assert_same_runs(ours, plain)


def test_the_norm_can_be_measured_without_clipping():
    model, optimizer = start(partial(ts.optim.SGD, clip_grad_norm=torch.inf))
    gradients = torch.autograd.grad(model(0), list(model.block.parameters()))
    for p in set(model.parameters()) - set(model.block.parameters()):
        p.requires_grad_(False)
    inside_step(optimizer, model(0))
    torch.testing.assert_close(optimizer.grad_norm, nn.utils.get_total_norm(gradients))


@pytest.mark.parametrize("make", [ts.optim.SGD, fused(Counting)], ids=["rule", "fused"])
def test_hooks_fire_once_on_entry_and_on_exit(make):
    model, optimizer = start(make)
    events = []

    @torch.no_grad()
    def after(*_):
        events.append("after")
        model.norm.bias.fill_(3.0)

    optimizer.register_step_pre_hook(lambda *_: events.append("before"))
    optimizer.register_step_post_hook(after)
    ema = ts.EMA(model).attach(optimizer)
    torch.optim.lr_scheduler.ConstantLR(optimizer)
    with ts.step_in_backward(optimizer):
        assert events == ["before"]
        model(0).backward()
        assert events == ["before"]
    assert events == ["before", "after"]
    assert ema.updates == 1 and ema["norm.bias"].eq(3).all()


def test_two_optimizers_and_two_losses_in_one_block():
    found = []
    for inside in (True, False):
        torch.manual_seed(0)
        a, b, c = (nn.Linear(3, 3) for _ in range(3))
        first = ts.optim.AdamW([*a.parameters(), *c.parameters()])
        second = fused(Counting)(b.parameters())
        losses = [b(a(torch.ones(3))).square().sum(), c(torch.ones(3)).square().sum()]
        if inside:
            with ts.step_in_backward(first), ts.step_in_backward(second):
                losses[0].backward()
                torch.autograd.backward(losses[1:])
        else:
            torch.autograd.backward(losses)
            first.step()
            second.step()
        found.append([contents(first), contents(second)])
    for ours, plain in zip(*found):
        assert_identical(ours, plain)


def test_sparse_gradients():
    found = []
    for take in (inside_step, plain_step):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.Linear(4, 2))
        optimizer = ts.optim.SGD(model.parameters(), lr=0.1)
        take(optimizer, model(torch.tensor([1, 1, 4])).square().sum())
        found.append(contents(optimizer))
    assert_identical(*found)


@pytest.mark.parametrize("early_stop", [True, False])
def test_a_bias_that_is_stepped_before_its_segment_is_recomputed(early_stop):
    found = []
    for take in (partial(inside_step, bucket_bytes=0), plain_step):
        torch.manual_seed(0)
        layer = nn.Linear(4, 4)
        x = torch.randn(4, 3, 2, requires_grad=True).permute(2, 1, 0)  # so that the bias is an add
        optimizer = ts.optim.SGD(layer.parameters(), lr=0.5)
        with torch.utils.checkpoint.set_checkpoint_early_stop(early_stop):
            y = checkpoint(lambda x, layer=layer: x + layer(x.sin()), x, use_reentrant=False)
        take(optimizer, y.square().sum())
        found.append(contents(optimizer))
    assert_identical(*found)


@pytest.mark.slow
def test_a_compiled_model_and_autocast():
    runs = []
    for inside in (True, False):
        model, optimizer = run = start(ts.optim.AdamW)
        model.block.compile(backend="aot_eager")
        for number in range(3):
            forward = torch.autocast("cpu")(model)
            if inside:
                with ts.step_in_backward(optimizer):
                    forward(number).backward()
            else:
                plain_step(optimizer, forward(number))
        runs.append(run)
    assert_same_runs(*runs)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(None, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, grad):
        return grad @ ctx.saved_tensors[1].T, None


@pytest.mark.parametrize(
    "use",
    [
        lambda x, w: x @ w.detach(),
        lambda x, w: x * w.data[1],
        lambda x, w: x @ nn.Parameter(w.data.T, requires_grad=False),
        lambda x, w: Product.apply(x, w.data),
    ],
)
def test_a_weight_that_an_earlier_layer_has_saved_waits_and_no_other_does(use):
    found, waiting = [], []
    for take in (partial(inside_step, bucket_bytes=0), plain_step):
        torch.manual_seed(0)
        first, middle, last = model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(3)))
        flat = nn.utils.parameters_to_vector(model.parameters()).detach()
        nn.utils.vector_to_parameters(flat, model.parameters())  # All have one storage now.
        optimizer = ts.optim.SGD(model.parameters(), lr=0.5)
        x = first(torch.ones(1, 3))
        x.register_hook(
            lambda _, m=model: waiting.append([p.grad is not None for p in m[1:].parameters()])
        )
        take(optimizer, last(middle(use(x, last.weight))).square().sum())
        found.append(contents(optimizer))
    assert_identical(*found)
    assert waiting[0] == ([False, False, True, False] if SHOWS_SAVED_TENSORS else [True] * 4)


def wide_runs(make, dtype):
    """Matrices that are large enough for 8-bit state."""
    found = []
    for take in (inside_step, plain_step):
        torch.manual_seed(0)
        sizes = pairwise((70, 64, 70, 64, 9))
        model = nn.Sequential(*(nn.Linear(*size, bias=False, dtype=dtype) for size in sizes))
        optimizer = make(model.parameters())
        for number in range(4):
            x = torch.randn(3, 70, dtype=dtype)
            take(optimizer, (model[:2] if number == 2 else model)(x).square().mean())
        assert ts.explain(optimizer).fused_fraction == 1
        found.append(contents(optimizer))
    return found


FEWER_BYTES = {"state_dtype": "int8", "stochastic_rounding": True}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "dtype"),
    [
        (partial(ts.optim.AdamW, **FEWER_BYTES), torch.bfloat16),
        (partial(ts.optim.Lion, state_dtype="int8", master_weights="split"), torch.bfloat16),
        (fused(torch.optim.AdamW, **FEWER_BYTES), torch.bfloat16),
        (fused(Counting, state_dtype="int8", master_weights=True), torch.bfloat16),
        (fused(partial(torch.optim.AdamW, fused=True)), torch.float32),
        (fused(torch.optim.Adafactor), torch.float32),
        (ts.optim.Muon, torch.float32),
    ],
)
def test_fewer_bytes_rows_and_matrices(make, dtype):
    assert_identical(*wide_runs(make, dtype))
