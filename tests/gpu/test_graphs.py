"""A captured step, replayed, is the step; and one that would not be is refused."""

import gc
import math

import pytest
import torch
from torch.optim import swa_utils

import truestep as ts
from tests.backends.targets import slow_without_a_gpu
from tests.sameness import assert_identical, assert_ran_on, assert_same, contents
from truestep.engine import Engine, stepper_of

pytestmark = pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")

RATES = [2.0**-5, 2.0**-7, 3 * 2.0**-6]
FIRST_RATE = 2.0**-6


def network(device, dtype=torch.float32):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(33, 40), torch.nn.Tanh(), torch.nn.Linear(40, 3, bias=False)]
    return torch.nn.Sequential(*layers).to(device, dtype)


def fill_gradients(model, seed):
    generator = torch.Generator().manual_seed(seed)
    for param in model.parameters():
        values = torch.randn(param.shape, generator=generator)
        param.grad = values.to(param) if param.grad is None else param.grad.copy_(values)


class Run:
    def __init__(self, device, kind=ts.optim.NAdam, averaged=True, decay=0.75, **options):
        self.model = network(device)
        self.lr = torch.tensor(FIRST_RATE, device=device)
        options = {"capturable": True, "clip_grad_norm": 1.0} | options
        self.optimizer = kind(self.model.named_parameters(), lr=self.lr, **options)
        self.ema = ts.EMA(self.model, decay=decay)
        if averaged:
            self.ema.attach(self.optimizer)
        fill_gradients(self.model, seed=0)

    def advance(self, step, seed, rate=FIRST_RATE):
        fill_gradients(self.model, seed)
        self.lr.fill_(rate)
        step()

    def contents(self):
        averages = {name: tensor.clone() for name, tensor in self.ema.state_dict().items()}
        return contents(self.optimizer) | averages

    def forget_plans(self):
        stepper = stepper_of(self.optimizer)
        stepper.engine, stepper.norm_engine, stepper.outcomes = Engine(), Engine(), None
        gc.collect()


def warm_pair(gpu, **options):
    runs = Run(gpu.device, **options), Run(gpu.device, **options)
    for run in runs:
        gpu.warm_up(run.optimizer.step)
    return runs


def muon(named, **options):
    return ts.optim.Muon([pair for pair in named if pair[1].ndim == 2], **options)


def plain_run(dtype):
    """The steps of the test below, in torch on the CPU."""
    model = network("cpu", dtype)
    optimizer = torch.optim.NAdam(model.parameters(), foreach=False)
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.75))
    for seed, rate in [(0, FIRST_RATE), (0, FIRST_RATE), *enumerate(RATES, 1)]:
        fill_gradients(model, seed)
        optimizer.param_groups[0]["lr"] = rate
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        average.update_parameters(model)
    return contents(optimizer) | average.module.state_dict(), norm


def test_nadam_with_clipping_and_an_ema_replays_under_a_changing_lr(gpu):
    captured, eager = warm_pair(gpu)
    graph = gpu.capture(captured.optimizer.step)
    assert_identical(captured.contents(), eager.contents())
    assert_ran_on(captured.optimizer, "triton")
    for seed, rate in enumerate(RATES, 1):
        captured.advance(graph.replay, seed, rate)
        eager.advance(eager.optimizer.step, seed, rate)
    assert_identical(captured.contents(), eager.contents())
    assert captured.ema.updates == 5
    (plain, _), (exact, norm) = plain_run(torch.float32), plain_run(torch.float64)
    assert_same({key: value.cpu() for key, value in captured.contents().items()}, plain, exact)
    assert captured.optimizer.grad_norm.item() == pytest.approx(norm.item(), rel=2e-7)


@pytest.mark.parametrize(
    ("kind", "options", "backend"),
    [
        (ts.optim.Adafactor, {}, "triton"),
        slow_without_a_gpu(ts.optim.Adafactor, {}, "foreach"),
        slow_without_a_gpu(ts.optim.Prodigy, {"slice_p": 3}, "triton"),
        slow_without_a_gpu(ts.optim.AdamW, {"state_dtype": "bfloat16"}, "triton"),
        slow_without_a_gpu(muon, {}, "triton"),
    ],
)
def test_stages_and_dither_replay(gpu, monkeypatch, kind, options, backend):
    monkeypatch.setenv("TRUESTEP_BACKEND", backend)
    captured, eager = warm_pair(gpu, kind=kind, averaged=False, clip_grad_norm=None, **options)
    graph = gpu.capture(captured.optimizer.step)
    assert_ran_on(captured.optimizer, backend)
    for seed, rate in enumerate(RATES[:2], 1):
        captured.advance(graph.replay, seed, rate)
        eager.advance(eager.optimizer.step, seed, rate)
    assert_identical(captured.contents(), eager.contents())


def test_gradients_may_be_made_inside_the_graph(gpu):
    captured, eager = runs = Run(gpu.device), Run(gpu.device)
    batch = torch.linspace(-1, 2, 4 * 33, device=gpu.device).view(4, 33)

    def iterate(run):
        run.optimizer.zero_grad(set_to_none=True)
        run.model(batch).square().sum().backward()
        run.optimizer.step()

    for run in runs:
        gpu.warm_up(lambda run=run: iterate(run))
    graph = gpu.capture(lambda: iterate(captured))
    for _ in range(2):
        batch.mul_(-0.5)
        graph.replay()
        iterate(eager)
    torch.testing.assert_close(captured.contents(), eager.contents())


