import gc
import math
import os
import threading
from pathlib import Path

import pytest
import torch

import truestep as ts
from tests.sameness import (
    assert_identical,
    assert_ran_on,
    contents,
    parameters,
    set_gradients,
    train,
)
from truestep.backends.cpu.launch import compile_program

GUARD = 24
SPECIAL = [math.nan, math.inf, -math.inf, 1e-40, -1e-45, 0.0, -0.0, 3e38]


@pytest.mark.parametrize("stride", [1, 3])
@pytest.mark.parametrize("name", ["AdamW", "NAdam", "SGD", "Adamax", "Rprop"])
def test_every_length_to_130_between_guards_with_special_values(name, stride):
    lengths = range(131)
    bases = parameters(shapes=[(2 * GUARD + n * stride,) for n in lengths])
    before = [base.clone() for base in bases]
    places = [slice(GUARD - n % 5, GUARD - n % 5 + n * stride, stride) for n in lengths]
    params = [base[place] for base, place in zip(bases, places)]
    for index, param in enumerate(params[1::2]):
        param[index % len(param)] = SPECIAL[index % len(SPECIAL)]
    twins = [param.clone() for param in params]
    optimizers = getattr(ts.optim, name)(params), getattr(torch.optim, name)(twins, foreach=False)
    for step in range(2):
        for each, optimizer in zip((params, twins), optimizers):
            set_gradients(each, step)
            for index, param in enumerate(each[1:]):
                param.grad[-1] = SPECIAL[(index + step) % len(SPECIAL)]
            optimizer.step()
    assert_ran_on(optimizers[0], "cpu")
    torch.testing.assert_close(*map(contents, optimizers), rtol=1e-6, atol=1e-9, equal_nan=True)
    for base, old, place in zip(bases, before, places):
        base[place] = old[place]
        assert torch.equal(base, old)


def usage():
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    counts = len(os.listdir("/proc/self/task")), threading.active_count()
    return pages * os.sysconf("SC_PAGE_SIZE"), (*counts, compile_program.cache_info().misses)


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="reads /proc")
@pytest.mark.parametrize("fused", [False, True], ids=["built-in", "fused"])
@pytest.mark.parametrize(
    "steps", [500, pytest.param(100_000, marks=[pytest.mark.slow, pytest.mark.timeout(1800)])]
)
def test_a_long_run_grows_in_neither_memory_nor_code_nor_threads(steps, fused):
    model = torch.nn.ParameterList(parameters(shapes=[(70_000,), (5, 7), (5, 7)]))
    if fused:
        optimizer = ts.fuse(torch.optim.AdamW(model.parameters()), True, clip_grad_norm=1.0)
    else:
        optimizer = ts.optim.Lamb(model.parameters(), clip_grad_norm=1.0)
    ts.EMA(model, warmup=10).attach(optimizer)
    set_gradients(list(model), 0)
    for step in range(-200, steps):
        if step == 0:
            memory, counts = usage()
        optimizer.param_groups[0]["lr"] = 1e-4 * (2 + math.cos(step))
        for param in model:
            param.grad = -param.grad
        optimizer.step()
    assert_ran_on(optimizer, "cpu")
    later, later_counts = usage()
    assert later - memory < 8e6 and later_counts == counts


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_data_loader_workers_fork_between_steps():
    shapes = [(300, 400), (9,)]
    optimizer = ts.optim.Lamb(parameters(shapes=shapes))
    loader = torch.utils.data.DataLoader(
        range(2), num_workers=2, multiprocessing_context="fork", timeout=60
    )
    for epoch in range(2):
        for batch in loader:
            train(optimizer, 1, first=2 * epoch + batch.item())
    assert_identical(
        contents(optimizer), contents(train(ts.optim.Lamb(parameters(shapes=shapes)), 4))
    )


@pytest.mark.slow
def test_a_tensor_of_more_than_2_to_the_31_elements_is_updated_to_its_end():
    param = torch.zeros(2**31 + 37, dtype=torch.bfloat16)
    param.grad = torch.ones_like(param)
    param.grad[-1] = 3
    optimizer = ts.optim.SGD([param], lr=0.5, clip_grad_norm=math.inf)
    optimizer.step()
    assert_ran_on(optimizer, "cpu")
    assert param[-1] == -1.5 and param[:-1].min() == param[:-1].max() == -0.5
    assert optimizer.grad_norm == torch.tensor(math.sqrt(2**31 + 36 + 9))
