"""Every operation, conversion and constant on every back end, against torch and numpy."""

import math
from fractions import Fraction
from functools import cache
from importlib.metadata import version

import numpy as np
import pytest
import torch
from packaging.version import Version

from tests.backends.targets import FLOATS, assert_same, draw
from truestep.program import CELL, ELEMENTS, OPERATIONS, Builder

WIDE = [torch.float32, torch.float64]


def in_numpy(function):
    """torch's own square root is not correctly rounded on every CPU."""

    def call(*tensors):
        with np.errstate(all="ignore"):
            return torch.from_numpy(function(*(tensor.numpy() for tensor in tensors)))

    return call


EXACT = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": in_numpy(np.divide),
    "neg": lambda a: -a,
    "abs": lambda a: a.abs(),
    "sqrt": in_numpy(np.sqrt),
    "floor": in_numpy(np.floor),
    "ceil": in_numpy(np.ceil),
    "trunc": in_numpy(np.trunc),
    "rint": in_numpy(np.rint),
    "copysign": in_numpy(np.copysign),
    "fmod": in_numpy(np.fmod),
    "maximum": in_numpy(np.maximum),
    "minimum": in_numpy(np.minimum),
    "lt": lambda a, b: a < b,
    "le": lambda a, b: a <= b,
    "eq": lambda a, b: a == b,
    "ne": lambda a, b: a != b,
}
UNARY = {"neg", "abs", "sqrt", "floor", "ceil", "trunc", "rint"}
LIBRARY = {
    name: 2 if name in ("pow", "atan2") else 1
    for name in "pow atan2 exp expm1 log log1p log2 log10 sin cos tanh atan erf".split()  # noqa: SIM905
}
LOGIC = {
    "and": lambda a, b: a & b,
    "or": lambda a, b: a | b,
    "xor": lambda a, b: a ^ b,
    "not": lambda a: ~a,
}


def test_every_operation_has_a_test_here():
    floating = {name for name, operation in OPERATIONS.items() if not operation.integer}
    assert {*EXACT, *LIBRARY, *LOGIC, "select", "fma", "chop"} == floating


def edges(dtype):
    info = torch.finfo(dtype)
    sizes = [0.0, info.tiny / 8, info.tiny, 0.5, 1.0, 1.5, 2.5, 3.0, info.max, math.inf]
    return torch.tensor([*sizes, *(-size for size in sizes), math.nan], dtype=dtype)


def operands(dtype):
    """Each edge case with each, on both sides of a whole block of ordinary numbers."""
    pairs = torch.cartesian_prod(edges(dtype), edges(dtype))
    return [torch.cat([pairs[:, k], draw(700, dtype, seed=k) * 3, pairs[:, k]]) for k in range(2)]


@cache
def table_of(dtype, arities, axes=ELEMENTS):
    """One program that stores each operation's value in a slot of its name."""
    builder = Builder()
    inputs = [builder.load(name, dtype, axes) for name in ("a", "b")]
    stores = {}
    for op, arity in arities:
        builder.declare(op, torch.bool if OPERATIONS[op].predicate else dtype, axes)
        stores[op] = builder.apply(op, *inputs[:arity])
    return builder.finish(stores)


def evaluate(target, program, **inputs):
    like = next(iter(inputs.values()))
    columns = {slot.name: [torch.zeros_like(like, dtype=slot.dtype)] for slot in program.slots}
    columns |= {name: [tensor] for name, tensor in inputs.items()} | {"param": [like]}
    after, _ = target.apply(program, columns)
    return {name: column[0] for name, column in after.items()}


def assert_within(found, expected, ulps, what):
    info = torch.finfo(found.dtype)
    torch.testing.assert_close(
        found,
        expected.to(found.dtype),
        rtol=ulps * info.eps,
        atol=ulps * info.eps * info.tiny,
        equal_nan=True,
        msg=lambda message: f"{what}: {message}",
    )


