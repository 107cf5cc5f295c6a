import weakref

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

from truestep.torch_internals import step_hooks


class Child(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


class Wrapper(torch.optim.Optimizer):
    def __init__(self):
        pass

    def step(self, closure=None):
        pass


def test_hooks_can_tell_nested_and_priming_steps():
    model, seen = torch.nn.Linear(2, 2), []
    plain, child = torch.optim.SGD(model.parameters()), Child(model.parameters())
    for optimizer in (plain, child):
        optimizer.register_step_post_hook(
            lambda o, *_: seen.append((step_hooks.is_nested_step(o), step_hooks.is_priming_step()))
        )
    child.step()
    get_optimizer_state_dict(model, plain)
    assert seen == [(True, False), (False, False), (False, True)]
    assert step_hooks.runs_hooks(child) and not step_hooks.runs_hooks(Wrapper())


def test_step_hooks_can_be_left_out_hidden_and_put_back():
    optimizer, calls = torch.optim.SGD([torch.ones(1)]), []
    assert not step_hooks.has_step_hooks(optimizer)
    optimizer.register_step_pre_hook(lambda *_: calls.append("pre"))
    optimizer.register_step_post_hook(lambda *_: calls.append("post"))
    bare = step_hooks.without_hook_calls(torch.optim.SGD.step)
    assert step_hooks.without_hook_calls(bare) is None
    bare(optimizer)
    with step_hooks.step_hooks_hidden(optimizer):
        optimizer.step()
    assert not calls
    step_hooks.with_hook_calls(bare)(optimizer)
    assert calls == ["pre", "post"]


@pytest.mark.filterwarnings("error")
def test_a_scheduler_takes_our_wrapper_for_its_own():
    optimizer = torch.optim.SGD([torch.ones(1)])
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert step_hooks.is_schedulers_wrapper(optimizer.step)
    optimizer.step = step_hooks.as_schedulers_wrapper(torch.optim.SGD.step, weakref.ref(optimizer))
    optimizer.step()
    scheduler.step()
