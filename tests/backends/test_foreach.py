import random

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import truestep as ts
from benchmarks.plain import shared_with_torch, traffic
from tests.backends.targets import Target, draw
from truestep.backends.foreach import launch, slices
from truestep.engine import choosing
from truestep.program import CELL, evaluate
from truestep.trace import Graph

SLOTS = ["param", "b", "c", "d"]
# Out of order, with equal sizes apart, an empty tensor, and two that are larger than a slice.
SHAPES = [(3, 4), (150,), (), (12,), (0,), (5,), (2, 6), (70,), (5,), (30,), (31,)]


def trained(kind, device, dtype, **options):
    params = [draw(shape, dtype, seed).to(device) for seed, shape in enumerate(SHAPES)]
    optimizer = kind(params, lr=0.1, clip_grad_norm=1.0, **options)
    for step in range(3):
        for row, param in enumerate(params):
            param.grad = draw(param.shape, dtype, 100 * step + row + 50).to(device)
        params[step].grad = None  # So that the counters differ within a slice.
        optimizer.step()
    return [param.cpu() for param in params], ts.explain(optimizer).backend


@pytest.mark.parametrize("kind", [ts.optim.Lamb, ts.optim.Lars])
@pytest.mark.parametrize(("device", "dtype"), [("cpu", torch.float64), ("lazy", torch.float32)])
def test_each_tensor_keeps_its_own_norms_and_counter(kind, device, dtype, monkeypatch):
    if device == "lazy":  # That module needs transformers, which `make gpu` does not.
        pytest.importorskip("tests.move.models").ready(device)
    monkeypatch.setattr(slices, "CPU_SLICE", 64)
    found, backend = trained(kind, device, dtype, foreach=True)
    expected, _ = trained(kind, "cpu", dtype, foreach=False, fused=False)
    assert backend == "foreach"
    tolerance = 1e-12 if dtype == torch.float64 else 1e-5
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


VARIANTS = [(name, {}) for name in shared_with_torch()] + [
    ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ("Adam", {"amsgrad": True, "maximize": True, "weight_decay": 0.1}),
    ("RMSprop", {"centered": True, "momentum": 0.9}),
    ("ASGD", {"t0": 2}),
]


@pytest.mark.parametrize(("name", "options"), VARIANTS, ids=str)
def test_a_step_moves_no_more_bytes_than_torchs(name, options, monkeypatch):
    monkeypatch.setattr(slices, "CPU_SLICE", 1 << 15)
    moved = []
    for home in (ts.optim, torch.optim):
        params = [draw(shape) for shape in [(64, 64), (96, 80), (300, 500), (4096,)]]
        optimizer = getattr(home, name)(params, foreach=True, **options)
        for param in params:
            param.grad = draw(param.shape, seed=1)
        optimizer.step()
        for state in optimizer.state.values():
            state.get("step", torch.zeros(())).fill_(9)
        optimizer.step()
        moved.append(traffic(optimizer.step).bytes)
    assert 0 < moved[0] <= 1.1 * moved[1]


@pytest.mark.parametrize("options", [{}, {"state_dtype": "int8"}], ids=str)
@pytest.mark.parametrize("name", ["AdamW", "Adafactor"])
def test_slices_change_no_result(name, options, monkeypatch):
    """Lists, joined vectors, and cuts of tensors that are dense, transposed or not in blocks."""

    def run(limit):
        monkeypatch.setattr(slices, "usual_limit", lambda device: limit)
        shapes = [(64, 70), (70, 64), (1, 3, 1501), (2, 2176), (5, 7), (6,)]
        params = [draw(shape, seed=row) for row, shape in enumerate(shapes)]
        params[1] = params[1].t().contiguous().t()
        optimizer = getattr(ts.optim, name)(params, foreach=True, **options)
        for step in range(2):
            for row, param in enumerate(params):
                param.grad = draw(param.shape, seed=10 * step + row + 9)
            optimizer.step()
        return params

    torch.testing.assert_close(run(1024), run(1 << 20), rtol=0, atol=0)


