"""Updates with rows, sums over all parameters, 8-bit state or matrix products, on several ranks."""

import math
import random
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import truestep as ts
from tests.shard.pool import like_nccl, on_ranks, quick_only, run
from tests.shard.runs import assert_same, compare, everyones, whole_state
from truestep.cli import main
from truestep.optim import matrices
from truestep.program import ELEMENTS, Axes, Slot
from truestep.program.calls import Call
from truestep.ranks import divide
from truestep.shard.declared import Declared, cut_of_slot
from truestep.torch_internals.distributed import local_part

SHAPES = [(301, 23), (9, 9), (1, 40), (40, 1), (5, 3, 17), (11, 3, 3, 3), (67, 70), (33,), (4500,)]
CHANNELS_LAST, TRANSPOSED = 5, 6


class RowNormMuon(ts.optim.Muon):
    @staticmethod
    def initial_state(param):
        return {"rows": param.new_zeros(len(param), 1)}

    @staticmethod
    def rule(param, grad, state, *, lr):
        update = ts.optim.Muon.orthogonalize(grad).flatten(1)
        state["rows"] = state["rows"].lerp(update.square().mean(1, keepdim=True), 0.5)
        update = update / (state["rows"].sqrt() + 1e-8)
        return param - lr * (update / update.norm()).view_as(param)


class GlobalNormMuon(ts.optim.Muon):
    @staticmethod
    def rule(param, grad, state, shared, *, lr):
        state["momentum_buffer"] += grad / shared.sum("squares", grad.square()).sqrt().float()
        return param - lr * ts.optim.Muon.orthogonalize(state["momentum_buffer"], eps=1.0)


def muon(kind, **options):
    def make(params):
        groups = [{"params": [p for p in params if p.ndim > 1]}]
        groups.append({"params": [p for p in params if p.ndim < 2], "use_muon": False})
        return kind(groups, lr=0.02, **options)

    return make


def of_a_package(package, name, fuse=(), **options):
    def make(params):
        kind = getattr(pytest.importorskip(package), name)
        return ts.fuse(kind(params, **options), strict=True, **dict(fuse))

    return make


OPTIMIZERS = {
    "Adafactor": lambda params: ts.optim.Adafactor(params, lr=0.1, clip_grad_norm=1.0),
    "Prodigy": lambda params: ts.optim.Prodigy(params, d0=1e-3),
    "sliced Prodigy": lambda params: ts.optim.Prodigy(params, d0=1e-3, slice_p=11),
    "Muon": muon(ts.optim.Muon, clip_grad_norm=1.0),
    "row-norm Muon": muon(RowNormMuon),
    "fused Adafactor": of_a_package("transformers", "Adafactor", beta1=0.9),
    "fused Prodigy": of_a_package("prodigyopt", "Prodigy", d0=1e-3, slice_p=3),
    "int8": lambda params: ts.optim.AdamW(params, lr=0.01, state_dtype="int8"),
    "split": lambda params: ts.optim.AdamW(params, master_weights="split", state_dtype="int8"),
    "fused int8": lambda params: ts.fuse(torch.optim.NAdam(params), state_dtype="int8"),
    "int8 Prodigy": lambda params: ts.optim.Prodigy(params, d0=1e-3, state_dtype="int8"),
    "fused int8 Prodigy": of_a_package("prodigyopt", "Prodigy", {"state_dtype": "int8"}, d0=1e-3),
    "int8 Muon": muon(ts.optim.Muon, state_dtype="int8"),
}
ELEMENTWISE = ("int8", "split", "fused int8")


def placed(group, kind):
    """The mesh and the placements of a parameter under this kind of sharding."""
    if kind == "fsdp":
        return DeviceMesh.from_group(group, "cpu"), lambda p: [Shard(0)]
    first = {"hybrid": lambda p: Replicate(), "grid": lambda p: Shard(p.ndim - 1)}[kind]
    return init_device_mesh("cpu", (2, 2)), lambda p: [first(p), Shard(0)]


