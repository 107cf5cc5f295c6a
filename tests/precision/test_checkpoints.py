"""`ts.load` between widths of state."""

import pytest
import torch

import truestep as ts
from tests.precision.runs import distance, encodings, movement, run, weights
from tests.sameness import assert_identical, contents

KINDS = {
    "int8": lambda params: ts.optim.AdamW(params, state_dtype="int8"),
    "bfloat16": lambda params: ts.optim.AdamW(params, state_dtype=torch.bfloat16),
    "built-in": ts.optim.AdamW,
    "torch": torch.optim.AdamW,
    "fused": lambda params: ts.fuse(torch.optim.AdamW(params)),
    "fused int8": lambda params: ts.fuse(torch.optim.AdamW(params), state_dtype="int8"),
    "fused bfloat16": lambda params: ts.fuse(torch.optim.AdamW(params), state_dtype="bfloat16"),
}
QUICK = [("int8", "torch"), ("torch", "int8"), ("int8", "int8"), ("fused int8", "fused int8")]


def make(kind):
    model = torch.nn.ParameterList(weights())
    return {"model": model, "optimizer": KINDS[kind](model.parameters())}


def width(kind):
    return next((name for name in ("int8", "bfloat16") if name in kind), "float32")


def stored_dtypes(optimizer):
    return [
        {key: value.dtype for key, value in state.items() if value.ndim}
        for state in optimizer.state.values()
    ]


@pytest.mark.parametrize(
    ("source", "target"),
    [
        pytest.param(source, target, marks=[] if (source, target) in QUICK else pytest.mark.slow)
        for source in KINDS
        for target in KINDS
    ],
)
def test_a_load_keeps_the_live_width_and_converts_only_when_asked(source, target, tmp_path):
    saved, loaded = make(source), make(target)
    run(saved["optimizer"], 3)
    ts.save(tmp_path / "run", saved)
    converts = width(source) != width(target)
    if converts:
        with pytest.raises(ts.TruestepError, match=f"(?s){width(source)}.*{width(target)}.*cast="):
            ts.load(tmp_path / "run", loaded)
        assert not loaded["optimizer"].state
    ts.load(tmp_path / "run", loaded, cast=converts)
    assert bool(encodings(loaded["optimizer"])) == (width(target) == "int8") or "fused" in target
    found, expected = (run(each["optimizer"], 3, 3) for each in (loaded, saved))
    assert stored_dtypes(found) == stored_dtypes(run(make(target)["optimizer"], 1))
    assert distance(movement(found), movement(expected)) < 0.02
    if source == target:
        assert_identical(contents(found), contents(expected))


def test_codes_load_beside_weights_of_another_layout(tmp_path):
    saved, loaded = make("int8"), make("int8")
    for param in loaded["model"]:
        param.data = param.data.contiguous() if param.shape[0] == 61 else param.t().contiguous().t()
    run(saved["optimizer"], 2)
    ts.save(tmp_path / "run", saved)
    ts.load(tmp_path / "run", loaded)
    assert_identical(*(contents(run(each["optimizer"], 2, 2)) for each in (loaded, saved)))


def test_a_later_version_of_the_format_is_refused():
    optimizer = run(make("int8")["optimizer"], 1)
    saved = optimizer.state_dict()
    saved["state"][0] = {k.replace("_v1", "_v2"): v for k, v in saved["state"][0].items()}
    with pytest.raises(ts.TruestepError, match="version 2 of the 8-bit format"):
        optimizer.load_state_dict(saved)


@pytest.mark.parametrize("kind", ["int8", pytest.param("fused int8", marks=pytest.mark.slow)])
def test_the_codes_of_a_grown_parameter_keep_their_values(kind, tmp_path):
    saved, grown = make(kind), torch.nn.ParameterList([*weights()[:3], torch.zeros(75, 97)])
    run(saved["optimizer"], 2)
    ts.save(tmp_path / "run", saved)
    optimizer = KINDS[kind](grown.parameters())
    ts.load(tmp_path / "run", {"model": grown, "optimizer": optimizer}, grow=True)
    run(saved["optimizer"], 1, 2)
    for param, old in zip(grown, saved["model"]):
        param.grad = torch.zeros_like(param)
        param.grad[: len(old)] = old.grad
    optimizer.step()
    start = weights()[3]
    assert distance(grown[3][:70] - start, saved["model"][3] - start) < 0.01
    assert encodings(optimizer, 3) and not grown[3][70:].any()


def in_bfloat16(params, kind, **storage):
    model = torch.nn.ParameterList(params).bfloat16()
    if kind == "built-in":
        return {"model": model, "optimizer": ts.optim.AdamW(model.parameters(), **storage)}
    optimizer = torch.optim.AdamW(model.parameters())
    return {"model": model, "optimizer": ts.fuse(optimizer, **storage) if storage else optimizer}


@pytest.mark.parametrize(
    ("kind", "masters"),
    [("built-in", "split")]
    + [pytest.param("fused", masters, marks=pytest.mark.slow) for masters in (True, "split")],
)
def test_masters_grow_with_their_parameter(kind, masters, tmp_path):
    saved = in_bfloat16(weights()[:1], kind, master_weights=masters)
    grown = in_bfloat16([torch.ones(75, 97)], kind, master_weights=masters)
    run(saved["optimizer"], 2)
    ts.save(tmp_path / "run", saved)
    ts.load(tmp_path / "run", grown, grow=True)
    key = "master" if masters is True else "master_remainder"
    old, new = (each["optimizer"].state[each["model"][0]][key] for each in (saved, grown))
    assert torch.equal(new[:70], old) and (new[70:] == (masters is True)).all()
    run(grown["optimizer"], 1)


@pytest.mark.parametrize(
    "storage",
    [
        {"master_weights": "split", "state_dtype": "int8"},
        pytest.param({"master_weights": True}, marks=pytest.mark.slow),
        pytest.param({"state_dtype": "float32"}, marks=pytest.mark.slow),
    ],
)
def test_a_fused_optimizers_float32_moments_are_cast_for_the_plain_class(storage, tmp_path):
    saved, plain = in_bfloat16(weights(), "fused", **storage), in_bfloat16(weights(), "torch")
    run(saved["optimizer"], 2)
    ts.save(tmp_path / "run", saved)
    ts.load(tmp_path / "run", plain, cast=True)
    for old, new in zip(saved["model"], plain["model"]):
        expected = saved["optimizer"].state[old]["exp_avg"].bfloat16()
        assert torch.equal(plain["optimizer"].state[new]["exp_avg"], expected)
    run(plain["optimizer"], 1, 2)
