"""The 8-bit format and the integer nodes behind it."""

import itertools
import struct

import pytest
import torch

from tests.backends.targets import TARGETS, assert_same, draw
from truestep.precision import Storage, decode, eager, encode, stored
from truestep.precision.transform import Held
from truestep.program import OPERATIONS, Builder

ON_TARGETS = pytest.mark.parametrize("target", TARGETS, ids=lambda t: f"{t.backend}-{t.device}")
KINDS = pytest.mark.parametrize("signed", [True, False], ids=["signed", "non-negative"])


def values(count, signed, decades=4, seed=0):
    """Stretches of 97 elements, each with a scale of its own."""
    scales = 10 ** (decades * draw(count // 97 + 1, seed=seed + 1).sigmoid())
    drawn = draw(count, seed=seed) * scales.repeat_interleave(97)[:count] * 1e-6
    return drawn if signed else drawn**2


def as_float(bits):
    return struct.unpack("<f", struct.pack("<I", bits))[0]


def documented(code, scale, signed):
    """The formulas of docs/format.md."""
    if signed:
        root = code * as_float(scale << 16)
        return float("nan") if code == -128 else root**3 * abs(root)
    if code in (0, 255):
        return float("nan") if code else 0.0
    return as_float((scale >> 4 << 20) - ((254 - code) << (13 + (scale & 15))))


def recoding(signed, with_stream=True):
    """The program that adds `change` to an encoded state."""
    builder = Builder()
    old, change = (builder.load(name, torch.float32) for name in ("state", "param"))
    program = builder.finish({"state": builder.apply("add", old, change)})
    held = Held("state", torch.int8 if signed else torch.uint8, "codes", "scales")
    return stored(program, Storage((held,), stream="stream" * with_stream, dithers=True))


@KINDS
def test_the_documented_formulas_give_the_values(signed):
    given = values(1000, signed)
    given[[3, 70, 71]] = torch.tensor([0.0, float("inf"), float("nan")])
    codes, scales = encode(given, signed)
    pairs = zip(codes.tolist(), scales.repeat_interleave(64).tolist())
    expected = torch.tensor([documented(code, scale, signed) for code, scale in pairs])
    assert_same(decode(codes, scales), expected)
    assert expected[3] == 0 and expected.isnan().nonzero().flatten().tolist() == [70, 71]
    errors = (expected / given - 1).abs()
    assert errors[errors.isfinite()].median() < 0.02


@KINDS
@pytest.mark.parametrize("size", [1e-44, 1e-37, 1e-12, 1.0, 1e30, 1e38])
def test_any_size_of_value_is_kept(signed, size):
    given = torch.linspace(0.5, 1, 64) * size
    assert ((decode(*encode(given, signed)) - given).abs() <= 0.03 * size + 1e-41).all()


def test_a_second_moment_is_never_rounded_to_zero():
    given = torch.logspace(-30, 5, 64)
    found = decode(*encode(given, signed=False))
    assert (found >= 0.93 * given).all() and (found[-8:] <= 1.07 * given[-8:]).all()


@KINDS
def test_a_value_that_does_not_change_keeps_its_code(signed):
    codes, scales = encode(values(20_000, signed), signed)
    before = decode(codes, scales)
    tensors = {"codes": codes, "scales": scales, "stream": torch.tensor(2**40 + 5)}
    for _ in range(3):
        tensors = eager.run(recoding(signed), tensors | {"param": before * 0}, before)
    kept = decode(tensors["codes"], tensors["scales"]) == before
    assert kept.float().mean() > 0.99  # A block whose largest value was rounded down gets finer.


@KINDS
def test_changes_far_below_one_code_add_up(signed):
    start = decode(*encode(values(4096, signed, decades=0).abs() + 1e-7 ** (2 - signed), signed))
    tensors = dict(zip(("codes", "scales"), encode(start, signed)), stream=torch.tensor(12345))
    for _ in range(100):
        tensors = eager.run(recoding(signed), tensors | {"param": -0.002 * start}, start)
    ratios = decode(tensors["codes"], tensors["scales"]) / start
    assert abs(ratios.mean() - 0.8) < 0.005 and ratios.std() < 0.04


@ON_TARGETS
@KINDS
def test_every_back_end_encodes_as_plain_torch_does(target, signed):
    shapes = [(3, 67), (64,), (1,), (0,), (70, 5)] + [(2, 33000)] * (target.backend != "triton")
    changes = [values(torch.Size(s).numel(), signed, seed=7).view(s) for s in shapes]
    changes[0][1, 5], changes[0][2, 66] = float("inf"), float("nan")
    changes[4] = changes[4].t().contiguous().t()
    pairs = [
        encode(values(change.numel(), signed).view(change.shape), signed) for change in changes
    ]
    tensors = dict(zip(("codes", "scales"), map(list, zip(*pairs))), param=changes)
    tensors["stream"] = [torch.tensor(2**52 - 77 * row) for row in range(len(shapes))]
    after, _ = target.apply(recoding(signed), tensors)
    for row, change in enumerate(changes):
        given = {name: column[row] for name, column in tensors.items()}
        expected = eager.run(recoding(signed), given, change)
        assert_same(after["scales"][row], expected["scales"])
        assert after["stream"][row] == given["stream"] + 1
        apart = (after["codes"][row].int() - expected["codes"].int()).abs()
        # torch's square root is not correctly rounded on every processor.
        assert (apart <= signed).all() and apart.sum() <= change.numel() // 2000


def wrapped(number):
    return (number + 2**31) % 2**32 - 2**31


INTEGERS = {
    "iadd": lambda a, b: a + b,
    "isub": lambda a, b: a - b,
    "imul": lambda a, b: a * b,
    "iand": lambda a, b: a & b,
    "ior": lambda a, b: a | b,
    "ixor": lambda a, b: a ^ b,
    "shl": lambda a, b: a << (b & 31),
    "shr": lambda a, b: a % 2**32 >> (b & 31),
    "sar": lambda a, b: a >> (b & 31),
    "imax": max,
    "imin": min,
    "ilt": lambda a, b: a < b,
    "ieq": lambda a, b: a == b,
}


@ON_TARGETS
def test_integer_operations_are_pythons_in_32_bits(target):
    assert INTEGERS.keys() == {name for name, each in OPERATIONS.items() if each.integer}
    builder = Builder()
    a, b = (
        builder.node("cast", (builder.load(name, torch.float64),), torch.int32)
        for name in ("param", "other")
    )
    count = builder.apply("iand", b, builder.constant(31, torch.int32))
    stores = {}
    for op in INTEGERS:
        builder.declare(op, torch.float64)
        node = builder.apply(op, a, count if op in ("shl", "shr", "sar") else b)
        stores[op] = builder.convert(node, torch.float64)
    edges = [0, 1, -1, 31, 16, 0x12345678, -0x6789ABCD, 2**31 - 1, -(2**31)]
    pairs = list(itertools.product(edges, edges))
    first, second = torch.tensor(pairs, dtype=torch.float64).unbind(1)
    tensors = {op: [torch.zeros_like(first)] for op in INTEGERS}
    after, _ = target.apply(builder.finish(stores), tensors | {"param": [first], "other": [second]})
    for op, function in INTEGERS.items():
        assert after[op][0].tolist() == [wrapped(function(*pair)) for pair in pairs], op
