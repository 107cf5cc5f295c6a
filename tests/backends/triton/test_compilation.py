"""The kernels compile for real GPUs without one, and their PTX is what the design relies on."""

import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import truestep as ts
from tests.backends import test_memory, test_operations, test_random_programs, test_scalars
from tests.backends.targets import FLOATS
from tests.sameness import BUILT_INS
from truestep.engine import stepper_of
from truestep.program import CELL, ELEMENTS, schedule

pytest.importorskip("triton")

CAPABILITIES = (80, 90)
OPTIONS = {"SGD": {"momentum": 0.9}, "Rprop": {}}


def program_of(name, dtype=torch.float32, averaged=False, **options):
    """What a second step runs."""
    model = torch.nn.Linear(3, 1, bias=False, dtype=dtype)
    model.weight.grad = torch.ones_like(model.weight)
    options = OPTIONS.get(name, {"weight_decay": 0.1}) | options
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRUESTEP_BACKEND", "foreach")
        optimizer = getattr(ts.optim, name)(model.parameters(), **options)
        if averaged:
            ts.EMA(model).attach(optimizer)
        optimizer.step()
        optimizer.step()
    (outcome,) = stepper_of(optimizer).outcomes()
    return outcome.program


def compile_all(requests, folder):
    """In a process of its own, for Triton either interprets or compiles."""
    (folder / "requests").write_bytes(pickle.dumps(requests))
    source = str(Path(ts.__file__).parents[1])
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join([source, *filter(None, [os.getenv("PYTHONPATH")])])
    environment["TRITON_CACHE_DIR"] = str(folder / "cache")
    command = [sys.executable, Path(__file__).with_name("compiler.py"), "requests", "answers"]
    subprocess.run(command, env=environment, cwd=folder, check=True, timeout=1500)
    return pickle.loads((folder / "answers").read_bytes())


@pytest.fixture(scope="module")
def programs():
    everything = {"clip_grad_norm": 1.0, "skip_nonfinite": True, "capturable": True}
    exact = [op for op in test_operations.EXACT if op != "fmod"]
    return {name: program_of(name) for name in BUILT_INS} | {
        "everything": program_of("NAdam", averaged=True, **everything),
        "float64": program_of("AdamW", torch.float64),
        "float16": program_of("AdamW", torch.float16),
        "stochastic": program_of("SGD", torch.bfloat16, stochastic_rounding=True),
        "strided": test_memory.momentum(torch.float32),
        "reductions": test_scalars.reductions(torch.bfloat16),
        "operations": operations(torch.float32, exact, CELL),
    }


def operations(dtype, names, kind):
    arity = dict.fromkeys(test_operations.UNARY, 1) | test_operations.LIBRARY
    return test_operations.table_of(dtype, tuple((op, arity.get(op, 2)) for op in names), kind)


@pytest.fixture(scope="module")
def compiled(programs, tmp_path_factory):
    requests = [
        (
            label,
            program,
            ("grad",) * (label == "strided"),
            CAPABILITIES if label in BUILT_INS else (90,),
        )
        for label, program in programs.items()
    ]
    return compile_all(requests, tmp_path_factory.mktemp("kernels"))


def instructions(ptx):
    return re.findall(r"^\s*(?:@!?%\w+\s+)?([a-z]+\.[\w.:]+)", ptx, re.MULTILINE)


def check_words(program, kernels):
    """Each element of a whole aligned block is loaded and stored as part of a 16-byte word."""
    from truestep.backends.triton.tables import LANES

    for index, work in enumerate(schedule(program).passes):
        (ptx,) = kernels[f"sweep_{index}"]
        names = {
            "ld": list(work.loads.values()),
            "st": [name for name, _ in work.stores],
        }
        for kind, slots in names.items():
            word = re.compile(rf"{kind}\.global\.(v4\.b32|v2\.b64)")
            size = sum(program.slot(name).dtype.itemsize for name in slots) * LANES // (32 * 4)
            assert (
                len(list(filter(word.fullmatch, instructions(ptx)))) == size // 16 > 0 or not slots
            )


def check_arithmetic(kernels):
    for name, (ptx,) in kernels.items():
        for instruction in instructions(ptx):
            op, *modifiers = instruction.split(".")
            assert op not in ("atom", "red"), name
            if op in ("div", "sqrt", "rsqrt") and modifiers[-1].startswith("f"):
                assert modifiers[:-1] == ["rn"], (name, instruction)
            if op in ("add", "sub", "mul") and modifiers[-1].startswith("f"):
                # Without a rounding mode, ptxas is free to contract it.
                assert modifiers[0] in ("rn", "rz"), (name, instruction)
            # CUDA's pow, which only scalars use here, refines an approximate reciprocal.
            if not (name.startswith("scalars") and instruction == "rcp.approx.ftz.f64"):
                assert not {"approx", "full", "ftz"} & set(modifiers), (name, instruction)


@pytest.mark.parametrize("capability", CAPABILITIES)
@pytest.mark.parametrize("name", BUILT_INS)
def test_every_built_in_compiles(programs, compiled, name, capability):
    kernels = compiled[name, capability]
    assert all(f".target sm_{capability}" in ptx for (ptx,) in kernels.values())
    check_words(programs[name], kernels)
    check_arithmetic(kernels)


@pytest.mark.parametrize(
    "label", ["everything", "float64", "float16", "stochastic", "strided", "reductions"]
)
def test_other_programs_compile(programs, compiled, label):
    check_words(programs[label], compiled[label, 90])
    check_arithmetic(compiled[label, 90])


def test_division_and_square_root_are_the_correctly_rounded_ones(compiled):
    for label, kind in [("AdamW", "f32"), ("float64", "f64")]:
        found = instructions(compiled[label, 90]["sweep_0"][0])
        assert {f"div.rn.{kind}", f"sqrt.rn.{kind}", f"fma.rn.{kind}"} <= set(found)
    check_arithmetic(compiled["operations", 90])


def test_a_sweep_leaves_float64_scalar_arithmetic_to_another_kernel(compiled):
    found = instructions(compiled["everything", 90]["sweep_0"][0])
    assert {i.split(".")[0] for i in found if "f64" in i} <= {"cvt", "setp"}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_built_in_and_operation_compiles_in_every_dtype(dtype, tmp_path):
    programs = {name: program_of(name, dtype) for name in BUILT_INS}
    requests = [(name, program, (), CAPABILITIES) for name, program in programs.items()]
    if dtype.itemsize > 2:
        names = [*test_operations.EXACT, *test_operations.LIBRARY]
        requests += [(kind, operations(dtype, names, kind), (), (80,)) for kind in (ELEMENTS, CELL)]
    for (label, _), kernels in compile_all(requests, tmp_path).items():
        if label in programs:
            check_words(programs[label], kernels)
            check_arithmetic(kernels)


@pytest.mark.slow
def test_random_programs_compile(tmp_path):
    programs = [test_random_programs.random_program(seed) for seed in range(12)]
    requests = [(seed, program, (), (90,)) for seed, program in enumerate(programs)]
    for (seed, _), kernels in compile_all(requests, tmp_path).items():
        assert all(f"sweep_{k}" in kernels for k in range(len(schedule(programs[seed]).passes)))
        check_arithmetic(kernels)
