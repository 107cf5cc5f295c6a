import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import truestep as ts
from truestep.torch_internals import modes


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


def test_without_modes_leaves_subclasses_working_and_puts_the_modes_back():
    class Marked(torch.Tensor):
        pass

    with torch.device("meta"):
        with modes.unobserved(), modes.without_modes():
            assert torch.ones(2).is_cpu
            assert type(torch.ones(2).as_subclass(Marked) + 1) is Marked
        assert torch.ones(2).is_meta
