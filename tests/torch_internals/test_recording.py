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
    names = []

    class Naming(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            names.append(recording.function_name(func))
            return func(*args, **kwargs or {})

    optimizer = torch.optim.SGD([p := torch.ones(2)], foreach=True)
    with Naming():
        p.grad = torch.ops.aten.neg.default(p)
        optimizer.step()
    assert names[:2] == ["torch.ops.aten.neg.default", "grad="]
    assert {*recording.BOOKKEEPING, "grad", f"{recording.FOREACH}add_"} <= set(names)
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


def test_the_wrappers_of_torch_compile():
    def plain():
        pass

    assert recording.is_compiled(torch.compile(plain, backend="eager"))
    for wrapper in (torch.compiler.disable(plain), torch._disable_dynamo(plain)):
        assert not recording.is_compiled(wrapper)
        assert recording.kept_from_compiling(wrapper) is plain
    assert recording.kept_from_compiling(plain) is None


def test_which_functions_are_operators_and_which_only_answer():
    operators = (torch.add, torch.norm, torch.linalg.norm, torch.special.erf, torch.nn.init.zeros_)
    assert {each.__module__ for each in operators} <= recording.OPERATOR_MODULES
    for each in (torch.no_grad, torch.autocast, torch.autograd.profiler.record_function):
        assert each.__module__.startswith(recording.PURE_MODULES)
    answers = [torch.is_grad_enabled, torch.get_default_dtype, torch.compiler.is_compiling]
    others = [torch.is_complex, torch.get_rng_state, torch.manual_seed, torch.save]
    for each in (*answers, *others):
        is_python = hasattr(each, "__code__")
        assert recording.is_query(each.__module__, each.__name__, is_python) == (each in answers)


def test_the_function_inside_no_grad_is_found():
    def step(): ...

    assert recording.without_no_grad(torch.no_grad()(step)) is step
    assert recording.without_no_grad(torch.enable_grad()(step)) is None
    assert recording.without_no_grad(step) is None
