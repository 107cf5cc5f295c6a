"""What the engine and the CPU back end take from torch's private API."""

import sys

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import truestep as ts
from truestep.engine import survey
from truestep.torch_internals import memory_layout, modes
from truestep.torch_internals.dynamo import not_compiled
from truestep.torch_internals.foreach import copy_all
from truestep.torch_internals.libraries import openmp_parallel


@pytest.mark.skipif(sys.platform != "linux", reason="other builds may have no GNU OpenMP entry")
def test_torchs_openmp_is_found():
    assert openmp_parallel() is not None


def test_the_layout_of_tensors_is_found_and_passes_the_self_test():
    assert memory_layout.find() is not None and survey.native_checks() is not None


def test_the_self_test_catches_a_wrong_layout():
    from truestep.backends.cpu.checks import NativeChecks

    layout = memory_layout.find()
    for wrong in (
        {"offset": layout.numel},
        {"keys": layout.numel},
        {"capacity": layout.capacity - 1},
    ):
        assert not survey._agrees_with_python(NativeChecks(layout._replace(**wrong)))


def test_modes_are_seen_and_can_be_left():
    assert not modes.dispatch_mode_active()
    with FlopCounterMode(display=False):
        assert modes.dispatch_mode_active() and not modes.tracing()
        with modes.unobserved():
            assert not modes.dispatch_mode_active()


def test_a_traced_step_is_in_the_graph():
    def step(param, grad):
        param.grad = grad
        ts.optim.SGD([param], lr=0.5).step()
        return param

    graph = make_fx(step)(torch.ones(3), torch.ones(3))
    assert graph(torch.ones(3), torch.full((3,), 4.0)).tolist() == [-1, -1, -1]


def test_a_function_stays_out_of_a_compiled_graph():
    inside = not_compiled(lambda: torch.compiler.is_compiling())
    assert torch.compile(lambda x: x + inside(), backend="eager")(torch.zeros(())) == 0


def test_copy_all_converts():
    targets = [torch.zeros(2), torch.zeros(3, dtype=torch.bfloat16)]
    copy_all(targets, [torch.ones(2), torch.full((3,), 2.0)])
    assert [target.tolist() for target in targets] == [[1, 1], [2, 2, 2]]
