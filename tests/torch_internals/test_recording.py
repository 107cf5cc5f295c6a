import pytest
import torch
from torch.overrides import TorchFunctionMode

from truestep.torch_internals import recording

CPU = torch.device("cpu")


@pytest.mark.parametrize("kind", [torch.Tensor, torch.nn.Parameter])
def test_a_stand_in_cannot_be_written(kind):
    tensor = recording.stand_in_factory(torch.float64, CPU, True, kind)()
    assert (type(tensor), tensor.dtype) == (kind, torch.float64)
    assert recording.is_stand_in(tensor)
    assert not recording.is_stand_in(torch.ones(2))
    with pytest.raises(RuntimeError, match="Cannot access data pointer"):
        tensor.add_(1)


def test_the_guard_sees_operations_unless_they_are_unguarded():
    seen, tensor = [], torch.ones(2)
    with recording.OperatorGuard(seen.append):
        tensor.neg()
        with recording.unguarded():
            tensor.abs()
    assert seen == ["aten.neg.default"]


def test_the_names_of_what_a_function_mode_is_given():
    names, hooked = [], []

    class Naming(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            names.append(recording.function_name(func))
            hooked.append(recording.starts_hooked_step(names[-1], args))
            return func(*args, **kwargs or {})

    optimizer = torch.optim.SGD([p := torch.ones(2)], foreach=True)
    with Naming():
        p.grad = torch.ops.aten.neg.default(p)
        optimizer.step()
    assert names[:2] == ["torch.ops.aten.neg.default", "grad="]
    assert {*recording.BOOKKEEPING, "grad", f"{recording.FOREACH}add_"} <= set(names)
    assert sum(hooked) == 1
    assert recording.function_name(torch.ops.aten.lift_fresh.default) == recording.LIFT_FRESH
    assert hasattr(torch, f"{recording.FUSED}adam_")


def test_tensors_that_something_else_holds():
    state = {key: torch.ones(2) for key in "abcd"}
    column = list(state.values())
    column[3].untyped_storage()
    assert not recording.held_elsewhere(column, False) and not recording.shares_storage(column)
    held = [column[1], column[2].detach()]
    assert (recording.held_elsewhere(column, False), recording.shares_storage(column)) == ({1}, {2})
    del held
