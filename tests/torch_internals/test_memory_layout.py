import torch

from truestep.backends.cpu.checks import NativeChecks
from truestep.engine import survey
from truestep.torch_internals import memory_layout


def test_the_layout_of_tensors_is_found_and_passes_the_self_test():
    assert memory_layout.find() is not None and survey.native_checks() is not None


def test_the_self_test_catches_a_wrong_layout():
    layout = memory_layout.find()
    for wrong in (
        {"offset": layout.numel},
        {"keys": layout.numel},
        {"capacity": layout.capacity - 1},
    ):
        assert not survey._agrees_with_python(NativeChecks(layout._replace(**wrong)))


def test_a_write_through_a_view_advances_the_version():
    tensor = torch.ones(4)
    before = memory_layout.version_of(tensor)
    tensor[1:].add_(1)
    assert memory_layout.version_of(tensor) == before + 1


def test_the_special_tensors_are_what_they_claim():
    negated, copy_on_write = memory_layout.special_tensors()
    assert negated.is_neg() and torch._C._is_cow_tensor(copy_on_write)