def build(name, group=None, kind="plain", seed=0):
    generator = torch.Generator().manual_seed(seed)
    dtype = torch.bfloat16 if name == "split" else torch.float32
    values = [torch.randn(shape, generator=generator).to(dtype) for shape in SHAPES]
    if kind in ("plain", "zero"):
        values[CHANNELS_LAST] = values[CHANNELS_LAST].to(memory_format=torch.channels_last)
        values[TRANSPOSED] = values[TRANSPOSED].T.contiguous().T
    else:
        mesh, placements = placed(group, kind)
        values = [distribute_tensor(v, mesh, placements(v), src_data_rank=None) for v in values]
    model = nn.ParameterList(values)
    optimizer = OPTIMIZERS[name](list(model))
    return {
        "model": model,
        "optimizer": ts.shard(optimizer, group) if kind == "zero" else optimizer,
    }


def go(things, steps):
    """The gradients keep a direction, so that Prodigy's estimate grows. One misses step 1."""
    for step in steps:
        for place, p in enumerate(things["model"]):
            grad, noise = (
                torch.randn(p.shape, generator=torch.Generator().manual_seed(seed)).to(p.dtype)
                for seed in (place + 10, step + 100)
            )
            grad += noise / 2
            if isinstance(p, DTensor):
                grad = distribute_tensor(grad, p.device_mesh, p.placements, src_data_rank=None)
            p.grad = None if (place, step) == (1, 1) else grad
        things["optimizer"].step()
    return things


def weights(things):
    return [(p.full_tensor() if isinstance(p, DTensor) else p).detach() for p in things["model"]]


def assert_follows(found, expected, name, same_blocks=True, fused_fraction=1):
    explanation = ts.explain(found["optimizer"])
    assert explanation.fused_fraction == fused_fraction, explanation
    if "int8" in name and not same_blocks:
        for one, other, start in zip(weights(found), weights(expected), weights(build(name))):
            assert (one - other).norm() <= 0.08 * (other - start).norm()
    elif name == "split" and not same_blocks:
        torch.testing.assert_close(weights(found), weights(expected), atol=1e-3, rtol=2**-7)
    else:
        assert_same(weights(found), weights(expected), exact=name in ELEMENTWISE)


def held(optimizer):
    tensors = [t for s in optimizer.state.values() for t in s.values() if torch.is_tensor(t)]
    return sum(local_part(t).untyped_storage().nbytes() for t in tensors)


@pytest.mark.parametrize("name", quick_only(OPTIMIZERS, "Adafactor", "int8"))
@on_ranks(3)
def test_even_shares_give_the_unsharded_run(group, name):
    things, expected = go(build(name, group, "zero"), range(4)), go(build(name), range(4))
    assert_follows(things, expected, name)
    found, wanted = (whole_state(each["optimizer"]) for each in (things, expected))
    if name in ELEMENTWISE:
        assert_same(found, wanted)
    else:
        torch.testing.assert_close(found["state"], wanted["state"], atol=1e-6, rtol=1e-5)
    if "Muon" not in name:
        assert held(things["optimizer"]) < 0.42 * held(expected["optimizer"])


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
@on_ranks(3)
def test_fsdp2_gives_the_unsharded_run(group, name):
    things, expected = go(build(name, group, "fsdp"), range(4)), go(build(name), range(4))
    assert_follows(things, expected, name, same_blocks=False)
    if name not in ("fused Adafactor", "fused Prodigy", "fused int8 Prodigy"):
        assert held(things["optimizer"]) < 0.42 * held(expected["optimizer"])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["hybrid", "grid"])
@pytest.mark.parametrize("name", ["Adafactor", "Muon", "fused Adafactor", "int8"])
@on_ranks(4)
def test_meshes_of_two_dimensions(group, name, kind):
    things, expected = go(build(name, group, kind), range(3)), go(build(name), range(3))
    assert_follows(things, expected, name, same_blocks=False)


