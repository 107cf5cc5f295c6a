"""Programs with axes and folds give what their definition gives, on every back end.

All numbers are small integers, so that a sum is exact in any order and results can be equal.
"""

import math
import random

import pytest
import torch

from tests.backends.targets import INTERPRETED, TRITON, Target, assert_same, draw
from truestep.engine import Engine, Job, Refused
from truestep.program import CELL, ELEMENTS, SHARED, Axes, Builder, cut, verify
from truestep.program.verify import InvalidProgram

F32, F64 = torch.float32, torch.float64
OPS = {"add": torch.add, "sub": torch.sub, "mul": torch.mul, "maximum": torch.maximum}
OTHERS = {"cast": torch.clone, "floor": torch.floor, "rint": torch.round, "lt": torch.lt}
TOTALS = {"sum": torch.sum, "sum_squares": torch.sum, "max": torch.amax, "min": torch.amin}
SHAPES = {2: [(3, 37), (19, 1), (1, 5), (3, 37)], 3: [(2, 5, 18), (4, 1, 3), (3, 2, 1)]}


def total(out, op, *what):
    """Plain torch takes a sum of squares as a norm squared, which may miss float64's last bit."""
    found = out.reduce(op, *what)
    return out.apply("rint", found) if op.startswith("sum") else found


def random_program(seed, ndim):
    choose, out = random.Random(seed), Builder()
    rows, columns = Axes.without([-1], ndim), Axes.without([-2], ndim)
    leading, sampled = Axes.without(range(1, ndim), ndim), Axes.sampled(choose.choice([2, 7]))
    slots = {
        "param": (ELEMENTS, None),
        "flat": (ELEMENTS, (tuple(range(ndim)),)),
        "rows": (rows, tuple((d,) for d in range(ndim - 1))),
        "columns": (columns, None),
        "sample": (sampled, None),
        "cell": (CELL, None),
        "shared": (SHARED, None),
    }
    values = [out.load(name, choose.choice([F32, F64]), *how) for name, how in slots.items()]
    values += [out.argument("x"), out.numel(), out.numel(columns), out.numel(sampled)]
    domains = [ELEMENTS, rows, columns, leading, sampled]

    def within(axes):
        found = [n for n in values if axes.covers(out.axes(n))]
        return choose.choice(found[-4:] if choose.random() < 0.5 else found)

    def mixed(axes):
        dtype = choose.choice([F32, F64])
        pair = [out.convert(within(axes), dtype) for _ in range(2)]
        return small(out.apply(choose.choice(list(OPS)), *pair))

    def small(number):
        dtype = out.nodes[number].dtype
        whole = out.apply("floor", out.apply("mul", number, out.constant(1 / 64, dtype)))
        return out.apply("sub", number, out.apply("mul", whole, out.constant(64, dtype)))

    for turn in range(14):
        over, luck = choose.choice(domains), choose.random()
        if luck < 0.4:
            smaller = [to for to in [*domains[1:4], CELL] if to is not over and over.covers(to)]
            op = choose.choice(list(TOTALS))
            values.append(small(total(out, op, mixed(over), over, choose.choice(smaller))))
        elif luck < 0.55:
            op = choose.choice(["sum", "max", "min"])
            values.append(small(out.fold(op, f"fold {turn}", within(CELL))))
        elif luck < 0.7:
            values.append(out.sample(mixed(ELEMENTS), sampled.step))
        else:
            values.append(mixed(over))
    stores = {name: mixed(axes) for name, (axes, _) in slots.items() if choose.random() < 0.85}
    skip = None
    if choose.random() < 0.25:
        skip = out.apply("lt", out.convert(within(SHARED), F64), out.constant(10))
    results = [] if skip is not None else [out.convert(within(CELL), F64)]
    return out.finish(stores, results, skip)


