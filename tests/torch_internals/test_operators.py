import torch

from truestep.torch_internals.operators import (
    TorchDispatchMode,
    has_one_user,
    is_operator,
    results_in_place,
    traits_of,
    without_dispatch_modes,
    written_by,
)

aten = torch.ops.aten


def test_what_a_schema_tells():
    assert traits_of(aten.t.default).is_view and traits_of(aten._unsafe_view.default).is_view
    assert traits_of(aten.reshape.default).is_composite
    assert traits_of(aten.resize_.default).reshapes and traits_of(aten.t_.default).reshapes
    assert traits_of(aten.resize_.default).changes_storage
    assert traits_of(aten.set_.source_Tensor).changes_storage
    assert not traits_of(aten.t_.default).changes_storage
    assert traits_of(aten.add.out).has_out and not traits_of(aten.add_.Tensor).has_out
    for operator in (aten.mm.default, aten.add_.Tensor, aten._foreach_norm.Scalar):
        assert traits_of(operator).is_predictable
    erratic = [aten.nonzero, aten.randn_like, aten._local_scalar_dense, aten._linalg_check_errors]
    assert not any(traits_of(packet.default).is_predictable for packet in erratic)


def test_what_a_call_writes_and_returns():
    a, b = torch.ones(2), torch.ones(2)
    for operator, call, returned in [
        (aten.add_.Tensor, ((a, b), {}), a),
        (aten.add.out, ((b, b), {"out": a}), a),
    ]:
        assert results_in_place(operator, written_by(traits_of(operator), *call)) is returned
    lists = traits_of(aten._foreach_add_.List)
    assert lists.is_over_lists and lists.returns_written
    assert written_by(lists, ([a], [b]), {})[0][0] is a


def test_a_view_is_a_second_user():
    tensor = torch.ones(4)
    assert has_one_user(tensor)
    view = tensor.detach()[1:]
    assert not has_one_user(tensor) and not has_one_user(view)


def test_operators_are_told_from_functions():
    assert is_operator(aten.add) and is_operator(aten.add.Tensor)
    assert not is_operator(torch.add) and not is_operator(torch.Tensor.add)


def test_dispatch_modes_can_be_left_out_while_function_modes_stay():
    class Refusing(TorchDispatchMode):
        def __torch_dispatch__(self, *_, **__):
            raise AssertionError

    with Refusing(), without_dispatch_modes(), torch.device("meta"):
        assert torch.zeros(2).is_meta
