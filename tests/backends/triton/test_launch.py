"""The self-test, the ways out to foreach, 64-bit offsets, and cells on the host."""

import gc
import os
import subprocess
import sys
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

pytest.importorskip("triton", "3.6")

import truestep as ts
from tests.backends.targets import INTERPRETED, TRITON, assert_same, draw, slow_without_a_gpu
from tests.backends.test_memory import NAMES, momentum, plain_momentum
from tests.backends.test_scalars import assert_standardised, standardise, standardise_columns
from tests.backends.test_stages import check, factored
from tests.backends.triton.test_compilation import program_of, stages_of
from truestep import backends
from truestep.backends import Batch, Operands, Unavailable
from truestep.backends.triton import codegen, host, kernels, launch, tables
from truestep.engine import Job, choosing
from truestep.program import CELL, OPERATIONS, Builder


@pytest.fixture
def first_use(monkeypatch):
    monkeypatch.setattr(launch, "_known", {})
    monkeypatch.setenv("TRUESTEP_BACKEND", "triton")
    choosing._warn_once.cache_clear()


def assert_falls_back(reason):
    """Two optimizers get torch's result from foreach, and there is one warning."""
    with pytest.warns(ts.TruestepWarning, match=reason) as caught:
        for size in (5, 6):
            ours, theirs = TRITON.put(draw(size)), draw(size)
            ours.grad, theirs.grad = TRITON.put(draw(size, seed=1)), draw(size, seed=1)
            optimizer = ts.optim.Adagrad([ours])
            optimizer.step()
            torch.optim.Adagrad([theirs]).step()
            torch.testing.assert_close(ours.cpu(), theirs)
            assert ts.explain(optimizer).backend == "foreach"
    assert sum(each.category is ts.TruestepWarning for each in caught) == 1


def test_a_kernel_that_computes_wrongly_is_never_used(first_use, monkeypatch):
    monkeypatch.setitem(OPERATIONS, "sqrt", OPERATIONS["sqrt"]._replace(triton="{0}"))
    assert_falls_back("failed its self-test.*'param' differs")


def test_kernels_are_never_unloaded():
    made = weakref.ref(kernels.Kernels(codegen.Source(momentum(torch.float32))))
    gc.collect()
    assert made() is not None


def test_a_kernel_that_does_not_compile_is_not_used(first_use, monkeypatch):
    monkeypatch.setitem(OPERATIONS, "sqrt", OPERATIONS["sqrt"]._replace(triton="tl.absent({0})"))
    assert_falls_back("cannot run a kernel.*absent")


def test_triton_may_be_missing(first_use, monkeypatch):
    monkeypatch.delitem(sys.modules, "truestep.backends.triton")
    monkeypatch.setitem(sys.modules, "triton", None)
    assert_falls_back("triton back end cannot be loaded")


def test_triton_may_be_too_old(first_use, monkeypatch):
    monkeypatch.delitem(sys.modules, "truestep.backends.triton")
    monkeypatch.setattr("triton.__version__", "3.5.1")
    assert_falls_back(r"needs Triton 3\.6 or newer")


def batch_of(program, sizes, **fields):
    sizes = np.array(sizes)
    device = TRITON.put(torch.zeros(())).device
    return replace(
        Batch(program, device, sizes, 0 * sizes, sizes, 0 * sizes, {}, frozenset()), **fields
    )


@pytest.mark.skipif(not INTERPRETED, reason="on a GPU, a misaligned access ends the process's work")
@pytest.mark.parametrize(
    ("right", "wrong", "fault"),
    [
        ("lane < count", "lane <= count", "wrote outside"),
        ("lane < count", "lane + 1 < count", "differs"),
        ("ragged |=", "ragged *=", "differs|wrote outside"),
        ("chunk - tl.load(entry + 0)", "chunk * 0", "differs"),
        ("fold_maximum", "fold_minimum", "differs"),
        (
            "tl.store(results + member * 2 + 0,",
            "tl.store(results + member * 2 + 0, 1 +",
            "reductions",
        ),
    ],
)
def test_the_self_test_sees_a_planted_fault(first_use, monkeypatch, right, wrong, fault):
    plant(monkeypatch, lambda text: text.replace(right, wrong))
    with pytest.raises(Unavailable, match=f"self-test.*({fault})"):
        backends.prepare("triton", batch_of(standardise(torch.float32), [3]))


def plant(monkeypatch, change):
    def planted(*arguments):
        source = codegen.Source(*arguments)
        right, source.text = source.text, change(source.text)
        assert source.text != right
        return source

    monkeypatch.setattr(launch, "Source", planted)