@pytest.mark.parametrize("dtype", WIDE, ids=str)
def test_exact_operations(target, dtype):
    a, b = operands(dtype)
    arities = tuple((op, 1 if op in UNARY else 2) for op in EXACT)
    found = evaluate(target, table_of(dtype, arities), a=a, b=b)
    for op, arity in arities:
        value, expected = found[op], EXACT[op](*(a, b)[:arity])
        if op == "sqrt" and not target.generated:
            assert_within(value, expected, 1, op)
        elif op in ("maximum", "minimum"):
            assert_same(value + 0.0, expected + 0.0, op)  # Either zero will do.
        elif op == "fmod":
            # torch's vectorised fmod gives NaN where the quotient overflows.
            kept = (a / b).isfinite() | (b == 0)
            assert_same(value[kept], expected[kept], op)
        else:
            assert_same(value, expected, op)


@pytest.mark.parametrize("dtype", WIDE, ids=str)
def test_library_functions(target, dtype):
    a, b = operands(dtype)
    found = evaluate(target, table_of(dtype, tuple(LIBRARY.items())), a=a, b=b)
    for op, arity in LIBRARY.items():
        assert_within(found[op], getattr(torch, op)(*(a.double(), b.double())[:arity]), 4, op)


def test_operations_on_cells(target):
    """Scalars take another way through a back end than elements do."""
    a, b = (column[430:470] for column in operands(torch.float64))
    arities = (("div", 2), ("sqrt", 1), ("pow", 2), ("maximum", 2), ("le", 2), ("floor", 1))
    program = table_of(torch.float64, arities, CELL)
    columns = {slot.name: [torch.zeros((), dtype=slot.dtype) for _ in a] for slot in program.slots}
    columns |= {"a": list(a), "b": list(b), "param": [torch.zeros(2) for _ in a]}
    after, _ = target.apply(program, columns)
    for op, arity in arities:
        expected = EXACT.get(op, torch.pow)(*(a, b)[:arity])
        assert_within(torch.stack(after[op]).double(), expected.double(), 2, op)


def test_logic_and_selection(target):
    builder = Builder()
    p, q = (builder.load(name, torch.bool) for name in "pq")
    a, b = (builder.load(name, torch.float32) for name in "ab")
    stores = {op: builder.apply(op, *((p,) if op == "not" else (p, q))) for op in LOGIC}
    for name in (*LOGIC, "truth"):
        builder.declare(name, torch.bool)
    for name in ("select", "chop", "number"):
        builder.declare(name, torch.float32)
    stores |= {"select": builder.apply("select", p, a, b), "chop": builder.apply("chop", a)}
    program = builder.finish(stores | {"truth": a, "number": p})
    a, b = operands(torch.float32)
    p, q = draw(len(a), seed=3) > 0, draw(len(a), seed=4) > 0
    found = evaluate(target, program, a=a, b=b, p=p, q=q)
    for op, function in LOGIC.items():
        assert_same(found[op], function(p) if op == "not" else function(p, q), op)
    assert_same(found["select"], torch.where(p, a, b))
    assert_same(found["truth"], a.bool())
    assert_same(found["number"], p.float())
    assert_same(found["chop"], (a.view(torch.int32) >> 16 << 16).view(torch.float32))


