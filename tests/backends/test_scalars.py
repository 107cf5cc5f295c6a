"""Reductions, cells, results, skipping, noise and pieces on every back end."""

import math
from functools import cache

import pytest
import torch

from tests.backends.targets import FLOATS, assert_same, draw
from truestep.engine import Job, Pieces
from truestep.precision import noise
from truestep.precision.terms import Term
from truestep.program import (
    CELL,
    REDUCTIONS,
    SHARED,
    Builder,
    compute_dtype,
    schedule,
)

EXPECTED = {
    "sum": math.fsum,
    "sum_squares": lambda values: math.fsum(x * x for x in values),
    "max": lambda values: max(values, default=-math.inf),
    "min": lambda values: min(values, default=math.inf),
}


@cache
def reductions(dtype):
    builder = Builder()
    param = builder.load("param", dtype)
    return builder.finish({}, [builder.reduce(op, param) for op in EXPECTED])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_reductions_keep_to_their_tensor_and_sum_in_float64(target, dtype):
    assert EXPECTED.keys() == REDUCTIONS.keys()
    sizes = [1, 0, 17, 1024, 4097, 5000 if target == ("triton", "cpu") else 200_001]
    # All of one sign, so that a lane which starts from zero shows in a maximum or a minimum.
    tensors = [(draw(size, dtype, seed=size).abs() + 1) * (-1) ** size for size in sizes]
    _, results = target.apply(reductions(dtype), {"param": tensors})
    expected = [[fold(tensor.tolist()) for fold in EXPECTED.values()] for tensor in tensors]
    expected = torch.tensor(expected, dtype=torch.float64)
    torch.testing.assert_close(results, expected, rtol=1e-13, atol=0)


def test_reductions_hand_on_what_is_not_finite(target):
    tensors = []
    for special, place in [(math.nan, 0), (math.nan, 1029), (math.inf, 5), (-math.inf, 1027)]:
        tensors.append(draw(1030))
        tensors[-1][place] = special
    tensors += [torch.full((3,), value) for value in (math.nan, 3e38, 1e-44, -math.inf)]
    _, results = target.apply(reductions(torch.float32), {"param": tensors})
    expected = [
        torch.stack([x.sum(), x.square().sum(), x.max(), x.min()])
        for x in map(torch.Tensor.double, tensors)
    ]
    torch.testing.assert_close(results, torch.stack(expected), rtol=1e-13, atol=0, equal_nan=True)


def test_a_kernel_reduces_in_one_order_wherever_the_tensor_lies(target):
    if not target.generated:
        pytest.skip("torch chooses the order")
    values = draw(5003, torch.float64)
    tensors = [target.put(torch.zeros(2 * 5003 + 1, dtype=torch.float64)) for _ in range(3)]
    tensors = [tensors[0][:5003], tensors[1][1:5004], tensors[2][1::2]]
    for tensor in tensors:
        tensor.copy_(values)
    together = target.run(Job(reductions(torch.float64), {"param": tensors})).results(0)
    alone = target.run(Job(reductions(torch.float64), {"param": tensors[:1]})).results(0)
    assert_same(together, alone.expand(3, -1))


@cache
def standardise(dtype, skips=False):
    """Three passes, a counter, a cell made of a reduction, a shared number and results."""
    builder = Builder()
    apply, wide = builder.apply, compute_dtype(dtype)
    param, state = builder.load("param", dtype), builder.load("state", wide)
    step = builder.convert(builder.load("step", torch.float32, CELL), torch.float64)
    step = apply("add", step, builder.constant(1))
    rate = builder.convert(builder.load("rate", torch.float32, SHARED), torch.float64)
    builder.declare("peak", torch.float64, CELL)
    state = apply("add", state, param)
    mean = apply("div", builder.reduce("sum", state), builder.node("numel", (), torch.float64))
    centred = apply("sub", state, builder.convert(mean, wide))
    peak = builder.reduce("max", apply("abs", centred))
    factor = apply("div", apply("mul", rate, apply("pow", builder.argument("decay"), step)), peak)
    param = apply("sub", param, apply("mul", centred, builder.convert(factor, wide)))
    skip = apply("lt", builder.constant(2.5), step) if skips else None
    stores = {"param": param, "state": state, "step": step, "peak": peak}
    return builder.finish(stores, [] if skips else [mean, step], skip)


def plain_standardise(param, state, step, peak, rate, decay):
    step += 1
    state += param
    mean = state.double().sum() / state.numel()
    centred = state - mean.to(state.dtype)
    peak.copy_(centred.abs().max())
    factor = rate.double() * decay ** step.item() / peak
    param.copy_(param.to(state.dtype) - centred * factor.to(state.dtype))
    return [mean.item(), step.item()]


def standardise_columns(sizes, dtype=torch.float32):
    return {
        "param": [draw(size, dtype, seed=k) * (k + 1) for k, size in enumerate(sizes)],
        "state": [draw(size, compute_dtype(dtype), seed=100 + k) for k, size in enumerate(sizes)],
        "step": [torch.tensor(float(k % 4)) for k in range(len(sizes))],
        "peak": [torch.tensor(-1.0, dtype=torch.float64) for _ in sizes],
        "rate": [torch.tensor(0.3)],
    }


