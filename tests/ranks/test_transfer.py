import itertools
from unittest import mock

import torch
import torch.distributed as dist

from tests.shard.pool import on_ranks
from truestep.ranks import (
    Communicator,
    Cut,
    CutTensor,
    Transfer,
    cut_evenly,
    recut,
    transfer,
)


@on_ranks(3)
def test_any_dtype_and_strides_travel_packed_or_in_place_over_many_rounds(group):
    comm, generator = Communicator.of(group), torch.Generator().manual_seed(0)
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
    comm, whole = Communicator.of(group), torch.arange(23.0 * 7).view(23, 7)
    for tensor in (whole, whole.t()):
        cuts = [cut_evenly([torch.empty(before), tensor], 4)[1] for before in (2, 50, 600)]
        cuts.append(Cut.whole(tensor, 1))
        for old, new in itertools.permutations(cuts, 2):
            part = CutTensor(old.copy_of_piece(tensor, comm.rank), old, comm.rank)
            with mock.patch.object(transfer, "assemble", None):
                assert torch.equal(recut(comm, part, new), new.piece(tensor, comm.rank))