def by_definition(program, tensors, x):
    """Node by node, each for all parameters, on tensors with the parameters' dimensions."""
    shapes = [t.shape for t in tensors["param"]]
    values = []
    for node in program.nodes:
        if node.op == "fold":
            total = TOTALS[node.attribute[0]](torch.stack(values[node.inputs[0]]), 0)
            values.append([total] * len(shapes))
            continue
        values.append([])
        for row, shape in enumerate(shapes):
            given = [values[i][row] for i in node.inputs]
            if node.op == "load":
                found = tensors[node.attribute]
                value = found[row % len(found)].reshape(
                    program.slot(node.attribute).axes.shape(shape)
                )
            elif node.op == "numel":
                value = torch.tensor(math.prod((node.attribute or ELEMENTS).shape(shape)))
            elif node.op in ("argument", "constant"):
                value = torch.tensor(x if node.op == "argument" else float.fromhex(node.attribute))
            elif node.op == "sample":
                value = given[0].expand(shape).flatten()[:: node.attribute]
            elif node.op in TOTALS:
                over, to = node.span
                terms = given[0].double().expand(over.shape(shape))
                terms = terms**2 if node.op == "sum_squares" else terms
                dims = [d for d in range(terms.ndim) if not to.has(d)]
                value = TOTALS[node.op](terms, dims, keepdim=to is not CELL)
            else:
                value = (OPS | OTHERS)[node.op](*given)
            values[-1].append(value.to(node.dtype))
    after = dict(tensors)
    for name, number in (
        program.stores if program.skip is None or not values[program.skip][0] else ()
    ):
        axes = program.slot(name).axes
        after[name] = [
            value.expand(axes.shape(shape)).reshape(old.shape).to(old.dtype)
            for value, shape, old in zip(values[number], shapes, tensors[name])
        ]
    return after, [torch.stack(values[number]) for number in program.results]


def whole_numbers(shape, dtype, seed, reverse=False):
    tensor = (draw(shape, F64, seed) * 9).round().to(dtype)
    order = list(reversed(range(tensor.ndim)))
    return tensor.permute(order).contiguous().permute(order) if reverse else tensor


def tensors_for(program, shapes):
    tensors = {"param": [torch.zeros(shape) for shape in shapes]}
    for k, slot in enumerate(program.slots):
        tensors[slot.name] = [
            whole_numbers(slot.shape(shape), slot.dtype, 10 * k + row, reverse=row % 3 == 0)
            for row, shape in enumerate(shapes[:1] if slot.axes is SHARED else shapes)
        ]
    return tensors


def check(target, program, shapes):
    tensors = tensors_for(program, shapes)
    expected, results = by_definition(program, tensors, 3.0)
    engine = Engine()
    # Nothing of a first step on other numbers may show in the second. The interpreter is too slow.
    for shift in (0,) if INTERPRETED and target == TRITON else (1, 0):
        there = {name: [target.put(t).add_(shift) for t in each] for name, each in tensors.items()}
        # In two jobs, which a fold must join, and which must not store a shared slot twice.
        whole = Job(program, there, {"x": 3.0 + shift})
        ready = target.run(whole.select([0]), whole.select(range(1, len(shapes))), engine=engine)
    for name, each in expected.items():
        for found, value in zip(there[name], each):
            assert_same(found + 0.0, value + 0.0, name)
    for column, result in enumerate(results):
        assert_same(torch.cat([ready.results(0), ready.results(1)])[:, column] + 0.0, result + 0.0)


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 200))]
)
def test_a_random_program_with_axes_and_folds(target, seed):
    ndim = 2 + seed % 2
    check(target, random_program(seed, ndim), SHAPES[ndim])


def factored(ndim, op="sum_squares"):
    """Takes statistics of rows and columns, and changes the parameter by their product."""
    out = Builder()
    param = out.load("param", F32)
    stores = {}
    for name, dim in (("rows", -1), ("columns", -2)):
        axes = Axes.without([dim], ndim)
        stores[name] = out.apply(
            "add", out.load(name, F64, axes), total(out, op, param, ELEMENTS, axes)
        )
    product = out.convert(out.apply("mul", *stores.values()), F32)
    return out.finish(stores | {"param": out.apply("sub", param, product)})