def compound_program(seed):
    """Torch's compound functions and their parts, stored in any slot whatever still reads it."""
    choose, graph = random.Random(seed), Graph()
    values = [graph.tensor(name, torch.float32) for name in SLOTS]
    cell, number = graph.tensor("cell", torch.float32, CELL), graph.number("x")
    steps = [
        lambda a, b, c, s: a.lerp(b, s),
        lambda a, b, c, s: a.addcmul(b, c, value=s),
        lambda a, b, c, s: a.addcdiv(b, c, value=s),
        lambda a, b, c, s: a.add(b, alpha=s),
        lambda a, b, c, s: a - b * s,
        lambda a, b, c, s: a - b / c,
        lambda a, b, c, s: (a * s) * b,
        lambda a, b, c, s: s - a * s,
        lambda a, b, c, s: b.maximum(a).clamp(max=s),
        lambda a, b, c, s: a.sign() + b.reciprocal(),
        lambda a, b, c, s: torch.where(s < 0.5, a, b),
        lambda a, b, c, s: torch.where(a < b, c, s),
        lambda a, b, c, s: a * b.max(),
    ]
    for _ in range(choose.randint(2, 9)):
        scalar = choose.choice([number, number, 1 - number, cell])
        values.append(choose.choice(steps)(*choose.choices(values, k=3), scalar))
    stored = choose.sample(SLOTS, choose.randint(1, 3))
    return graph.finish({name: choose.choice(values[-4:] + values).node for name in stored})


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 500))]
)
def test_calls_in_place_give_the_bits_of_the_kernels(seed, monkeypatch):
    """As torch's CPU functions do where the processor has a fused multiply-add."""
    pytest.importorskip("llvmlite")
    monkeypatch.setattr(slices, "usual_limit", lambda device: 256)
    monkeypatch.setattr(launch, "ONE_LAUNCH", ("cpu",) * (seed % 3 == 0))
    sizes, program = [64, 64, 128, 512], compound_program(seed)
    tensors = {k: [draw(n, seed=n + 7 * i) for n in sizes] for i, k in enumerate(SLOTS)}
    tensors["cell"] = [torch.tensor(0.3 + 0.2 * k * (seed % 2)) for k in range(len(sizes))]
    found, expected = (
        Target(backend, "cpu").apply(program, tensors, {"x": 0.1})[0]
        for backend in ("foreach", "cpu")
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


class NoFloat64(TorchFunctionMode):
    """Makes the lazy device refuse float64, as MPS does."""

    calls = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        made = function(*args, **kwargs or {})
        for x in tree_leaves((args, kwargs, made)):
            if isinstance(x, torch.Tensor):
                assert x.is_cpu or x.dtype != torch.float64, function
        self.calls += 1
        return made


LOOP = {"foreach": False, "fused": False}
NARROW = [
    ("Lamb", torch.float32, {"clip_grad_norm": 1.0}),
    ("Lamb", torch.float32, LOOP),
    ("Lars", torch.float32, {"capturable": True}),
    ("Adafactor", torch.float32, {}),
    ("Adafactor", torch.float32, LOOP),
    ("Prodigy", torch.float32, {}),
    ("Prodigy", torch.float32, LOOP),
    ("AdamW", torch.bfloat16, {"stochastic_rounding": True, "state_dtype": "int8"}),
    ("AdamW", torch.bfloat16, {"stochastic_rounding": True, **LOOP}),
    ("NAdam", torch.bfloat16, {"master_weights": "split", "skip_nonfinite": True}),
]


@pytest.fixture
def like_mps(monkeypatch):
    monkeypatch.setattr(evaluate, "WITHOUT_FLOAT64", {"lazy"})
    return pytest.importorskip("tests.move.models").ready("lazy")


@pytest.mark.parametrize(("name", "dtype", "options"), NARROW, ids=str)
def test_no_float64_reaches_a_device_that_lacks_it(like_mps, name, dtype, options):
    def run(device):
        params = [draw(shape, dtype).to(device) for shape in [(64, 64), (5,)]]
        optimizer = getattr(ts.optim, name)(params, **options)
        for step in range(2):
            for param in params:
                param.grad = draw(param.shape, dtype, step + 1).to(device)
            with NoFloat64() as mode:
                optimizer.step()
            assert mode.calls > 50 or device == "cpu"
        return [param.cpu() for param in params]

    torch.testing.assert_close(run(like_mps), run("cpu"))


def test_a_device_without_kernels_is_named_once(like_mps, recwarn):
    choosing._warn_once.cache_clear()
    for options, count in (({"foreach": True}, 0), ({}, 1), ({}, 1)):
        param = torch.ones(3).to(like_mps)
        param.grad = torch.ones(3).to(like_mps)
        ts.optim.SGD([param], **options).step()
        assert sum("no kernels for lazy" in str(each.message) for each in recwarn) == count
