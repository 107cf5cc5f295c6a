import inspect
from contextlib import suppress

import pytest
import torch
from torch.optim import lr_scheduler

from truestep.torch_internals import optimizers

WITH_COUNTERS = [torch.optim.Adam, torch.optim.NAdam, torch.optim.ASGD]


def test_the_form_options_are_torchs():
    assert set(optimizers.FORM_OPTIONS) < inspect.signature(torch.optim.Adam).parameters.keys()


def test_the_counters_are_all_the_state_of_one_number():
    found = set()
    for kind in WITH_COUNTERS:
        param = torch.ones(2, dtype=torch.bfloat16)
        param.grad = torch.ones_like(param)
        optimizer = kind([param])
        optimizer.step()
        found |= {key for key, value in optimizer.state[param].items() if value.ndim == 0}
    assert found == set(optimizers.COUNTERS)


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"capturable": True}, {"fused": True}])
def test_where_a_load_puts_the_step(options):
    optimizer = torch.optim.Adam([torch.ones(2, device="meta")], **options)
    optimizer.load_state_dict(optimizer.state_dict() | {"state": {0: {"step": torch.tensor(1.0)}}})
    (state,) = optimizer.state.values()
    assert state["step"].is_meta == optimizers.counters_on_device(optimizer.param_groups[0])


def test_the_host_counters_are_those_that_torch_leaves_on_the_cpu():
    found = set()
    for kind in WITH_COUNTERS:
        param = torch.ones(2, device="meta")
        param.grad = torch.ones_like(param)
        optimizer = kind([param])
        with suppress(RuntimeError):  # ASGD makes its state, and then cannot read it.
            optimizer.step()
        found |= {key for key, value in optimizer.state[param].items() if value.is_cpu}
    assert found == set(optimizers.HOST_COUNTERS)


def test_the_lists_in_a_schedulers_state():
    def optimizer():
        return torch.optim.SGD([{"params": [torch.ones(1)]} for _ in range(5)], momentum=0.9)

    shared = optimizer()
    inner = [lr_scheduler.ConstantLR(shared), lr_scheduler.LinearLR(shared)]
    schedulers = [
        lr_scheduler.SequentialLR(shared, inner, [3]),
        lr_scheduler.LambdaLR(optimizer(), lambda _: 1.0),
        lr_scheduler.CyclicLR(optimizer(), 0.1, 0.2),
        lr_scheduler.OneCycleLR(optimizer(), 0.1, total_steps=10),
        lr_scheduler.ReduceLROnPlateau(optimizer()),
    ]
    items = [item for each in schedulers for item in each.state_dict().items()]
    lengths = {key: len(value) for key, value in items if isinstance(value, list)}
    assert lengths.pop(optimizers.SCHEDULER_CHILDREN) == len(inner)
    assert lengths[optimizers.SCHEDULER_LAST_LR] == 5
    assert {key for key in lengths if lengths[key] == 5} == optimizers.SCHEDULER_GROUP_LISTS
    assert {key for key in lengths if lengths[key] != 5} == optimizers.SCHEDULER_OTHER_LISTS
