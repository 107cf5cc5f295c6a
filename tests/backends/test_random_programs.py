"""Random programs of exact operations: every back end gives what their definition gives."""

import random

import pytest
import torch

from tests.backends.targets import FLOATS, assert_same, draw
from tests.backends.test_operations import EXACT, LOGIC, UNARY
from truestep.program import CELL, ELEMENTS, SHARED, Builder, compute_dtype

ARITHMETIC = ["add", "sub", "mul", "neg", "abs", "floor", "rint", "maximum", "minimum"]
SIZES = [1030, 3, 17]


def random_program(seed):
    choose = random.Random(seed)
    builder = Builder()
    slot_axes = {"param": ELEMENTS, "b": ELEMENTS, "c": ELEMENTS}
    slot_axes |= {"cell": CELL, "shared": SHARED}
    loads = {
        name: builder.load(name, choose.choice(FLOATS), axes) for name, axes in slot_axes.items()
    }
    elements = [loads[name] for name in ("param", "b", "c")]
    scalars = [loads["cell"], loads["shared"], builder.argument("x"), builder.constant(0.5)]
    scalars.append(builder.node("numel", (), torch.float64))

    def combine(first, pool):
        dtype = choose.choice(FLOATS)
        a, b, c = (builder.convert(n, dtype) for n in (first, *choose.choices(pool, k=2)))
        if choose.random() < 0.7:
            op = choose.choice(ARITHMETIC)
            return builder.apply(op, *((a,) if op in UNARY else (a, b)))
        tests = [builder.apply(choose.choice(["lt", "le", "eq", "ne"]), x, c) for x in (a, b)]
        test = builder.apply(choose.choice(["and", "or", "xor"]), *tests)
        if choose.random() < 0.3:
            return builder.convert(builder.apply("not", test), dtype)
        return builder.apply("select", choose.choice([test, tests[1]]), a, b)

    for _ in range(10):
        elements.append(combine(choose.choice(elements[-3:]), elements + scalars[-4:]))
        if choose.random() < 0.2:
            scalars.append(builder.reduce(choose.choice(["max", "min"]), elements[-1]))
        scalars.append(combine(scalars[-1], scalars))
    stores = {"param": elements[-1], "b": choose.choice(elements), "cell": scalars[-1]}
    stores["c"] = choose.choice(elements + scalars)
    return builder.finish(stores, [builder.convert(choose.choice(scalars), torch.float64)])


def by_definition(program, row, x):
    values = []
    for op, inputs, dtype, attribute in program.nodes:
        given = [values[i] for i in inputs]
        if op in ("argument", "constant", "numel"):
            number = float.fromhex(attribute) if op == "constant" else len(row["param"])
            value = torch.tensor([x if op == "argument" else number], dtype=dtype)
        elif op in ("load", "cast", "round"):
            value = row[attribute] if op == "load" else given[0].to(attribute or dtype)
        else:
            others = {"select": torch.where, "max": torch.max, "min": torch.min}
            value = (EXACT | LOGIC | others)[op](*given)
        values.append(value.to(dtype).reshape(-1))
    stored = {
        name: values[i].to(compute_dtype(row[name].dtype)).to(row[name].dtype).expand_as(row[name])
        for name, i in program.stores
    }
    return row | stored, torch.cat([values[i] for i in program.results])


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 100))]
)
def test_a_random_program(target, seed):
    program = random_program(seed)
    columns = {"param": [torch.zeros(size) for size in SIZES]}
    for k, (name, dtype, axes, *_) in enumerate(program.slots):
        sizes = {ELEMENTS: SIZES, CELL: [1] * len(SIZES), SHARED: [1]}[axes]
        columns[name] = [draw(size, dtype, seed=10 * k + r) for r, size in enumerate(sizes)]
    after, results = target.apply(program, columns, {"x": -0.75})
    for r in range(len(SIZES)):
        row = {name: column[r % len(column)] for name, column in columns.items()}
        expected, result = by_definition(program, row, -0.75)
        # Adding 0 forgets the sign of a zero, which a maximum leaves open.
        assert_same(results[r] + 0.0, result + 0.0, "result")
        for name, value in expected.items():
            assert_same(after[name][r % len(after[name])] + 0.0, value + 0.0, name)
