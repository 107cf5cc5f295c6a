"""Whole steps on Triton kernels, beside plain torch on the CPU."""

from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec

import pytest
import torch

import truestep as ts
from benchmarks.gpu import PlainLamb
from tests.backends.targets import TRITON, slow_without_a_gpu
from tests.sameness import (
    BUILT_INS,
    FORMS,
    IN_TORCH,
    assert_identical,
    assert_ran_on,
    assert_same,
    contents,
    parameters,
    set_gradients,
    ulps_apart,
)
from truestep.engine import Job, stepper_of
from truestep.trace import Graph

SHAPES = [(37, 29), (15,), (0, 3)]
WIDE = (torch.float32, torch.float64)
OPTIONS = {"SGD": {"momentum": 0.9}, "Rprop": {}}


def placed(devices, dtype=torch.float32):
    devices = [devices] * len(SHAPES) if isinstance(devices, str) else devices
    return [p.to(device) for p, device in zip(parameters(dtype, SHAPES), devices)]


def train(optimizer, steps=3, before=None):
    params = optimizer.param_groups[0]["params"]
    twins = [torch.empty_like(param, device="cpu") for param in params]
    for step in range(steps):
        set_gradients(twins, step)
        for param, twin in zip(params, twins):
            param.grad = twin.grad.to(param.device)
        if before:
            before(params)
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 0.875
    return {key: torch.as_tensor(value).cpu() for key, value in contents(optimizer).items()}


