from unittest import mock

import pytest

import truestep as ts
from tests.shard.pool import TIMEOUT, on_ranks
from truestep.ranks import (
    Rendezvous,
    rendezvous,
)
from truestep.torch_internals.distributed import timeout_of


@on_ranks(3)
def test_a_meeting_carries_long_values_and_knows_its_call(group):
    assert timeout_of(group) == TIMEOUT
    with mock.patch.object(rendezvous, "_CHUNK", 64), Rendezvous(group, "a test") as together:
        numbers = list(range(300 * group.rank(), 300 * (group.rank() + 1)))
        assert together.exchange(numbers, lambda found: sum(map(sum, found))) == sum(range(900))
    with (
        pytest.raises(ts.TruestepError, match="the call: save on rank 0; load on ranks 1, 2"),
        Rendezvous(group, "load" if group.rank() else "save") as together,
    ):
        together.require_same({})