@pytest.mark.parametrize("kind", quick_only(["zero", "fsdp", "hybrid"], "fsdp"))
@on_ranks(4)
def test_each_matrix_is_orthogonalised_once_and_the_work_is_balanced(group, kind):
    shapes, stacks = [(32, 32)] * 2 + [(8, 64)] * 13 + [(1, 5), (64, 8)], []

    def stepped(sharded):
        torch.manual_seed(0)
        params = [torch.randn(shape) for shape in shapes]
        if sharded and kind != "zero":
            mesh, placements = placed(group, kind)
            params = [distribute_tensor(p, mesh, placements(p), src_data_rank=None) for p in params]
        model = nn.ParameterList(params)
        optimizer = ts.optim.Muon(model.parameters(), lr=0.1)
        optimizer = ts.shard(optimizer, group) if sharded and kind == "zero" else optimizer
        return go({"model": model, "optimizer": optimizer}, [0])

    def noting(self, stack, numbers, call=Call.__call__):
        assert self.function is matrices.newton_schulz.__wrapped__
        stacks.extend(tuple(matrix.shape) for matrix in stack)
        return call(self, stack, numbers)

    with mock.patch.object(Call, "__call__", noting):
        things = stepped(sharded=True)
    assert_follows(things, stepped(sharded=False), "Muon")
    by_rank = everyones(group, stacks)
    assert sorted(shape for found in by_rank for shape in found) == sorted(shapes)
    work = [sum(math.prod(shape) * min(shape) for shape in found) for found in by_rank]
    assert max(work) < 1.2 * sum(work) / len(work)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["zero", "fsdp"])
