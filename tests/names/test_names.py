import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import truestep as ts
from truestep import names


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(7, 3)
        self.module = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
        self.again = self.module[0]
        self.head = nn.Linear(3, 7, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("mask", torch.ones(2), persistent=False)

    def get_extra_state(self):
        return "extra"


def wrapped(net):
    net.module[1] = torch.compile(checkpoint_wrapper(net.module[1]))
    net.module = checkpoint_wrapper(nn.DataParallel(net.module))
    return torch.compile(nn.DataParallel(net))


def identities(named):
    return [(name, id(tensor)) for name, tensor in named]


def test_names_and_order_are_torchs_without_deduplication():
    net = Net()
    parameters = identities(net.named_parameters(remove_duplicate=False))
    buffers = identities(net.named_buffers(remove_duplicate=False))
    assert identities(names.named_tensors(net).items()) == parameters + buffers
    assert identities(names.named_tensors(net, buffers=False).items()) == parameters
    assert identities(names.named_tensors(net, parameters=False).items()) == buffers
    assert [slot.name for slot in names.slots(net) if not slot.persistent] == ["mask"]


def test_ties():
    assert ts.ties(Net()) == [
        ("embed.weight", "head.weight"),
        ("module.0.weight", "again.weight"),
        ("module.0.bias", "again.bias"),
    ]
    with pytest.raises(TypeError, match=r"expected a torch.nn.Module, but got dict"):
        ts.ties({})


def test_wrappers_at_any_depth_do_not_count_but_a_child_called_module_does():
    net = Net()
    before, keys = identities(names.named_tensors(net).items()), list(net.state_dict())
    outer = wrapped(net)
    assert identities(names.named_tensors(outer).items()) == before
    assert names.unwrap(outer) is net
    assert sorted(names.state_dict_names(outer).values()) == sorted(keys)
    assert names.state_dict_names(outer)["_orig_mod.module._extra_state"] == "_extra_state"


def test_a_name_that_a_wrapper_repeats_is_refused():
    outer = nn.DataParallel(nn.Linear(2, 2))
    outer.bias = nn.Parameter(torch.zeros(1))
    with pytest.raises(ts.TruestepError, match="both register bias"):
        names.slots(outer)


def test_a_child_that_refers_to_its_parent_ends_the_walk():
    net = nn.Sequential(nn.Linear(2, 2))
    net[0].parent = net
    assert list(names.named_tensors(net)) == ["0.weight", "0.bias"]


def move_to_the_next_module(net):
    net[1].bias = net[0].bias
    del net[0].bias


@pytest.mark.parametrize(
    "change",
    [
        lambda net: net.__delitem__(0),
        lambda net: net.append(nn.ReLU()),
        lambda net: setattr(net[0], "weight", nn.Parameter(net[0].weight.data)),
        lambda net: setattr(net[0], "bias", None),
        lambda net: net[1].register_buffer("new", torch.ones(1)),
        move_to_the_next_module,
    ],
)
def test_a_snapshot_notices_every_change_of_structure(change):
    net = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    snapshot = names.Snapshot(net)
    net.double()
    assert snapshot.is_current()
    change(net)
    assert not snapshot.is_current()


def test_a_mismatch_lists_every_name_with_its_side_and_shape():
    left = {"a": torch.ones(2), "b": torch.ones(3), "c": torch.ones(())}
    names.require_match(left, dict(reversed(left.items())), ("x", "y"))
    with pytest.raises(ts.TruestepError) as error:
        names.require_match(left, {"b": (3, 1), "c": (), "d": [4]}, ("one", "two"), "Do this.")
    assert str(error.value).splitlines()[1:] == [
        "  a: only in one, shape (2,)",
        "  d: only in two, shape (4,)",
        "  b: shape (3,) in one, but (3, 1) in two",
        "Do this.",
    ]


def test_same_values():
    values = torch.tensor([1.0, torch.nan])
    assert names.same_values(values, values.clone())
    assert not names.same_values(values, values.flip(0))
    assert not names.same_values(values, values.double())
    assert not names.same_values(values, values.to("meta"))
