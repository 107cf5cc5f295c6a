"""Several ranks each write pieces, and a reader gets any region back."""

import json
import math
import random
from itertools import pairwise, product

import pytest
import torch

import truestep as ts
from tests.checkpoint.runs import assert_identical
from truestep.checkpoint.storage import reader
from truestep.checkpoint.storage.folder import transaction
from truestep.checkpoint.storage.pieces import Piece
from truestep.checkpoint.storage.reader import Checkpoint
from truestep.checkpoint.storage.regions import Box, Span
from truestep.checkpoint.storage.source import Entry
from truestep.checkpoint.storage.writer import Writer, commit
from truestep.errors import DamagedCheckpointError


def save_from_ranks(folder, values, per_rank=False):
    with transaction(folder) as current:
        fragments = []
        for rank, value in enumerate(values):
            part = Writer(rank)
            part.add("v", Entry("value", value), per_rank)
            fragments.append(json.loads(json.dumps(part.write(folder, current.save_id))))
        commit(current, fragments)


def cut(tensor, region):
    if isinstance(region, Span):
        return tensor.flatten()[region.start : region.stop]
    return tensor[tuple(slice(start, start + size) for start, size in zip(*region))]


def pieces(tensor, regions):
    return [Piece(cut(tensor, region), tuple(tensor.shape), region) for region in regions]


def ranges(draw, size, count):
    return list(pairwise([0, *sorted(draw.randint(0, size) for _ in range(count - 1)), size]))


def split(draw, shape, kind):
    if kind is Span:
        return [Span(*pair) for pair in ranges(draw, math.prod(shape), 3)]
    grid = product(*(ranges(draw, size, draw.randint(1, 2)) for size in shape))
    return [Box(tuple(a for a, _ in cell), tuple(b - a for a, b in cell)) for cell in grid]


@pytest.mark.parametrize("written", [Span, Box])
@pytest.mark.parametrize("shape", [(), (0, 3), (13,), (5, 7), (4, 3, 5), (2, 1, 3, 4)])
def test_any_region_is_read_from_any_pieces(tmp_path, monkeypatch, shape, written):
    monkeypatch.setattr(reader, "CHUNK", 48)
    draw = random.Random(str(shape))
    tensor = torch.arange(math.prod(shape), dtype=torch.float32).view(shape) + 1
    for _ in range(3):
        save_from_ranks(tmp_path, pieces(tensor, split(draw, shape, written)))
        assert_identical(ts.load(tmp_path)["v"], tensor)
        with Checkpoint(tmp_path) as checkpoint:
            stored = checkpoint.entry("v").state
            for region in [r for kind in (Span, Box) * 5 for r in split(draw, shape, kind)]:
                stored.expect(region)
                assert torch.equal(stored.read(region=region), cut(tensor, region))
                strided = torch.zeros(*region.sizes, 2, dtype=torch.float64)
                stored.read_into(strided[..., 0], region)
                assert torch.equal(strided[..., 0], cut(tensor, region).double())
                assert not strided[..., 1].any()


def test_a_range_needs_only_its_own_bytes(tmp_path):
    tensor = torch.randn(1000)
    save_from_ranks(tmp_path, pieces(tensor, [Span(0, 400), Span(400, 1000)]))
    second = sorted(tmp_path.glob("*.safetensors"))[1]
    second.write_bytes(bytes(second.stat().st_size))
    with Checkpoint(tmp_path) as checkpoint:
        stored = checkpoint.entry("v").state
        stored.expect(Span(10, 400))
        checkpoint.verify()
        assert torch.equal(stored.read(region=Span(10, 400)), tensor[10:400])
        stored.expect(Span(10, 401))
        with pytest.raises(DamagedCheckpointError, match=second.name):
            checkpoint.verify()


def test_of_what_several_ranks_hold_the_lowest_ranks_is_kept(tmp_path):
    a, step = torch.randn(3), torch.tensor(2.0)
    values = [{"a": pieces(a + rank, [Span(0, 3)])[0], "step": step + rank} for rank in range(2)]
    save_from_ranks(tmp_path, values)
    assert_identical(ts.load(tmp_path)["v"], {"a": a, "step": step})


@pytest.mark.parametrize("step", [1, -1])
def test_a_tensor_that_only_some_ranks_have_sharded_is_never_committed(tmp_path, step):
    tensor = torch.randn(4)
    with pytest.raises(ts.TruestepError, match="v: its pieces do not make up the shape"):
        save_from_ranks(tmp_path, [tensor, *pieces(tensor, [Span(0, 2)])][::step])


@pytest.mark.parametrize(
    "regions",
    [
        [Span(0, 5), Span(6, 12)],
        [Span(0, 7), Span(6, 11)],
        [Box((0, 0), (2, 4)), Box((1, 0), (1, 4))],
    ],
)
def test_gaps_and_overlaps_are_never_committed(tmp_path, regions):
    ts.save(tmp_path, {"v": "old"})
    with pytest.raises(ts.TruestepError, match="v: its pieces do not make up the shape"):
        save_from_ranks(tmp_path, pieces(torch.randn(3, 4), regions))
    assert ts.load(tmp_path) == {"v": "old"} and len(list(tmp_path.iterdir())) == 1


def test_an_entry_may_differ_by_rank(tmp_path):
    values = [{"at": rank, "state": torch.full((rank + 1,), rank)} for rank in range(3)]
    save_from_ranks(tmp_path, values, per_rank=True)
    with Checkpoint(tmp_path) as checkpoint:
        assert checkpoint.ranks("v") == 3
        assert checkpoint.entry("v", 2).state["state"].read().tolist() == [2, 2, 2]
    assert ts.load(tmp_path).report.unused == ["v"]
    with pytest.raises(ts.TruestepError, match="each of 3 ranks saved its own"):
        ts.load(tmp_path, {"v": None})
