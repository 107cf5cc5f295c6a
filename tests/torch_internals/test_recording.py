import weakref

import pytest
import torch

from truestep.torch_internals import recording

CPU = torch.device("cpu")


def test_a_hollow_tensor_cannot_be_written():
    tensor = recording.hollow(torch.float64, CPU, True, torch.nn.Parameter)
    assert (type(tensor), tensor.dtype) == (torch.nn.Parameter, torch.float64)
    assert recording.is_hollow(tensor)
    assert not recording.is_hollow(torch.ones(2))
    with pytest.raises(RuntimeError, match="Cannot access data pointer"):
        tensor.add_(1)


def test_the_backstop_sees_operations_unless_they_go_past_it():
    seen, tensor = [], torch.ones(2)
    with recording.Backstop(lambda *operation: seen.append(operation[0])):
        tensor.neg()
        with recording.past_backstop():
            tensor.abs()
    assert seen == ["aten.neg.default"]


def test_step_hooks_can_be_left_out_hidden_and_put_back():
    optimizer, calls = torch.optim.SGD([torch.ones(1)]), []
    assert not recording.has_step_hooks(optimizer)
    assert len(recording.hook_tables(optimizer)) == 6
    optimizer.register_step_pre_hook(lambda *_: calls.append("pre"))
    optimizer.register_step_post_hook(lambda *_: calls.append("post"))
    bare = recording.without_hook_calls(torch.optim.SGD.step)
    assert recording.without_hook_calls(bare) is None
    bare(optimizer)
    with recording.step_hooks_hidden(optimizer):
        optimizer.step()
    assert not calls
    recording.with_hook_calls(bare)(optimizer)
    assert calls == ["pre", "post"]


@pytest.mark.filterwarnings("error")
def test_a_scheduler_takes_our_wrapper_for_its_own():
    optimizer = torch.optim.SGD([torch.ones(1)])
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert recording.is_schedulers_wrapper(optimizer.step)
    optimizer.step = recording.as_schedulers_wrapper(torch.optim.SGD.step, weakref.ref(optimizer))
    optimizer.step()
    scheduler.step()


def test_the_counts_grow_with_holders():
    column = [torch.ones(2)]
    before = [*recording.references(column), *recording.sharers(column)]
    held = [column[0], column[0].detach()]
    after = [*recording.references(column), *recording.sharers(held[:1])]
    assert after[0] > before[0] and after[1] > before[1]
