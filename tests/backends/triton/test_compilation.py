"""The kernels compile for real GPUs without one, and their PTX is what the design relies on."""

import os
import pickle
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch

import truestep as ts
from tests.backends import (
    test_memory,
    test_operations,
    test_random_programs,
    test_scalars,
    test_stages,
)
from tests.backends.targets import FLOATS
from tests.sameness import BUILT_INS, IN_TORCH
from truestep.backends.foreach import Sliced
from truestep.program import CELL, ELEMENTS, cut, schedule

pytest.importorskip("triton", "3.6")

EVERY = [*BUILT_INS, "Muon"]
CAPABILITIES = (80, 90)
OPTIONS = {"SGD": {"momentum": 0.9}, "Rprop": {}}


def stages_of(name, dtype=torch.float32, averaged=False, fuse=False, **options):
    """What a second step runs: each flat program, with the slots that it has to walk."""
    from truestep.backends.triton.tables import strided_slots

    model = torch.nn.Linear(96, 64, bias=False, dtype=dtype)
    model.weight.grad = torch.ones_like(model.weight)
    options = OPTIONS.get(name, {"weight_decay": 0.1}) | options
    if (name, dtype) == ("Prodigy", torch.float16):
        options["state_dtype"] = "float32"  # It refuses float16 state.
    batches, run = [], Sliced.run
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRUESTEP_BACKEND", "foreach")
        optimizer = getattr(torch.optim if fuse else ts.optim, name)(model.parameters(), **options)
        if fuse:
            ts.fuse(optimizer, strict=True)
        if averaged:
            ts.EMA(model).attach(optimizer)
        optimizer.step()
        patch.setattr(Sliced, "run", lambda it, given: batches.append(it.batch) or run(it, given))
        optimizer.step()
    return [(batch.program, strided_slots(batch)) for batch in batches]


def program_of(name, dtype=torch.float32, **options):
    return stages_of(name, dtype, **options)[-1][0]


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


def operations(dtype, names, kind):
    arity = dict.fromkeys(test_operations.UNARY, 1) | test_operations.LIBRARY
    return test_operations.table_of(dtype, tuple((op, arity.get(op, 2)) for op in names), kind)


def compile_steps(steps, capabilities, folder):
    """For each (label, capability): each stage's program, and its kernels by name."""
    requests = [
        ((label, k), *stage, capabilities)
        for label, stages in steps.items()
        for k, stage in enumerate(stages)
    ]
    made = compile_all(requests, folder)
    return {
        (label, each): [(stage[0], made[(label, k), each]) for k, stage in enumerate(stages)]
        for label, stages in steps.items()
        for each in capabilities
    }


# A step of each kind. `make kernels` has every built-in, in every dtype.
STEPS = {
    "AdamW": lambda: stages_of("AdamW"),
    "Lamb": lambda: stages_of("Lamb"),
    "Adafactor": lambda: stages_of("Adafactor"),
    "everything": lambda: stages_of(
        "NAdam", averaged=True, clip_grad_norm=1.0, skip_nonfinite=True, capturable=True
    ),
    "float64": lambda: stages_of("AdamW", torch.float64),
    "float16": lambda: stages_of("AdamW", torch.float16),
    "8-bit": lambda: stages_of(
        "AdamW", torch.bfloat16, state_dtype="int8", stochastic_rounding=True
    ),
    "strided": lambda: [(test_memory.momentum(torch.float32), ("grad",))],
    "reductions": lambda: [(test_scalars.reductions(torch.bfloat16), ())],
    "operations": lambda: [
        (operations(torch.float32, [op for op in test_operations.EXACT if op != "fmod"], CELL), ())
    ],
}


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    steps = {label: make() for label, make in STEPS.items()}
    return compile_steps(steps, (90,), tmp_path_factory.mktemp("kernels"))


def instructions(kernel):
    return re.findall(r"^\s*(?:@!?%\w+\s+)?([a-z]+\.[\w.:]+)", kernel.ptx, re.MULTILINE)