def choices(name, **options):
    """Each side of each `select` that a second step makes, in its last stage."""
    program = program_of(name, **options)
    selects = [n for n, node in enumerate(program.nodes) if node.op == "select"]
    return program, [(n, side) for n in selects for side in (1, 2)]


@pytest.mark.parametrize("name", ["RAdam", *map(slow_without_a_gpu, ["Lamb", "Rprop", "ASGD"])])
def test_the_self_test_reaches_both_sides_of_every_choice(monkeypatch, name):
    program, sides = choices(name)
    for number, side in sides[-2:] if name == "RAdam" else sides:
        inputs = [f"v{i}" for i in program.nodes[number].inputs]
        right = f"v{number} = tl.where({', '.join(inputs)})"
        inputs[side] += " + 0.25"
        wrong = f"v{number} = tl.where({', '.join(inputs)})"
        plant(monkeypatch, lambda text, right=right, wrong=wrong: text.replace(right, wrong))
        monkeypatch.setattr(launch, "_known", {})
        with pytest.raises(Unavailable, match="self-test"):
            backends.prepare("triton", batch_of(program, [3]))


@pytest.mark.parametrize(
    ("name", "stage", "right", "wrong"),
    [
        ("Adafactor", 0, "part // bands * segment", "0 * segment"),
        slow_without_a_gpu("Adafactor", 0, "made = tl.where(across,", "made = tl.where(~across,"),
        slow_without_a_gpu("Adafactor", 0, "at += lines", "at += 0"),
        slow_without_a_gpu("Adafactor", -1, "+ follow(", "+ 0 * follow("),
        slow_without_a_gpu("AdamW", -1, "= block_max(", "= ("),
        slow_without_a_gpu("AdamW", -1, "(index >> 6)", "(index >> 7)"),
    ],
)
def test_the_self_test_sees_faults_in_axes_and_codes(
    first_use, monkeypatch, name, stage, right, wrong
):
    program, strided = stages_of(name, state_dtype="int8")[stage]
    walks = {(0, program.slot_index[slot]): backends.Walk((3,), (2,)) for slot in strided}
    plant(monkeypatch, lambda text: text.replace(right, wrong))
    with pytest.raises(Unavailable, match="self-test"):
        backends.prepare("triton", batch_of(program, [3], walks=walks))


def test_the_self_test_leaves_the_random_state_alone(first_use):
    before = torch.get_rng_state()
    backends.prepare("triton", batch_of(momentum(torch.float32), [3]))
    assert torch.equal(torch.get_rng_state(), before)


def test_tensors_that_the_kernels_cannot_reach_are_refused():
    device = torch.device("cuda" if INTERPRETED else "cpu")
    with pytest.raises(Unavailable, match="TRITON_INTERPRET"):
        backends.prepare("triton", batch_of(momentum(torch.float32), [3], device=device))


def test_a_cpu_step_runs_without_triton_llvm_or_safetensors():
    code = """if True:
        import sys
        sys.modules["llvmlite"] = sys.modules["safetensors"] = None
        import torch, truestep as ts
        param = torch.ones(3)
        param.grad = torch.ones(3)
        ts.optim.SGD([param], lr=0.5).step()
        assert param.tolist() == [0.5] * 3 and "truestep.backends.triton" not in sys.modules
    """
    path = os.pathsep.join([str(Path(ts.__file__).parents[1]), *sys.path])
    environment = os.environ | {"PYTHONPATH": path}
    subprocess.run(
        [sys.executable, "-Wignore", "-c", code], env=environment, check=True, timeout=200
    )


def test_launches_do_not_grow_with_the_tensors(monkeypatch):
    columns = {name: list(map(TRITON.put, c)) for name, c in standardise_columns([3] * 5).items()}
    job = Job(standardise(torch.float32), columns, {"decay": 0.9})
    TRITON.run(job)
    launched = []
    monkeypatch.setattr(
        kernels.Kernels, "launch", lambda _, stage, *rest: launched.append(stage.name)
    )
    TRITON.run(job)
    assert launched == [
        "sweep_0",
        "fold_0",
        "scalars_1",
        "sweep_1",
        "fold_1",
        "scalars_2",
        "sweep_2",
    ]


