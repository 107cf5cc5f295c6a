import pytest
from torch import nn

from truestep import names
from truestep.names import edits


@pytest.mark.skipif(not edits.HAS_VERSIONS, reason="this Python's dicts have no versions")
def test_each_kind_of_edit_is_seen_once():
    dicts = [{"a": 1}, {"a": 1}, {}, {"a": 1}, {"a": 1}]
    watched = edits.Edits(dicts, 0)
    assert watched.changed() == []
    dicts[0]["a"] = 2
    dicts[2].update(b=1)
    dicts[3].clear()
    dicts[4]["b"] = dicts[4].pop("a")
    assert watched.changed() == watched.changed() == [0, 2, 3, 4]
    watched.accept()
    assert watched.changed() == []


@pytest.mark.parametrize(
    "change",
    [
        lambda net: setattr(net[1], "_parameters", {"new": nn.Parameter(net[0].bias)}),
        lambda net: setattr(net[1], "__dict__", vars(nn.Linear(2, 2))),
        lambda net: net[1]._modules.update(new=nn.Linear(2, 2)),
        lambda net: net.insert(0, nn.ReLU()),
    ],
)
def test_a_snapshot_tells_a_new_registry_from_other_attributes(change):
    net = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    snapshot = names.Snapshot(net)
    for _ in range(100):  # enough for Python to specialise the assignments
        net.eval().train()
        net[0].bias = net[0].bias
        net[0]._buffers = {}
        assert snapshot.is_current()
    change(net)
    assert not snapshot.is_current() and not snapshot.is_current()