def assert_standardised(after, columns, rows):
    """Steps `rows` of `columns` in plain torch, and compares all rows. Returns the results."""
    names = ("param", "state", "step", "peak")
    results = [
        plain_standardise(*(columns[name][row] for name in names), columns["rate"][0], 0.9)
        for row in rows
    ]
    for name, column in columns.items():
        for found, expected in zip(after[name], column):
            tolerance = max(torch.finfo(expected.dtype).eps, 1e-13)
            torch.testing.assert_close(found.cpu(), expected, rtol=tolerance, atol=tolerance)
    return torch.tensor(results, dtype=torch.float64)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_passes_cells_and_results(target, dtype):
    assert len(schedule(standardise(dtype)).passes) == 3
    columns = standardise_columns([5, 1100, 33], dtype)
    after, results = target.apply(standardise(dtype), columns, {"decay": 0.9})
    expected = assert_standardised(after, columns, range(3))
    torch.testing.assert_close(results, expected, rtol=1e-12, atol=0)


def test_a_skipped_tensor_and_its_cells_stand_still(target):
    columns = standardise_columns([5, 6, 1100, 8, 9])
    after, _ = target.apply(standardise(torch.float32, skips=True), columns, {"decay": 0.9})
    assert_standardised(after, columns, [0, 1, 4])


def test_cells_may_stay_on_the_host(target):
    columns = standardise_columns([5, 1100, 33])
    there = {
        name: [target.put(t) if name in ("param", "state") else t.clone() for t in column]
        for name, column in columns.items()
    }
    target.run(Job(standardise(torch.float32), there, {"decay": 0.9}))
    assert_standardised(there, columns, range(3))


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int64, torch.int32], ids=str)
def test_counters_of_every_dtype_advance_once(target, dtype):
    builder = Builder()
    count = builder.load("count", dtype, CELL)
    program = builder.finish(
        {"count": builder.apply("add", count, builder.constant(1, compute_dtype(dtype)))}
    )
    counts = target.put(torch.arange(140).to(dtype))
    params = list(target.put(torch.zeros(70, 1)))
    target.run(Job(program, {"param": params, "count": list(counts[::2])}))
    assert_same(counts, (torch.arange(140) + (torch.arange(140) % 2 == 0)).to(dtype))


@cache
def noisy():
    builder = Builder()
    builder.declare("param", torch.float32)
    bits = noise.dither(Term(builder, builder.argument("seed")), 0)
    return builder.finish({"param": ((bits >> 8).to(torch.float32) * 2.0**-24).node})


def plain_noise(seed, places):
    key = (seed >> 32 ^ seed >> 48) * 0x21F0AAAD % 2**32
    key = (key ^ key >> 15) * 0x735A2D97 % 2**32
    starts = ((at * 0x21F0AAAD + (key ^ key >> 15)) ** 2 for at in places)
    return torch.tensor([((start + seed * 0x9E3779B9) % 2**32 >> 8) / 2**24 for start in starts])


@pytest.mark.parametrize("seed", [0, 12345, 2**53 - 1])
def test_noise_depends_on_the_seed_and_the_place_alone(target, seed):
    starts = (0, 7, 2**32 - 3)
    tensors = [torch.zeros(4100), torch.zeros(5, 3).t(), torch.zeros(20)]
    pieces = Pieces(starts, (2**40,) * 3)
    after, _ = target.apply(noisy(), {"param": tensors}, {"seed": float(seed)}, pieces=pieces)
    for found, start in zip(after["param"], starts):
        in_memory = found.as_strided((found.numel(),), (1,))
        assert_same(in_memory, plain_noise(seed, range(start, start + found.numel())))


def test_pieces_with_combined_reductions_step_as_the_whole(target):
    sizes, cuts = [40, 1100, 9], [13, 1100, 0]
    whole = standardise_columns(sizes)
    rests = [(p + s)[cut:].double() for p, s, cut in zip(whole["param"], whole["state"], cuts)]
    means = [(p + s).double().mean().float() for p, s in zip(whole["param"], whole["state"])]
    calls = []

    def combine(totals, ops):
        """Takes the part of a rank that holds the rest of each tensor."""
        calls.append(list(ops))
        assert totals.shape == (3, 1) and totals.is_contiguous()
        for total, rest, mean in zip(totals, rests, means):
            if ops[0] == "sum":
                total += rest.sum().item()
            elif len(rest):
                total.clamp_(min=(rest.float() - mean).abs().max().item())

    def cut(columns):
        return columns | {
            name: [tensor[:at] for tensor, at in zip(columns[name], cuts)]
            for name in ("param", "state")
        }

    pieces = Pieces((0, 0, 0), tuple(sizes), combine)
    after, _ = target.apply(standardise(torch.float32), cut(whole), {"decay": 0.9}, pieces=pieces)
    assert calls == [["sum"], ["max"]]
    for row in range(3):
        row_of = (whole[name][row] for name in ("param", "state", "step", "peak"))
        plain_standardise(*row_of, whole["rate"][0], 0.9)
    assert_standardised(after, cut(whole), [])