def plain(name, dtype, steps=3, before=None, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("TRUESTEP_BACKEND", raising=False)
        if name in IN_TORCH and name not in ("Adafactor", "Muon"):  # Theirs take no empty tensor.
            optimizer = getattr(torch.optim, name)(placed("cpu", dtype), **options, foreach=False)
        else:
            optimizer = getattr(ts.optim, name)(placed("cpu", dtype), **options, **FORMS["loop"])
        return train(optimizer, steps, before)


def assert_as_plain(found, name, **options):
    assert_same(found, plain(name, torch.float32, **options), plain(name, torch.float64, **options))


@pytest.mark.parametrize("name", BUILT_INS)
def test_every_built_in(gpu, host_counters, name):
    options = OPTIONS.get(name, {"weight_decay": 0.1})
    optimizer = getattr(ts.optim, name)(placed(gpu.device), **options)
    found = train(optimizer)
    assert_ran_on(optimizer, "triton")
    assert_as_plain(found, name, **options)


@pytest.mark.parametrize("name", ["NAdam", "Lamb"])
def test_float64(gpu, name):
    optimizer = getattr(ts.optim, name)(placed(gpu.device, torch.float64), capturable=True)
    assert_same(train(optimizer), plain(name, torch.float64))
    assert_ran_on(optimizer, "triton")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_narrow_step_is_the_float32_step_rounded_once(gpu, dtype):
    optimizer = ts.optim.AdamW(placed(gpu.device, dtype), lr=0.1)
    found = train(optimizer, steps=1)
    assert_ran_on(optimizer, "triton")

    def narrow(params):
        for param in params:
            param.copy_(param.to(dtype))
            param.grad = param.grad.to(dtype).float()

    for key, value in plain("AdamW", torch.float32, 1, narrow, lr=0.1).items():
        if key[1] != "step":
            assert ulps_apart(found[key], value.to(dtype)) <= 1, key


def test_stochastic_rounding_draws_the_same_bits_as_plain_torch(gpu, host_counters, monkeypatch):
    def run(device):
        params = placed(device, torch.bfloat16)
        optimizer = ts.optim.SGD(params, lr=2.0**-9, stochastic_rounding=True, rounding_seed=5)
        return optimizer, train(optimizer, steps=1)

    optimizer, found = run(gpu.device)
    assert_ran_on(optimizer, "triton")
    monkeypatch.setenv("TRUESTEP_BACKEND", "foreach")
    assert_identical(found, run("cpu")[1])


def on_each(gpu, monkeypatch, make, dtype):
    """The results of Triton and of plain torch, on tensors large enough for 8-bit state."""
    runs = []
    for backend, device in (("triton", gpu.device), ("foreach", "cpu")):
        monkeypatch.setenv("TRUESTEP_BACKEND", backend)
        params = [p.to(device) for p in parameters(dtype, [(67, 63), (15,)])]
        optimizer = make(params)
        runs.append(train(optimizer))
        assert_ran_on(optimizer, backend)
    return runs


@pytest.mark.parametrize(
    "options",
    [{"state_dtype": "int8", "stochastic_rounding": True}]
    + [
        slow_without_a_gpu(options)
        for options in ({"state_dtype": "bfloat16"}, {"master_weights": "split"})
    ],
    ids=str,
)
def test_encodings_have_the_same_bits_as_in_plain_torch(gpu, host_counters, monkeypatch, options):
    """Adamax has signed and unsigned state, and no square root for torch to round its own way."""
    if gpu.device == "cpu":
        pytest.importorskip("triton", "3.7", reason="this interpreter rounds an fma twice")
    make = partial(ts.optim.Adamax, lr=0.01, **options)
    found, expected = on_each(gpu, monkeypatch, make, torch.bfloat16)
    for key, value in expected.items():
        # Codes do take roots, so a rare one goes the other way.
        assert (found[key] != value).sum() <= value.numel() // 500 * ("int8" in options.values())


def fused(kind, **options):
    return lambda params: ts.fuse(kind(params), strict=True, **options)


def prodigy(params):
    return pytest.importorskip("prodigyopt").Prodigy(params, slice_p=3)


MATRICES = {
    "Muon": lambda params: ts.optim.Muon(params[:1], lr=0.02),
    "sliced Prodigy": partial(ts.optim.Prodigy, slice_p=11),
    "8-bit Prodigy": partial(ts.optim.Prodigy, state_dtype="int8"),
    "8-bit Lamb": partial(ts.optim.Lamb, state_dtype="int8"),
    "fused Adafactor": fused(torch.optim.Adafactor),
    "fused Prodigy": fused(prodigy),
    "fused 8-bit AdamW": fused(torch.optim.AdamW, state_dtype="int8"),
}


@pytest.mark.parametrize("label", [*map(slow_without_a_gpu, MATRICES)])
def test_stages_calls_and_codes_move_the_weights_as_in_plain_torch(
    gpu, host_counters, monkeypatch, label
):
    """A GPU rounds Muon's 16-bit products in its own way, and a last bit can tip a code."""
    found, expected = on_each(gpu, monkeypatch, MATRICES[label], torch.float32)
    key, start = next(iter(expected)), parameters(torch.float32, [(67, 63)])[0]
    movement, error = (expected[key] - start).norm(), (found[key] - expected[key]).norm()
    assert movement > 0 and error <= (0.05 if label == "Muon" else 1e-3) * movement


@pytest.mark.parametrize("options", [slow_without_a_gpu({"state_dtype": "int8"})], ids=str)
def test_a_step_inside_backward(gpu, host_counters, options):
    def run(inside):
        params = [p.to(gpu.device).requires_grad_() for p in parameters(shapes=[(67, 63), (15,)])]
        optimizer = ts.optim.AdamW(params, **options)
        for _ in range(2):
            with ts.step_in_backward(optimizer) if inside else nullcontext():
                sum(param.sin().sum() for param in params).backward()
            if not inside:
                optimizer.step()
                optimizer.zero_grad()
        assert_ran_on(optimizer, "triton")
        return contents(optimizer)

    assert_identical(run(True), run(False))


def test_a_fused_python_lamb(gpu):
    optimizer = ts.fuse(PlainLamb(placed(gpu.device)), strict=True)
    found = train(optimizer)
    assert_ran_on(optimizer, "triton")
    plain_runs = [train(PlainLamb(placed("cpu", dtype))) for dtype in WIDE]
    assert_same(found, *plain_runs)


@pytest.mark.parametrize("name", ["AdamW", "NAdam", "RAdam"])
def test_a_fused_torch_optimizer(gpu, host_counters, name):
    """In the foreach form, which torch chooses by itself only on a GPU."""
    kind = getattr(torch.optim, name)
    optimizer = ts.fuse(kind(placed(gpu.device), foreach=True), strict=True)
    found = train(optimizer)
    assert_ran_on(optimizer, "triton")
    assert not any(outcome.program.results for outcome in stepper_of(optimizer).outcomes())
    plain_runs = [train(kind(placed("cpu", dtype), foreach=True)) for dtype in WIDE]
    assert_same(found, *plain_runs)


def test_a_threshold_is_rounded_to_16_bits_as_in_torch(gpu):
    threshold = torch.tensor(0.1, dtype=torch.bfloat16, device=gpu.device)
    graph = Graph("cuda")
    above = graph.tensor("param", torch.bfloat16) > graph.number("threshold")
    graph.declare("above", torch.bool)
    param = threshold * torch.tensor([0.5, 1, 2], dtype=torch.bfloat16, device=gpu.device)
    columns = {"param": [param], "above": [torch.zeros_like(param, dtype=torch.bool)]}
    TRITON.run(Job(graph.finish({"above": above.node}), columns, {"threshold": 0.1}))
    assert columns["above"][0].tolist() == (param > 0.1).tolist() == [False, False, True]


def test_parameters_on_the_cpu_and_on_every_gpu(gpu, hardware):
    last = f"cuda:{torch.cuda.device_count() - 1}"
    on_cpu = "cpu" if find_spec("llvmlite") else "foreach"
    for devices in ([last, "cpu", "cuda:0"], ["cuda:0", last, "cpu"]):  # The third is empty.
        optimizer = ts.optim.NAdam(placed(devices), clip_grad_norm=1.0)
        found = train(optimizer)
        backends = [on_cpu if device == "cpu" else "triton" for device in devices]
        assert [t.backend for t in ts.explain(optimizer).tensors] == backends
        assert_as_plain(found, "NAdam", before=lambda ps: torch.nn.utils.clip_grad_norm_(ps, 1.0))


def test_the_loop_clips_a_cpu_parameter_by_a_norm_on_another_device(gpu):
    """As for a sparse embedding that stays on the CPU beside a model on the GPU."""
    table = torch.zeros(3, 2)
    table.grad = torch.tensor([[0, 0], [3.0, 4.0], [0, 0]]).to_sparse(1)
    elsewhere = "cuda"
    if gpu.device != "cuda":  # That module needs transformers, which `make gpu` does not.
        elsewhere = pytest.importorskip("tests.move.models").ready("lazy")
    optimizer = ts.optim.SGD([table], lr=1.0, clip_grad_norm=1.0)
    optimizer.step(grad_norm=torch.tensor(10.0).to(elsewhere))
    assert_ran_on(optimizer, "loop")
    torch.testing.assert_close(table, torch.tensor([[0, 0], [-0.3, -0.4], [0, 0]]))


def test_a_pinned_lr_may_change_before_the_device_gets_there(gpu, hardware):
    param, lr = torch.zeros(5, device="cuda"), torch.tensor(0.0).pin_memory()
    param.grad = torch.ones_like(param)
    optimizer = ts.optim.SGD([param], lr=lr, foreach=True)
    optimizer.step()
    torch.cuda._sleep(200_000_000)
    for rate in (0.5, 0.25):
        lr.fill_(rate)
        optimizer.step()
    assert param.tolist() == [-0.75] * 5


@pytest.mark.parametrize(
    "make",
    [
        ts.optim.NAdam,
        ts.optim.Lamb,
        partial(ts.optim.NAdam, capturable=True, skip_nonfinite=True),
        partial(ts.optim.Lamb, capturable=True),
        partial(ts.optim.Lamb, foreach=True),
        ts.optim.Adafactor,
        ts.optim.Prodigy,
        partial(ts.optim.AdamW, state_dtype="bfloat16"),
        lambda params, **options: ts.fuse(PlainLamb(params), strict=True, **options),
        lambda params, **options: ts.fuse(torch.optim.AdamW(params), strict=True, **options),
    ],
)
def test_a_step_never_waits_for_the_device(gpu, hardware, make):
    model = torch.nn.ParameterList(placed("cuda"))
    optimizer = make(model.parameters(), clip_grad_norm=1.0)
    ts.EMA(model).attach(optimizer)
    train(optimizer)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for param in model:
            param.grad = torch.ones_like(param)
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_steps_queue_behind_the_current_stream(gpu, hardware):
    """The host runs far ahead, so a table that was reused too early would be read wrongly."""

    def run(streams, delay):
        params = placed("cuda")
        optimizer = ts.optim.NAdam(params)
        gradients = []
        for step in range(12):
            previous, stream = streams[(step - 1) // 3 % 2], streams[step // 3 % 2]
            stream.wait_stream(previous)
            with torch.cuda.stream(stream):
                delay()
                for param in params:
                    param.grad = param.sin() + step
                    gradients.append(param.grad)
                optimizer.param_groups[0]["lr"] = 0.01 * (step + 1)
                optimizer.step()
        torch.cuda.synchronize()
        return contents(optimizer)

    default = torch.cuda.current_stream()
    expected = run([default, default], torch.cuda.synchronize)
    found = run([torch.cuda.Stream(), default], lambda: torch.cuda._sleep(20_000_000))
    assert_identical(found, expected)


def test_a_tensor_of_more_than_two_billion_elements(gpu, hardware):
    size = 2**31 + 4099
    if torch.cuda.mem_get_info()[0] < 8 * size:
        pytest.skip("needs 16 GiB")
    param = torch.ones(size, dtype=torch.bfloat16, device="cuda")
    param.grad = torch.zeros_like(param)
    param.grad[-4100:] = 0.25
    optimizer = ts.optim.SGD([param], lr=2.0, clip_grad_norm=100.0)
    optimizer.step()
    assert_ran_on(optimizer, "triton")
    assert optimizer.grad_norm.item() == pytest.approx(4100**0.5 / 4)
    assert (param[-4100:] == 0.5).all() and param[:-4100].aminmax() == (1, 1)
