import torch

from truestep.torch_internals.subclasses import hollow_tensor


class Wrapped(torch.Tensor):
    def __new__(cls, *_):
        raise AssertionError("the subclass's own code ran")

    __init__ = __torch_dispatch__ = classmethod(__new__)


def test_a_hollow_tensor_is_made_without_the_code_of_its_class():
    tensor = hollow_tensor(Wrapped, [2, 3], torch.bfloat16, torch.device("cpu"))
    assert (type(tensor), tensor.shape, tensor.dtype) == (Wrapped, (2, 3), torch.bfloat16)
    assert vars(tensor) == {}
