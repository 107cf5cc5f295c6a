"""The life of compiled code, and the processor that it is compiled for."""

import gc
import platform
import weakref

import llvmlite.binding as llvm
import pytest
import torch

import truestep as ts
from tests.sameness import assert_identical, assert_ran_on, contents, parameters, train
from truestep.backends import Unavailable
from truestep.backends.cpu import jit
from truestep.backends.cpu.launch import compile_program


def test_code_lives_while_an_optimizer_uses_it_and_may_die_in_a_cycle():
    optimizer = train(ts.optim.Adam(parameters()), 1)
    optimizer.cycle = optimizer
    compile_program.cache_clear()
    gc.collect()
    expected = contents(train(train(ts.optim.Adam(parameters()), 1), 2, first=1))
    assert_identical(contents(train(optimizer, 2, first=1)), expected)
    alive = weakref.ref(optimizer)
    del optimizer
    gc.collect()
    assert alive() is None


def test_code_that_does_not_verify_may_die_in_a_cycle():
    with pytest.raises(Unavailable) as caught:
        jit.Module("define i32 @f() {\n  %x = add i32 %x, 1\n  ret i32 %x\n}")
    caught.value.cycle = caught.value
    del caught
    gc.collect()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="x86 features")
def test_a_feature_that_is_turned_off_is_not_used(monkeypatch):
    def run():
        compile_program.cache_clear()
        return train(ts.optim.Lamb(parameters(torch.bfloat16), stochastic_rounding=True), 3)

    expected = contents(run())
    narrow = {name for name in jit.features() if not name.startswith(("avx512", "avx10", "evex"))}
    monkeypatch.setattr(jit, "features", lambda: frozenset(narrow))
    optimizer = run()
    compile_program.cache_clear()
    assert_ran_on(optimizer, "cpu")
    assert_identical(contents(optimizer), expected)
    code = ts.explain(optimizer).code
    if llvm.llvm_version_info[0] == 15:
        pytest.skip("this LLVM cannot read the code untranslated")
    assert "zmm" not in jit.target_machine().emit_assembly(llvm.parse_assembly(code))
