import random

import pytest
import torch

from truestep.cli.measure import WORKLOADS
from truestep.ranks import assign_owners, cut_evenly


def random_tensor(draw):
    shape = [draw.choice([1, 2, 3, 5, 17, 64]) for _ in range(draw.randint(0, 2))] + [2]
    draw.shuffle(shape)
    order = draw.sample(range(len(shape)), len(shape))
    tensor = torch.empty_permuted(shape, order if draw.random() < 0.5 else sorted(order))
    tensor.as_strided((tensor.numel(),), (1,)).copy_(torch.arange(tensor.numel()))
    return tensor


@pytest.mark.parametrize("seed", range(20))
def test_pieces_are_views_that_cover_each_tensor_once_in_the_order_of_its_memory(seed):
    draw = random.Random(seed)
    tensors, ranks = [random_tensor(draw) for _ in range(draw.randint(1, 8))], draw.randint(1, 40)
    for tensor, cut in zip(tensors, cut_evenly(tensors, ranks), strict=True):
        pieces = [cut.piece(tensor, rank) for rank in range(ranks)]
        assert [rank for rank, piece in enumerate(pieces) if piece.numel()] == cut.owners
        for rank, piece in enumerate(pieces):
            assert piece.shape == cut.shape_on(rank) and piece.numel() != 1
            assert cut.in_order(piece).is_contiguous()
            assert cut.in_order(piece).flatten().tolist() == list(cut.elements(rank))
            piece.add_(0.5)
        assert sum(map(torch.numel, pieces)) == tensor.numel() and (tensor % 1 == 0.5).all()


@pytest.mark.parametrize("ranks", [2, 3, 1024])
def test_gpt2_is_cut_evenly_to_a_vector(ranks):
    tensors = [torch.empty(shape, device="meta") for shape in WORKLOADS["large"]]
    held = [0] * ranks
    for cut in cut_evenly(tensors, ranks):
        for rank in cut.owners:
            held[rank] += len(cut.elements(rank))
            assert cut.elements(rank).start % 16 == 0
    assert all(abs(count - 124_439_808 / ranks) <= 16 for count in held)


def test_whole_tensors_go_to_the_rank_that_has_least():
    assert assign_owners([1, 9, 4, 4], [0, 0]) == [1, 0, 1, 1]
    assert assign_owners([3, 2], [10, 0, 1]) == [1, 2]