@on_ranks(2)
def test_a_rule_that_runs_in_the_loop_sums_over_all_ranks(group, kind):
    with mock.patch.dict(OPTIMIZERS, loop=muon(GlobalNormMuon)):
        things, expected = go(build("loop", group, kind), range(2)), go(build("loop"), range(2))
    assert_follows(things, expected, "loop", fused_fraction=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Adafactor", "Prodigy", "Muon", "int8"])
@on_ranks(2)
def test_the_loop_form_under_fsdp2(group, name):
    things, expected = build(name, group, "fsdp"), go(build(name), range(3))
    for each in things["optimizer"].param_groups:
        each.update(foreach=False, fused=False)
    assert_follows(go(things, range(3)), expected, name, same_blocks=False, fused_fraction=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Adafactor", "sliced Prodigy", "int8", "fused int8"])
@on_ranks(3)
def test_torchs_distributed_checkpoint_resumes_on_the_same_mesh(group, name, tmp_path):
    saved, loaded = go(build(name, group, "fsdp"), range(2)), build(name, group, "fsdp", seed=1)
    dcp.save(
        dict(zip("mo", get_state_dict(*saved.values()))),
        checkpoint_id=tmp_path,
        process_group=group,
    )
    states = dict(zip("mo", get_state_dict(*loaded.values())))
    dcp.load(states, checkpoint_id=tmp_path, process_group=group)
    set_state_dict(*loaded.values(), model_state_dict=states["m"], optim_state_dict=states["o"])
    assert_same(weights(go(loaded, [2])), weights(go(saved, [2])))


def first_part(group, kind, name, path):
    things = go(build(name, group, kind), range(2))
    ts.save(path, things)
    return [p.tolist() for p in weights(go(things, range(2, 4)))]


def second_part(group, kind, name, path, same_blocks):
    things, expected = build(name, group, kind, seed=1), go(build(name), range(4))
    for _ in range(2):  # Into a fresh optimizer, and into one that has state.
        report = ts.load(path, things)
        assert_follows(go(things, range(2, 4)), expected, name, same_blocks)
    return [p.tolist() for p in weights(things)], str(report.report)


def on(size, body, *args):
    return run(body, size, *args)[0] if size else body(None, *args)


QUICK = [("sliced Prodigy", "fsdp 3", "zero 2")]
JOURNEYS = [("zero 3", "zero 2"), ("zero 2", "fsdp 3"), ("fsdp 3", "fsdp 3"), ("zero 2", "zero 2")]
JOURNEYS += [("fsdp 3", "zero 2"), ("fsdp 3", "fsdp 2"), ("hybrid 4", "plain 0")]


@pytest.mark.parametrize(
    "case", quick_only([(name, *way) for name in OPTIMIZERS for way in JOURNEYS], *QUICK), ids=str
)
def test_a_run_resumes_under_any_sharding(case, tmp_path):
    name, *ways = case
    (first, saved_on), (second, resumed_on) = (way.split() for way in ways)
    same_blocks = {first, second} <= {"zero", "plain"}
    expected = on(int(saved_on), first_part, first, name, tmp_path)
    found, report = on(int(resumed_on), second_part, second, name, tmp_path, same_blocks)
    if ways[0] == ways[1]:
        assert found == expected
    is_encoded = "int8" in name or name == "split"
    assert ("encoded again" in report) == (is_encoded and not same_blocks and ways[0] != ways[1])


@pytest.mark.slow
def test_8_bit_state_that_was_saved_in_parts_converts_to_a_torch_file(tmp_path):
    on(3, first_part, "fsdp", "int8", tmp_path / "run")
    assert not main(["convert", str(tmp_path / "run"), str(tmp_path / "run.pt")])
    things, content = build("int8", seed=1), torch.load(tmp_path / "run.pt")
    for key in things:
        things[key].load_state_dict(content[key])
    assert_follows(go(things, range(2, 4)), go(build("int8"), range(4)), "int8", same_blocks=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
@on_ranks(2)
def test_the_plain_optimizers_dict_loads_into_shares(group, name):
    expected = go(build(name), range(2))
    things = build(name, group, "zero")
    for key in things:
        things[key].load_state_dict(expected[key].state_dict())
    assert_follows(go(things, range(2, 4)), go(expected, range(2, 4)), name)


@on_ranks(2)
def test_factors_of_the_wrong_shape_are_refused_by_name(group):
    state = go(build("Adafactor"), [0])["optimizer"].state_dict()
    state["state"][0]["row_var"] = torch.zeros(151, 1)
    optimizer = build("Adafactor", group, "zero")["optimizer"]
    with pytest.raises(ts.TruestepError, match=r"\[0\]: 'row_var' has shape \(151, 1\)"):
        optimizer.load_state_dict(state)
    assert not optimizer.state


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if name != "split"])
@on_ranks(4)
def test_ties_single_numbers_and_late_gradients_on_a_back_end_like_nccl(group, name):
    compare(like_nccl(group), lambda m: OPTIMIZERS[name](list(m.parameters())), exact=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
@on_ranks(3)
def test_under_fully_shard_with_real_backward_passes_and_an_ema(group, name):
    def trained(mesh):
        torch.manual_seed(0)
        narrow = nn.Sequential(nn.Linear(64, 1), nn.Linear(1, 64))  # Some ranks get empty shards.
        model = nn.Sequential(nn.Embedding(67, 64), narrow, nn.Linear(64, 67))
        model[2].weight = model[0].weight
        model.to(torch.bfloat16 if name == "split" else torch.float32)
        if mesh:
            fully_shard(model, mesh=mesh)
        optimizer = OPTIMIZERS[name](list(model.parameters()))
        ema = ts.EMA(model, 0.5).attach(optimizer)
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.arange(67)).square().mean().backward()
            optimizer.step()
        assert ts.explain(optimizer).fused_fraction == 1
        ema.copy_to_model()
        return weights({"model": model.parameters()})

    # FSDP2's mean of three equal gradients rounds, and Muon rounds that to bfloat16.
    tolerance = 1e-2 if name == "split" else 1e-3 if "Muon" in name else 1e-5
    found, expected = trained(DeviceMesh.from_group(group, "cpu")), trained(None)
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.slow
@on_ranks(3)
def test_flat_8_bit_state_resumes_beside_uneven_parts_of_whole_blocks(group, tmp_path):
    def make(mesh):
        torch.manual_seed(0)
        model = nn.Embedding(67, 64)
        model = fully_shard(model, mesh=mesh) if mesh else model
        return {"model": model, "optimizer": OPTIMIZERS["int8 Prodigy"](list(model.parameters()))}

    def trained(run):
        for _ in range(2):
            run["optimizer"].zero_grad()
            run["model"](torch.arange(67)).square().mean().backward()
            run["optimizer"].step()
        return weights({"model": run["model"].parameters()})

    mesh = DeviceMesh.from_group(group, "cpu")
    trained(first := make(mesh))
    ts.save(tmp_path / "run", first)
    expected = trained(first)
    for other, tolerance in ((mesh, 0), (None, 1e-5)):
        ts.load(tmp_path / "run", second := make(other))
        torch.testing.assert_close(trained(second), expected, atol=tolerance, rtol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("first_step", [0, 2])
@on_ranks(2)
def test_fused_flat_state_takes_8_bits_beside_uneven_parts(group, first_step):
    with mock.patch.dict(OPTIMIZERS, late=of_a_package("prodigyopt", "Prodigy", d0=1e-3)):
        runs = [go(build("late", group, kind), range(first_step)) for kind in ("fsdp", "plain")]
    for things in runs:
        ts.fuse(things["optimizer"], strict=True, state_dtype="int8")
        go(things, range(first_step, 4))
    assert_follows(*runs, "fused int8 Prodigy", same_blocks=False)
    found, expected = (things["optimizer"].state[things["model"][0]] for things in runs)
    assert found["s_codes_v1"].shape == expected["s_codes_v1"].shape == (301 * 23,)
    estimates = [things["optimizer"].param_groups[0]["d_hat"] for things in runs]
    assert estimates[0] == pytest.approx(estimates[1], rel=0.01)
    with pytest.raises(ts.TruestepError, match="only the scales of its own part"):
        found["s"]


@pytest.mark.parametrize("seed", range(3))
def test_the_pieces_of_declared_state_are_the_state_of_the_pieces(seed):
    draw = random.Random(seed)
    for _ in range(60):
        shape = [draw.choice([1, 2, 7, 24, 65]) for _ in range(draw.randint(1, 3))]
        order, ranks = draw.sample(range(len(shape)), len(shape)), draw.randint(1, 5)
        param = torch.empty_permuted(shape, order).copy_(torch.rand(shape))
        dim, step = draw.randrange(len(shape)), draw.randint(2, 11)
        slot, state_of = draw.choice(
            [
                (
                    Slot("", torch.float32, Axes.without([dim], len(shape))),
                    partial(torch.sum, dim=dim, keepdim=True),
                ),
                (Slot("", torch.float32, ELEMENTS, (tuple(range(len(shape))),)), torch.flatten),
                (Slot("", torch.float32, Axes.sampled(step)), lambda p, k=step: p.flatten()[::k]),
                (Slot("", torch.float32, ELEMENTS, block=64), lambda p: p.flatten()[::64]),
            ]
        )
        if param.numel() < 2 or not slot.has_own_shape:
            continue
        (cut,) = divide([Declared(frozenset([slot])).whole(param)], ranks)
        parts = [state_of(cut.piece(param, rank)) for rank in range(ranks)]
        if own := cut_of_slot(slot, cut):
            torch.testing.assert_close(parts, [own.piece(state_of(param), r) for r in range(ranks)])
        else:
            torch.testing.assert_close(sum(parts), state_of(param))
