"""Every back end changes its tensors' elements, wherever they lie, and no byte beside them."""

import random
from functools import cache

import pytest
import torch

from tests.backends.targets import FLOATS, assert_same, draw
from truestep.engine import Engine, Job
from truestep.program import Builder, compute_dtype

GUARD = 64


@cache
def momentum(dtype, state_dtype=None):
    """Its second store needs the old value of its first, and its third that of no store at all."""
    state_dtype = state_dtype or dtype
    builder = Builder()
    param, grad, last = (builder.load(name, dtype) for name in ("param", "grad", "last"))
    velocity = builder.load("velocity", state_dtype)
    rate = builder.convert(builder.argument("rate"), compute_dtype(dtype))
    moved = builder.apply("sub", param, builder.apply("mul", rate, velocity))
    faster = builder.apply("add", velocity, builder.apply("sub", grad, last))
    return builder.finish({"velocity": faster, "param": moved, "last": grad})


def plain_momentum(param, grad, last, velocity, rate):
    wide = compute_dtype(param.dtype)
    moved = param.to(wide) - rate * velocity.to(wide)
    velocity.copy_(velocity.to(wide) + (grad.to(wide) - last.to(wide)))
    param.copy_(moved)
    last.copy_(grad)


NAMES = ("param", "grad", "last", "velocity")


def check(target, rows, dtype=torch.float32, state_dtype=None, engine=None, rate=0.37):
    """Each row gives, for each slot, a buffer's length and a function that takes a view of it."""
    dtypes = [dtype, dtype, dtype, state_dtype or dtype]
    plain = [
        [draw(length, d, seed=4 * r + k) for k, ((length, _), d) in enumerate(zip(row, dtypes))]
        for r, row in enumerate(rows)
    ]
    tried = [[target.put(buffer) for buffer in buffers] for buffers in plain]

    def views(memory):
        return [
            [view(b) for b, (_, view) in zip(buffers, row)] for buffers, row in zip(memory, rows)
        ]

    columns = dict(zip(NAMES, map(list, zip(*views(tried)))))
    target.run(Job(momentum(dtype, state_dtype), columns, {"rate": rate}), engine=engine)
    for r, (row, found, expected) in enumerate(zip(views(plain), tried, plain)):
        plain_momentum(*row, rate)
        for name, left, right in zip(NAMES, found, expected):
            assert_same(left, right, f"row {r}, {name}")


def run_of(size, offset=0):
    return size + offset + 2 * GUARD, lambda buffer: buffer[GUARD + offset :][:size]


def laid_out(shape, order, steps=None, offset=0):
    """A tensor whose dimensions lie in memory in `order`, each with a step between elements."""
    strides, reach = [0] * len(shape), 1
    for d in reversed(order):
        strides[d] = reach * (steps[d] if steps else 1)
        reach = strides[d] * shape[d]
    return reach + offset + 2 * GUARD, lambda b: b.as_strided(shape, strides, GUARD + offset)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_lengths_around_vectors_blocks_and_chunks(target, dtype):
    sizes = [0, 1, 15, 16, 17, 0, 0, 1023, 1024, 1025, 4095, 4096, 4097, 0]
    check(target, [[run_of(size)] * 4 for size in sizes], dtype)


def test_lengths_around_the_largest_units_of_work(target):
    # The interpreter is slow, and the test above has passed Triton's largest unit.
    sizes = [3 * 4096 + 1] if target == ("triton", "cpu") else [65535, 65536, 65537, 2**17 + 1]
    check(target, [[run_of(size)] * 4 for size in sizes])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_each_slot_may_be_unaligned(target, dtype):
    rows = [[run_of(1030, offset=(k == odd) * (1 + odd % 3)) for k in range(4)] for odd in range(4)]
    check(target, rows, dtype)


def test_slots_of_different_widths(target):
    check(target, [[run_of(size)] * 4 for size in (5, 2051)], torch.bfloat16, torch.float32)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_strides_never_matter(target, dtype):
    dense, transposed = laid_out((33, 47), (0, 1)), laid_out((33, 47), (1, 0))
    gapped = laid_out((33, 47), (0, 1), steps=(1, 2))
    first, last = laid_out((3, 4, 5, 6), (0, 1, 2, 3)), laid_out((3, 4, 5, 6), (0, 2, 3, 1))
    expanded = (47, lambda buffer: buffer.expand(33, 47))
    rows = [
        [dense, transposed, dense, dense],
        [dense] * 4,
        [gapped, dense, transposed, gapped],
        [transposed] * 4,
        [last, last, first, first],
        [dense, expanded, dense, dense],
    ]
    check(target, rows, dtype)


@pytest.mark.parametrize("seed", range(3))
def test_random_layouts(target, seed):
    choose = random.Random(seed)

    def row():
        shape = [choose.randint(1, 7) for _ in range(choose.randint(0, 4))]
        orders = [choose.sample(range(len(shape)), len(shape)) for _ in NAMES]
        return [
            laid_out(shape, order, [choose.randint(1, 2) for _ in shape], choose.randint(0, 3))
            for order in orders
        ]

    check(target, [row() for _ in range(6)])


def test_a_plan_follows_new_addresses_and_arguments(target):
    engine = Engine()
    for offset, rate in [(0, 0.5), (1, 0.5), (0, 0.25)]:
        check(target, [[run_of(1030, offset)] * 4, [run_of(7)] * 4], engine=engine, rate=rate)


def test_jobs_keep_their_own_arguments(target):
    rows = [[draw(9, seed=4 * r + k) for k in range(4)] for r in range(3)]
    tried = [[target.put(tensor) for tensor in row] for row in rows]
    rates = [0.5, 0.125, 3.0]
    program = momentum(torch.float32)
    target.run(
        *(
            Job(program, {n: [t] for n, t in zip(NAMES, row)}, {"rate": r})
            for row, r in zip(tried, rates)
        )
    )
    for row, found, rate in zip(rows, tried, rates):
        plain_momentum(*row, rate)
        assert_same(found[0], row[0])


def test_complex_tensors_are_pairs(target):
    pairs = [draw((37, 2), seed=k) for k in range(4)]
    columns = {name: [torch.view_as_complex(pair)] for name, pair in zip(NAMES, pairs)}
    after, _ = target.apply(momentum(torch.float32), columns, {"rate": 0.37})
    plain_momentum(*pairs, 0.37)
    for name, pair in zip(NAMES, pairs):
        assert_same(torch.view_as_real(after[name][0]), pair, name)


def test_only_empty_tensors(target):
    check(target, [[run_of(0)] * 4] * 2)