def test_a_sample_of_row_sums_follows_them_from_step_to_step(target):
    out = Builder()
    sums = out.reduce("sum", out.load("param", F64), ELEMENTS, Axes.without([-1], 2))
    out.declare("sample", F64, Axes.sampled(2))
    check(target, out.finish({"sample": out.sample(sums, 2)}), [(3, 5), (2, 4)])


def test_empty_tensors_have_sums_of_zero(target):
    check(target, factored(2), [(2, 3), (0, 4), (5, 0)])


@pytest.mark.parametrize("op", ["sum_squares", "min"])
@pytest.mark.parametrize("shapes", [[(9001, 67), (2, 170001), (4100, 130)], [(3, 700, 257)] * 2])
def test_tensors_of_many_bands(shapes, op):
    check(Target("cpu", "cpu"), factored(len(shapes[0]), op), shapes)


@pytest.mark.parametrize("op", ["sum_squares", pytest.param("max", marks=pytest.mark.slow)])
def test_short_lines_and_lines_of_whole_vectors(op):
    """The first are copied plane by plane, also across chunks. The kernel follows the others."""
    shapes = [(2, 3, 2, 16), (50, 41, 3, 3), (3, 2, 5, 50), (2, 3, 48, 4), (3, 2, 700, 32)]
    check(Target("cpu", "cpu"), factored(4, op), shapes)


def test_any_number_of_threads_gives_the_same_bits():
    program, shapes, before = factored(2), [(9001, 67), (40, 30011)], torch.get_num_threads()
    tensors = tensors_for(program, shapes) | {"param": [draw(shape) for shape in shapes]}
    runs = []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            runs.append(Target("cpu", "cpu").apply(program, tensors)[0])
    finally:
        torch.set_num_threads(before)
    for run in runs[1:]:
        torch.testing.assert_close(run, runs[0], rtol=0, atol=0)


def test_elements_are_visited_twice_and_never_kept():
    stages = cut(factored(2))
    assert [stage.domain for stage in stages.stages].count(ELEMENTS) == 2
    assert all(slot.axes.is_partial for slot in stages.temporaries.values())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rows": [torch.zeros(1, 3, dtype=F64)]}, r"rows of a tensor .* must have \(2, 1\)"),
        ({"param": [torch.zeros(2, 3, 1)]}, "has 3 dimensions, but the update is for 2"),
        ({"param": [torch.zeros(2, 3, dtype=torch.complex64)]}, "is complex"),
    ],
)
def test_a_tensor_that_does_not_fit_the_axes_is_refused(change, message):
    with pytest.raises(Refused, match=message):
        Target("cpu", "cpu").run(Job(factored(2), tensors_for(factored(2), [(2, 3)]) | change))


def test_a_fold_that_needs_its_own_total_is_refused():
    out = Builder()
    first = out.fold("sum", "total", out.reduce("sum", out.load("param", F64)))
    program = out.finish({"param": out.fold("sum", "total", first)})
    with pytest.raises(Refused, match=r"\['total'\] each need"):
        Target("cpu", "cpu").run(Job(program, {"param": [torch.ones(3, dtype=F64)]}))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda out, param, rows: {"rows": param}, r"rows is over \[:, 1\], but is given"),
        (lambda out, param, rows: {"param": out.apply("add", param, out.numel())}, "wrong dtype"),
        (lambda out, param, rows: {"param": out.fold("sum", "all", rows)}, "cannot take an input"),
        (lambda out, param, rows: {"param": out.apply("add", out.sample(param, 2), rows)}, "meet"),
    ],
)
def test_the_verifier_refuses(make, message):
    out = Builder()
    stores = make(out, out.load("param", F32), out.load("rows", F32, Axes.without([1], 2)))
    with pytest.raises(InvalidProgram, match=message):
        verify(out.finish(stores))


def test_a_sample_may_be_counted_without_being_taken(target):
    out = Builder()
    out.declare("param", F64)
    program = out.finish({"param": out.numel(Axes.sampled(4))})
    after, _ = target.apply(program, {"param": [draw((5, 7), F64), draw(3, F64)]})
    assert [each.unique().item() for each in after["param"]] == [9, 1]
