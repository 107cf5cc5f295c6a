import torch
from torch import nn

from truestep.torch_internals import conversion


def test_parse_to():
    parsed = conversion.parse_to("meta", torch.half, memory_format=torch.channels_last)
    assert parsed == (torch.device("meta"), torch.half, False, torch.channels_last)


def test_apply_to_tensors_passes_the_registered_objects_and_keeps_a_buffer_as_returned():
    module, seen, new = nn.BatchNorm1d(2), [], torch.ones(2)
    registered = [*module.parameters(), *module.buffers()]
    conversion.apply_to_tensors(module, lambda tensor: seen.append(tensor) or new)
    assert list(map(id, seen)) == list(map(id, registered))
    assert module.running_mean is new


def test_can_set_data():
    assert conversion.can_set_data(torch.ones(1), torch.ones(2, dtype=torch.half))
    assert not conversion.can_set_data(torch.ones(1), torch.ones(1, device="meta"))


def test_storage_id_tells_views_from_copies_on_the_meta_device_too():
    for base in (torch.ones(4), torch.ones(4, device="meta")):
        view, copy = nn.Parameter(base[1:]), base.clone()
        assert conversion.storage_id(base) == conversion.storage_id(view)
        assert conversion.storage_id(base) != conversion.storage_id(copy)
    assert conversion.storage_id(torch.eye(2).to_sparse()) is None


def test_gradient_hooks_can_be_handed_on():
    old, new = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))
    old.register_hook(lambda grad: grad * 3)
    old.register_post_accumulate_grad_hook(lambda tensor: tensor.grad.add_(1) and None)
    for name, hooks in conversion.gradient_hooks(old).items():
        setattr(new, name, hooks)
    new.sum().backward()
    assert new.grad == 4


def test_has_foreach_kernels():
    assert conversion.has_foreach_kernels(torch.device("cuda"))
    assert not conversion.has_foreach_kernels(torch.device("meta"))