@pytest.mark.parametrize("dtype", WIDE, ids=str)
def test_only_fma_is_contracted(target, dtype):
    builder = Builder()
    a, b, c = (builder.load(name, dtype) for name in "abc")
    builder.declare("once", dtype)
    builder.declare("twice", dtype)
    twice = builder.apply("add", builder.apply("mul", a, b), c)
    program = builder.finish({"once": builder.apply("fma", a, b, c), "twice": twice})
    a, b = draw(1100, dtype, seed=1), draw(1100, dtype, seed=2)
    c = -(a * b)
    found = evaluate(target, program, a=a, b=b, c=c)
    assert not found["twice"].any()
    if target == ("triton", "cpu") and Version(version("triton")) < Version("3.9"):
        pytest.skip("this interpreter rounds an fma twice; test_compilation looks at the PTX")
    triples = zip(a.tolist(), b.tolist(), c.tolist())
    lost = [float(Fraction(x) * Fraction(y) + Fraction(z)) for x, y, z in triples]
    if target.generated:
        assert_same(found["once"], torch.tensor(lost, dtype=dtype))
    else:
        assert_same(found["once"], torch.addcmul(*map(target.put, (c, a, b))))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_narrow_dtypes_round_as_torch_does(target, dtype):
    builder = Builder()
    wide = builder.load("wide", torch.float32)
    builder.declare("stored", dtype)
    builder.declare("rounded", torch.float32)
    builder.declare("widened", torch.float32)
    stores = {"stored": wide, "rounded": builder.convert(wide, dtype)}
    program = builder.finish(stores | {"widened": builder.load("narrow", dtype)})
    bits = torch.arange(-(2**15), 2**15 - 1, 61, dtype=torch.int32)
    low, high = ((bits + k).to(torch.int16).view(dtype).float() for k in (0, 1))
    tie = low + (high - low) / 2
    nans = torch.tensor([0x7F800001, 0x7FFFFFFF, -1], dtype=torch.int32).view(torch.float32)
    ends = torch.tensor([65519.99, 65520.0, 2.0**-25, 1.0001 * 2.0**-25, 3.39e38, 3.4e38])
    wide = torch.cat(
        [nans, ends, edges(torch.float32), tie, tie.nextafter(low), tie.nextafter(high)]
    )
    found = evaluate(target, program, wide=wide, narrow=wide.to(dtype))
    assert_same(found["stored"], wide.to(dtype))
    assert_same(found["rounded"], wide.to(dtype).float())
    assert_same(found["widened"], wide.to(dtype).float())


def test_a_pass_on_bfloat16_alone_rounds_as_torch_does(target):
    builder = Builder()
    x, y = (builder.load(name, torch.bfloat16) for name in "xy")
    builder.declare("total", torch.bfloat16)
    program = builder.finish({"total": builder.apply("add", x, y)})
    bits = torch.cat([torch.arange(-(2**15), 2**15, 61), torch.tensor([0x7FFF, -1, 0x7F7F, -129])])
    x = bits.flip(0).to(torch.int16).view(torch.bfloat16).repeat(3)
    # At half the spacing of x, and just to either side of that.
    half = torch.ldexp(torch.ones(len(x)), torch.frexp(x.float())[1] - 9) * x.sign()
    y = (half * torch.tensor([1, 0.99, 1.01]).repeat_interleave(len(bits))).bfloat16()
    assert_same(evaluate(target, program, x=x, y=y)["total"], x + y)


def test_casts_between_all_dtypes(target):
    builder = Builder()
    source = builder.load("source", torch.float64)
    dtypes = [*FLOATS, torch.int64, torch.int32]
    for dtype in dtypes:
        builder.declare(f"to {dtype}", dtype)
    builder.declare("sum", torch.float64)
    integers = builder.apply("add", builder.load("i", torch.int64), builder.load("j", torch.int32))
    program = builder.finish({f"to {dtype}": source for dtype in dtypes} | {"sum": integers})
    source = draw(1030, torch.float64) * 1000
    i, j = source.long() + 2**52, source.int() * 7
    found = evaluate(target, program, source=source, i=i, j=j)
    for dtype in dtypes:
        through = source.float() if dtype.itemsize == 2 else source
        assert_same(found[f"to {dtype}"], through.to(dtype), dtype)
    assert_same(found["sum"], (i + j).double())


@pytest.mark.parametrize("dtype", WIDE, ids=str)
def test_constants_and_arguments_keep_every_bit(target, dtype):
    numbers = [0.1, -0.0, 0.0, 1e-42, 5e-324, 1e39, -math.inf, math.nan, 2.0**53 - 1]
    builder = Builder()
    stores = {}
    for k, number in enumerate(numbers):
        stores[f"constant {k}"] = builder.constant(number, dtype)
        stores[f"argument {k}"] = builder.argument(f"x{k}")
    for name in stores:
        builder.declare(name, dtype)
    columns = {name: [torch.ones(1030, dtype=dtype)] for name in ("param", *stores)}
    arguments = {f"x{k}": number for k, number in enumerate(numbers)}
    after, _ = target.apply(builder.finish(stores), columns, arguments)
    for k, number in enumerate(numbers):
        expected = torch.full((1030,), number, dtype=torch.float64).to(dtype)
        assert_same(after[f"constant {k}"][0], expected, f"constant {number}")
        assert_same(after[f"argument {k}"][0], expected, f"argument {number}")
