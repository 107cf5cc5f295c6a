from collections import OrderedDict

import torch
from torch import nn

from truestep.torch_internals import state_dicts


def test_module_versions_reach_the_loader():
    seen = []
    norm = nn.BatchNorm1d(2)
    norm.register_load_state_dict_pre_hook(
        lambda _, __, ___, versions, *rest: seen.append(versions)
    )
    assert state_dicts.module_versions(norm.state_dict()) == {"": {"version": 2}}
    bare = OrderedDict(norm.state_dict())
    assert state_dicts.module_versions(bare) is None
    state_dicts.set_module_versions(bare, {"": {"version": 7}})
    norm.load_state_dict(bare)
    assert seen == [{"version": 7}]


def test_own_loaders_are_told_from_torchs():
    class Custom(nn.Linear):
        def _load_from_state_dict(self, *arguments):
            pass

    plain = [nn.Linear(1, 1), nn.BatchNorm2d(1), nn.InstanceNorm1d(1)]
    assert not any(map(state_dicts.has_own_loader, plain))
    assert state_dicts.has_own_loader(Custom(1, 1))


def test_load_hooks_are_seen():
    module = nn.Linear(1, 1)
    module.register_load_state_dict_pre_hook(print)
    module.register_load_state_dict_post_hook(repr)
    assert state_dicts.module_load_hooks(module) == [print, repr]
    for register in ("register_load_state_dict_pre_hook", "register_load_state_dict_post_hook"):
        optimizer = torch.optim.SGD(module.parameters())
        assert not state_dicts.has_load_hooks(optimizer)
        getattr(optimizer, register)(print)
        assert state_dicts.has_load_hooks(optimizer)