@pytest.mark.parametrize("backend", ["triton", "foreach"])
def test_a_graph_outlives_later_steps_graphs_and_plans(gpu, monkeypatch, backend):
    monkeypatch.setenv("TRUESTEP_BACKEND", backend)
    captured, eager = warm_pair(gpu, kind=ts.optim.Lamb, clip_grad_norm=None)
    params = list(captured.model.parameters())
    first, first_gradients = gpu.capture(captured.optimizer.step), [p.grad for p in params]
    for param in params:
        param.grad = param.grad.clone()
    second = gpu.capture(captured.optimizer.step)
    captured.advance(captured.optimizer.step, seed=1)
    assert_ran_on(captured.optimizer, backend)
    captured.forget_plans()
    captured.advance(second.replay, seed=2)
    for param, gradient in zip(params, first_gradients):
        param.grad = gradient
    captured.advance(first.replay, seed=3)
    for seed in (1, 2, 3):
        eager.advance(eager.optimizer.step, seed)
    assert_identical(captured.contents(), eager.contents())


def test_a_replay_skips_a_step_that_is_not_finite(gpu):
    run = Run(gpu.device, skip_nonfinite=True)
    gpu.warm_up(run.optimizer.step)
    graph = gpu.capture(run.optimizer.step)
    before = run.contents()
    run.model[0].bias.grad[3] = torch.inf
    graph.replay()
    assert run.optimizer.skipped and run.ema.updates == 2
    assert_identical(run.contents(), before)
    run.advance(graph.replay, seed=1)
    assert not run.optimizer.skipped and run.ema.updates == 3
    assert not torch.equal(run.model[0].bias, before[1, "param"])


def refused(gpu, optimizer, reason, step=None):
    before = contents(optimizer)
    with pytest.raises(ts.TruestepError, match=reason):
        gpu.capture(step or optimizer.step)
    assert_identical(contents(optimizer), before)


def test_state_must_exist(gpu):
    run = Run(gpu.device, averaged=False, clip_grad_norm=None)
    refused(gpu, run.optimizer, r"cannot be captured.*create the state of 0\.weight.*two steps")


@pytest.mark.parametrize(
    ("backend", "reason"), [("triton", "yet to be compiled"), ("foreach", "not had this update")]
)
def test_an_update_must_have_run(gpu, monkeypatch, backend, reason):
    monkeypatch.setenv("TRUESTEP_BACKEND", backend)
    monkeypatch.setattr("truestep.backends.triton.launch._known", {})
    run = Run(gpu.device, kind=ts.optim.SGD, averaged=False, clip_grad_norm=None)
    run.optimizer.step()
    run.optimizer.param_groups[0]["maximize"] = True
    for _ in range(2):
        refused(gpu, run.optimizer, reason)


def test_a_resumed_update_of_rows_and_columns_must_have_run(gpu):
    run = Run(gpu.device, kind=ts.optim.Adafactor, averaged=False, clip_grad_norm=None)
    run.model[0].bias.grad = None
    run.optimizer.step()
    run.forget_plans()
    refused(gpu, run.optimizer, "sizes of its reductions.*two steps")


def test_the_host_cannot_decide_to_skip(gpu):
    run = Run(gpu.device, averaged=False, capturable=False, skip_nonfinite=True)
    gpu.warm_up(run.optimizer.step)
    refused(gpu, run.optimizer, "skip_nonfinite.*capturable=True")


def test_an_ema_must_count_on_the_device(gpu):
    run = Run(gpu.device, averaged=False)
    gpu.warm_up(run.ema.update)
    refused(gpu, run.optimizer, "counts on the host.*capturable=True", run.ema.update)


@pytest.mark.parametrize("decay", [lambda n: min(0.9, n / 8), lambda n: 1 - math.exp(-n)])
def test_a_decay_function_cannot_read_the_count(gpu, decay):
    run = Run(gpu.device, decay=decay)
    gpu.warm_up(run.optimizer.step)
    refused(gpu, run.optimizer, r"cannot be captured.*decay function.*torch\.where")
    assert run.ema.updates == 2


def test_a_decay_function_follows_the_count_in_replays(gpu):
    captured, eager = warm_pair(gpu, decay=lambda n: n / 8)
    graph = gpu.capture(captured.optimizer.step)
    for seed in (1, 2):
        captured.advance(graph.replay, seed)
        eager.advance(eager.optimizer.step, seed)
    assert_identical(captured.contents(), eager.contents())


def test_fused_python_cannot_be_replayed(gpu):
    model = network(gpu.device)
    optimizer = ts.fuse(torch.optim.SGD(model.parameters(), lr=0.1))
    fill_gradients(model, seed=0)
    gpu.warm_up(optimizer.step)
    refused(gpu, optimizer, r"cannot be captured.*ts\.fuse")


def test_counters_must_be_on_the_device(gpu):
    # To the imitation, whose device is the CPU, only `meta` is another place than the host.
    model = network("cuda" if gpu.device == "cuda" else "meta")
    optimizer = ts.optim.NAdam(model.named_parameters())
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    gpu.warm_up(optimizer.step)
    with pytest.raises(ts.TruestepError, match=r"mu_product.* of 0\.weight is not on.*capturable"):
        gpu.capture(optimizer.step)
    assert optimizer.state[model[0].weight]["step"] == 2


def test_every_parameter_must_be_on_the_capturing_device(gpu, hardware):
    model = network("cuda")
    model[2].cpu()
    optimizer = ts.optim.NAdam(model.named_parameters(), capturable=True)
    fill_gradients(model, seed=0)
    gpu.warm_up(optimizer.step)
    refused(gpu, optimizer, r"2\.weight is on cpu")