def check_words(program, kernels):
    """A thread moves its share of a whole aligned stretch in words of 16 bytes, or in one."""
    from truestep.backends.triton.tables import LANES

    for index, work in enumerate(schedule(program).passes):
        kernel = kernels.get(f"sweep_{index}")
        if not kernel or any(program.slot(name).reduction for name, _ in work.stores):
            continue
        for kind, names in (("ld", work.loads.values()), ("st", dict(work.stores))):
            slots = [slot for slot in map(program.slot, names) if slot.block == 1]
            shares = [slot.dtype.itemsize * LANES // kernel.threads for slot in slots]
            words = Counter(instructions(kernel))
            long = words[f"{kind}.global.v4.b32"] + words[f"{kind}.global.v2.b64"]
            assert long == sum(share // 16 for share in shares)
            assert words[f"{kind}.global.v2.b32"] >= shares.count(8)


def check_arithmetic(kernels):
    for name, kernel in kernels.items():
        for instruction in instructions(kernel):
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


def check_step(label, stages):
    """With 128 registers for a thread, a quarter of the GPU's threads can be at work."""
    assert stages
    for program, kernels in stages:
        check_words(program, kernels)
        check_arithmetic(kernels)
        most = 255 if sum(slot.block > 1 for slot in program.slots) > 2 else 128
        for name, kernel in kernels.items():
            assert not kernel.spilled and kernel.registers <= most, (label, name, kernel.registers)


@pytest.mark.parametrize("label", STEPS)
def test_a_step_compiles_to_kernels_with_wide_words_and_few_registers(compiled, label):
    check_step(label, compiled[label, 90])


def test_division_and_square_root_are_the_correctly_rounded_ones(compiled):
    for label, kind in [("AdamW", "f32"), ("float64", "f64")]:
        found = instructions(compiled[label, 90][-1][1]["sweep_0"])
        assert {f"div.rn.{kind}", f"sqrt.rn.{kind}", f"fma.rn.{kind}"} <= set(found)


def test_a_sweep_leaves_float64_scalar_arithmetic_to_another_kernel(compiled):
    found = instructions(compiled["everything", 90][-1][1]["sweep_0"])
    assert {i.split(".")[0] for i in found if "f64" in i} <= {"cvt", "setp"}


FORMS = {str(dtype): {"dtype": dtype} for dtype in FLOATS} | {
    "8-bit": {"state_dtype": "int8"},
    "split": {"dtype": torch.bfloat16, "state_dtype": "int8", "master_weights": "split"},
    "stochastic": {"dtype": torch.bfloat16, "stochastic_rounding": True},
    "averaged": {"averaged": True, "clip_grad_norm": 1.0},
    "fused": {"fuse": True},
}


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_every_built_in_compiles_in_every_form(form, tmp_path):
    """Run it with -s for the registers."""
    names = IN_TORCH if form == "fused" else EVERY
    steps = {name: stages_of(name, **FORMS[form]) for name in names}
    capabilities = CAPABILITIES if form == str(torch.float32) else (90,)
    made = compile_steps(steps, capabilities, tmp_path)
    for (name, capability), stages in made.items():
        kernels = [kernel for _, each in stages for kernel in each.values()]
        assert all(f".target sm_{capability}" in kernel.ptx for kernel in kernels)
        print(f"{name}, {form}, sm_{capability}: {max(kernel.registers for kernel in kernels)}")
    for (name, _), stages in made.items():
        check_step(name, stages)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_every_operation_compiles(dtype, tmp_path):
    names = [*test_operations.EXACT, *test_operations.LIBRARY]
    requests = [(k, operations(dtype, names, k), (), (80,)) for k in (ELEMENTS, CELL)]
    assert all(compile_all(requests, tmp_path).values())


@pytest.mark.slow
def test_random_programs_compile(tmp_path):
    programs = [test_random_programs.random_program(seed) for seed in range(12)]
    programs += [
        stage.program
        for seed in (0, 1)
        for stage in cut(test_stages.random_program(seed, 3)).stages
    ]
    requests = [(k, program, (), (90,)) for k, program in enumerate(programs)]
    for kernels in compile_all(requests, tmp_path).values():
        assert kernels
        check_arithmetic(kernels)
