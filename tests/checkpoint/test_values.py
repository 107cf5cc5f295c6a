"""Plain values come back with their types, or are refused with their path."""

import argparse
import datetime
import enum
import pathlib
import random
import types
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple

import numpy as np
import pytest
import torch
from safetensors import safe_open

import truestep as ts
from tests.checkpoint.runs import assert_identical, make_run
from truestep.checkpoint.storage import writer
from truestep.checkpoint.storage.memory import DTYPES

VALUES = {
    "scalars": [None, True, 0, -(2**70), 2**53 + 1, 0.1, -0.0, 5e-324, 1 - 2j, "é\x00\ud800"],
    "not finite": (float("inf"), float("-inf"), float("nan"), complex("nan-infj")),
    "keys": {1: "int", "1": "str", (2, "b"): "tuple", None: 0, 1.5: 1, b"k": 2},
    "like our tags": {"tensor": "x", "dict": {"tuple": []}},
    "bytes": [b"", b"\x00\xff", bytes(range(256)) * 9, bytearray(b"ab")],
    "numpy": [np.float32(0.1), np.float64(0.1), np.int64(-3), np.bool_(True), np.str_("ab")],
    "arrays": [np.arange(900.0).reshape(30, 30).T[:2, :3], np.array(3), np.zeros((0, 2), ">i2")],
    "large array": np.arange(624, dtype=np.uint32),
    "namespaces": argparse.Namespace(lr=1e-3, inner=types.SimpleNamespace(shape=(1, 2))),
    "containers": [OrderedDict(b=1, a=2), Counter([3, 3]), defaultdict(list, a=[]), deque([1], 3)],
    "sets": [{1}, frozenset(["a"]), set(), (), {}, range(2, 9, 3)],
    "torch": [torch.bfloat16, torch.device("cuda:1"), torch.Size([2, 3]), torch.__version__],
    "other": [pathlib.Path("a/b"), datetime.datetime(2020, 1, 2, 3), datetime.timedelta(1, 2, 3)],
    "tensors": [
        torch.tensor(2.5),
        torch.empty(0, 3),
        torch.arange(12.0).view(3, 4)[:, ::2],
        torch.arange(3).expand(2, 3),
        torch.tensor([1 + 2j]).conj(),
        torch.eye(3).to_sparse(),
    ],
}