def test_offsets_have_64_bits():
    """The end of a tensor of 2**33 elements, of which only that end exists."""
    program, size, before = momentum(torch.float32), 1030, 2**33
    plain = [draw(size, seed=k) for k in range(4)]
    tried = dict(zip(NAMES, map(TRITON.put, plain)))
    launcher = backends.prepare("triton", batch_of(program, [size]))
    entries = launcher._pipeline._table._entries
    entries[tables.Field.FIRST_CHUNK] = -before // tables.CHUNK
    entries[tables.Field.SIZE] += before
    pointers = np.array([[tried[slot.name].data_ptr() - 4 * before for slot in program.slots]])
    launcher.run(Operands(pointers, [[0.5]], None, None))
    plain_momentum(*plain, 0.5)
    for name, expected in zip(NAMES, plain):
        assert_same(tried[name], expected, name)


def test_a_fold_takes_more_chunks_than_it_has_lanes():
    source = codegen.Source(standardise(torch.float32))
    fold = source.kernels[1]
    chunks = [3, 2 * tables.LANES + 1]
    batch = batch_of(source.program, [count * tables.CHUNK - 1 for count in chunks])
    table = TRITON.put(torch.from_numpy(tables.Table(batch).with_addresses(0)))
    partials = TRITON.put(torch.arange(sum(chunks), dtype=torch.float64))
    totals = partials.new_zeros((2, len(source.totals)))
    kernels.Kernels(source).launch(fold, 2, (table, totals, totals, partials, totals, totals, 2))
    assert totals[:, 0].tolist() == [part.sum().item() for part in partials.split(chunks)]


@pytest.mark.parametrize("skips", [False, True])
@pytest.mark.parametrize("on_host", [{"step", "rate"}, {"peak"}, {"step", "peak", "rate"}], ids=len)
def test_cells_on_the_host(on_host, skips):
    program, sizes = standardise(torch.float32, skips), [5, 30, 7]
    columns = standardise_columns(sizes)
    there = {
        name: [t.clone() if name in on_host else TRITON.put(t) for t in column]
        for name, column in columns.items()
    }
    there["state"][1] = TRITON.put(torch.zeros(60))[::2].copy_(columns["state"][1])
    walks = {(1, program.slot_index["state"]): backends.Walk((30,), (2,))}
    batch = batch_of(program, sizes, host_slots=frozenset(on_host), walks=walks)
    pointers = [
        [(there[slot.name] * 3)[row].data_ptr() for slot in program.slots] for row in range(3)
    ]
    results = backends.prepare("triton", batch).run(
        Operands(np.array(pointers), [[0.9]], None, None)
    )
    expected = assert_standardised(there, columns, [0, 1] if skips else [0, 1, 2])
    if not skips:
        torch.testing.assert_close(results.cpu(), expected, rtol=1e-12, atol=0)
    assert host.split(program, frozenset(on_host)).fetched == ("peak",) * ("peak" in on_host)


@pytest.mark.parametrize("name", ["NAdam", "ASGD", "Lamb"])
def test_the_counters_of_built_ins_never_wait_for_the_device(name):
    program = program_of(name, clip_grad_norm=1.0)
    cells = frozenset(slot.name for slot in program.slots if slot.axes is CELL)
    parts = host.split(program, cells)
    assert set(parts.computed) == cells != set() and not parts.fetched


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64], ids=str)
def test_a_program_may_leave_nothing_for_the_device(dtype):
    builder = Builder()
    count = builder.convert(builder.load("count", dtype, CELL), torch.float64)
    numel = builder.node("numel", (), torch.float64)
    program = builder.finish({"count": builder.apply("add", count, numel)})
    counts = torch.arange(5).to(dtype)
    pointers = np.array([[counts[place].data_ptr()] for place in (3, 1)])
    launcher = backends.prepare(
        "triton", batch_of(program, [10, 20], host_slots=frozenset({"count"}))
    )
    assert launcher.run(Operands(pointers, [[]], None, None)) is None
    assert counts.tolist() == [0, 21, 2, 13, 4]


@pytest.mark.parametrize("op", ["sum_squares", slow_without_a_gpu("min")])
def test_long_rows_and_columns_are_reduced_in_segments(op):
    check(TRITON, factored(2, op), [(2, 600), (300, 3)])


def test_totals_are_combined_after_a_step_in_inference_mode():
    program, columns = standardise(torch.float32), standardise_columns([3, 4])
    there = {name: list(map(TRITON.put, column)) for name, column in columns.items()}
    pointers = [[(there[s.name] * 2)[row].data_ptr() for s in program.slots] for row in range(2)]
    combined = []
    operands = Operands(np.array(pointers), [[0.9]], None, lambda _, ops: combined.append(ops))
    launcher = backends.prepare("triton", batch_of(program, [3, 4]))
    with torch.inference_mode():
        launcher.run(operands)
    launcher.run(operands)
    assert len(combined) == 4
