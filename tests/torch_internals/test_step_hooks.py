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
