"""The exchanges between ranks by themselves, and what they need of torch."""

import itertools
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import truestep as ts
from tests.shard.pool import TIMEOUT, on_ranks
from truestep.ranks import (
    Communicator,
    Cut,
    CutTensor,
    Rendezvous,
    Transfer,
    cut_evenly,
    recut,
    rendezvous,
    transfer,
)
from truestep.torch_internals.distributed import local_box, local_part, timeout_of

CPU = torch.device("cpu")


@on_ranks(3)
def test_any_dtype_and_strides_travel_packed_or_in_place_over_many_rounds(group):
    comm, generator = Communicator.of(group, CPU), torch.Generator().manual_seed(0)
    dtypes = [torch.float32, torch.int16, torch.bfloat16, torch.bool, torch.complex128]
    expected, bases, segments = [], [], []
    for index in range(40):
        values = torch.randint(1, 99, (index + 1, 6), generator=generator).to(dtypes[index % 5])
        owner, is_strided = index % 3, (index + comm.rank) % 4 == 0
        bases.append(torch.zeros(index + 1, 12 if is_strided else 6, dtype=values.dtype))
        view = bases[-1][:, ::2] if is_strided else bases[-1]
        segments.append((owner, view.copy_(values) if owner == comm.rank else view))
        expected.append(values)
    with (
        mock.patch.multiple(transfer, LARGE=256, PACKED=900, _CHUNK=500),
        mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as batches,
    ):
        way = Transfer(comm, segments, in_flight=3000)
        way.run()
    for (_, found), values, base in zip(segments, expected, bases):
        assert torch.equal(found, values) and base.count_nonzero() == values.numel()
    wires = [op.tensor for call in batches.call_args_list for op in call.args[0]]
    assert batches.call_count > 3 and max(wire.nbytes for wire in wires) <= 500
    assert {wire.data_ptr() for wire in wires} & {base.data_ptr() for base in bases}
    assert way.bytes_sent == 2 * sum(values.nbytes for values in expected[comm.rank :: 3])


@on_ranks(4)
def test_pieces_go_from_any_cut_to_any_other_with_no_whole_tensor_between(group):
    comm, whole = Communicator.of(group, CPU), torch.arange(23.0 * 7).view(23, 7)
    for tensor in (whole, whole.t()):
        cuts = [cut_evenly([torch.empty(before), tensor], 4)[1] for before in (2, 50, 600)]
        cuts.append(Cut.whole(tensor, 1))
        for old, new in itertools.permutations(cuts, 2):
            part = CutTensor(old.copy_of_piece(tensor, comm.rank), old, comm.rank)
            with mock.patch.object(transfer, "assemble", None):
                assert torch.equal(recut(comm, part, new), new.piece(tensor, comm.rank))


@on_ranks(3)
def test_reductions_combine_as_over_one_tensor(group):
    rank = group.rank()
    totals = torch.tensor([[rank + 1.0] * 3, [math.nan if rank == 1 else rank] * 3]).double()
    Communicator.of(group, CPU).combine(totals, ["maximum", "add", "minimum"])
    assert totals[0].tolist() == [3, 6, 1] and totals[1].isnan().all()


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


@on_ranks(4)
def test_where_the_part_of_a_dtensor_lies(group):
    mesh, whole = init_device_mesh("cpu", (2, 2)), torch.arange(8.0 * 5).view(8, 5)
    for placements in [
        [Shard(0), Shard(0)],
        [Shard(1), Shard(0)],
        [Replicate(), Shard(1)],
        [_StridedShard(0, split_factor=2), Shard(0)],  # FSDP2 over tensor parallelism
    ]:
        tensor = distribute_tensor(whole, mesh, placements, src_data_rank=None)
        index = tuple(slice(start, start + size) for start, size in zip(*local_box(tensor)))
        assert torch.equal(whole[index], local_part(tensor))
    for placements in [[Partial(), Replicate()], [_StridedShard(0, split_factor=2), Replicate()]]:
        assert local_box(distribute_tensor(whole, mesh, placements, src_data_rank=None)) is None