@pytest.mark.parametrize("name", VALUES)
def test_a_value_comes_back_as_it_was(tmp_path, name):
    ts.save(tmp_path, {name: VALUES[name]})
    assert_identical(ts.load(tmp_path)[name], VALUES[name])


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_keeps_its_bits_and_every_file_opens_with_safetensors(tmp_path):
    wanted = ("float", "bfloat", "complex", "int8", "int16", "int32", "int64", "uint8", "uint64")
    bits = torch.randint(
        256, (3, 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    tensors = {n: bits.clone().view(dtype) for n, dtype in DTYPES.items() if n.startswith(wanted)}
    tensors |= {"bool": bits > 100, "odd length": bits[0, :3].clone()}
    ts.save(tmp_path, {"t": tensors})
    assert_identical(ts.load(tmp_path)["t"], tensors)
    (path,) = tmp_path.glob("*.safetensors")
    with safe_open(path, "pt") as file:
        for name, tensor in tensors.items():
            found = file.get_tensor(f"t/{name}")
            assert torch.equal(
                found.flatten().view(torch.uint8), tensor.flatten().view(torch.uint8)
            )
        assert file.get_tensor("t/complex128").shape == (3, 1, 2)
        assert file.get_tensor("t/bfloat16").dtype == torch.bfloat16


def test_a_tied_tensor_is_stored_once_and_state_is_keyed_by_name(tmp_path):
    run = make_run(0, 1)
    ts.save(tmp_path, run)
    with safe_open(next(tmp_path.glob("*.safetensors")), "pt") as file:
        assert "model/head.weight" not in set(file.keys())
        expected = run["optimizer"].state[run["model"].c.bias]["exp_avg"]
        assert torch.equal(file.get_tensor("optimizer/state/c.bias/exp_avg"), expected)


def test_sharing_and_layout_survive(tmp_path):
    column_major = torch.randn(3, 4).T
    ts.save(tmp_path, {"pair": [column_major, column_major, column_major.T]})
    first, second, third = ts.load(tmp_path)["pair"]
    assert first is second and first.stride() == (1, 4)
    assert torch.equal(third, column_major.T)


def test_paths_that_collide_keep_their_own_tensors(tmp_path):
    value = {"a/b": torch.ones(1), "a": {"b": torch.zeros(1)}, 1: torch.ones(2), "1": torch.ones(3)}
    ts.save(tmp_path, {"v": value, "__metadata__": torch.ones(4)})
    assert_identical(dict(ts.load(tmp_path)), {"v": value, "__metadata__": torch.ones(4)})


def test_tensors_larger_than_a_slab_and_spread_over_files(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_HEADER_BYTES", 150)
    base = torch.randn(2, 1100, 1000)
    value = [base, base.permute(0, 2, 1), base[:, :, ::2], torch.randn(5), torch.randn(6)]
    ts.save(tmp_path, {"v": value})
    assert len(list(tmp_path.glob("*.safetensors"))) == 3
    assert_identical(ts.load(tmp_path)["v"], value)


def test_saving_leaves_a_storage_resizable(tmp_path):
    tensor = torch.ones(4)
    ts.save(tmp_path, {"t": tensor})
    ts.load(tmp_path, {"t": tensor})
    assert tensor.untyped_storage().resizable()


def test_everything_that_cannot_be_stored_is_listed_and_nothing_is_written(tmp_path):
    cycle, deep, freed = [], [], torch.ones(3)
    cycle.append(cycle)
    freed.untyped_storage().resize_(0)
    for _ in range(5000):
        deep = [deep]
    bad = {
        "function": lambda: 0,
        "enum": enum.Enum("Kind", {"a": object()}).a,
        "dimensions": torch.ones([1] * 65),
        "record": namedtuple("Record", "x")(1),
        "objects": np.array([None]),
        "meta": torch.empty(2, device="meta"),
        "keyed": {torch.ones(1): 1},
        "freed": freed,
        "cycle": cycle,
        "deep": deep,
    }
    with pytest.raises(ts.TruestepError) as caught:
        ts.save(tmp_path / "new", {"config": [bad]})
    for name in bad:
        assert f"\n  config/0/{name}" in str(caught.value)
    assert not list(tmp_path.iterdir())


def test_the_deepest_value_that_saves_also_loads(tmp_path):
    value = 1
    for _ in range(100):
        value = OrderedDict({1: value})
    ts.save(tmp_path, {"v": value})
    assert ts.load(tmp_path)["v"] == value
    with pytest.raises(ts.TruestepError, match="more than 100 levels"):
        ts.save(tmp_path, {"v": [value]})


def test_random_trees(tmp_path):
    draw = random.Random(0)
    leaves = [leaf for key in ("scalars", "bytes", "numpy", "tensors") for leaf in VALUES[key]]

    def tree(depth):
        if not depth or draw.random() < 0.2:
            return draw.choice(leaves)
        items = [tree(depth - 1) for _ in range(draw.randrange(4))]
        keys = draw.sample(["a", "tensor", "", 0, -1, (1,)], len(items))
        return draw.choice([items, tuple(items), dict(zip(keys, items))])

    value = [tree(5) for _ in range(100)]
    ts.save(tmp_path, {"v": value})
    assert_identical(ts.load(tmp_path)["v"], value)


@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_a_quantized_tensor_is_refused_with_its_name_and_a_way_out(tmp_path):
    value = {"layer": {"weight": torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8)}}
    for call in (lambda: ts.save(tmp_path, value), lambda: ts.load(value)):
        with pytest.raises(ts.TruestepError, match=r"layer/weight.* a quantized .* dequantize\(\)"):
            call()
