"""DTensor parameters, whose state is sharded without ts.shard."""

import signal
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils._pytree import tree_map

import truestep as ts
from tests.checkpoint.runs import handled_by
from tests.shard.pool import on_ranks, run
from tests.shard.runs import assert_same, whole_state
from truestep.torch_internals.distributed import local_box, local_part


def lamb_of_a_package(params):
    import torch_optimizer

    return ts.fuse(torch_optimizer.Lamb(params, lr=0.01), clip_grad_norm=0.5)


OPTIMIZERS = {
    "AdamW": lambda params: ts.optim.AdamW(params, lr=0.01),
    "rounded": lambda params: ts.optim.SGD(params, 0.01, 0.9, stochastic_rounding=True),
    "master": lambda params: ts.optim.Adam(params, master_weights=True),
    "Lamb": lambda params: ts.optim.Lamb(params, lr=0.01, clip_grad_norm=0.5),
    "fused": lambda params: ts.fuse(torch.optim.NAdam(params)),
    "fused Lamb": lamb_of_a_package,
}


def build(name, mesh=None, seed=0):
    torch.manual_seed(seed)
    narrow = nn.Sequential(nn.Linear(5, 1), nn.Linear(1, 5))  # Some ranks get empty shards.
    model = nn.Sequential(nn.Embedding(37, 5), nn.Linear(5, 5), narrow, nn.Linear(5, 37))
    model[3].weight = model[0].weight
    model[1].bias.requires_grad_(False)
    model.to(torch.bfloat16 if name in ("rounded", "master") else torch.float32)
    if mesh is not None:
        fully_shard(model[2], mesh=mesh)
        fully_shard(model, mesh=mesh)
    optimizer = OPTIMIZERS[name](model.parameters())
    return {"model": model, "optimizer": optimizer, "ema": ts.EMA(model, 0.5).attach(optimizer)}


def go(things, steps):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for p in (p for p in things["model"].parameters() if p.requires_grad):
            grad = torch.randn(p.shape, generator=generator).to(p.dtype)
            if isinstance(p, DTensor):
                grad = distribute_tensor(grad, p.device_mesh, p.placements, src_data_rank=None)
            p.grad = grad
        things["optimizer"].step()
    return things


def assert_same_things(found, expected, name):
    def whole(things):
        states = [things["model"].state_dict(), whole_state(things["optimizer"])["state"]]
        states.append(things["ema"].state_dict())
        states = [dict(state) for state in states]
        return tree_map(lambda t: t.full_tensor() if isinstance(t, DTensor) else t, states)

    assert_same(whole(found), whole(expected), exact="Lamb" not in name)


@pytest.mark.parametrize("name", OPTIMIZERS)
@on_ranks(3)
def test_fsdp2_on_the_kernels(group, name):
    things = go(build(name, DeviceMesh.from_group(group, "cpu")), range(3))
    expected = go(build(name), range(3))
    assert ts.explain(things["optimizer"]).fused_fraction == 1, ts.explain(things["optimizer"])
    assert_same_things(things, expected, name)
    assert_same(*[ts.grad_norm(each["optimizer"]) for each in (things, expected)], exact=False)


@on_ranks(2)
def test_with_real_backward_passes(group):
    things, expected = build("Lamb", DeviceMesh.from_group(group, "cpu")), build("Lamb")
    for each in (things, expected):
        for _ in range(3):
            each["optimizer"].zero_grad()
            each["model"](torch.arange(7)).square().mean().backward()
            each["optimizer"].step()
    assert_same_things(things, expected, "Lamb")


@on_ranks(2)
def test_a_step_that_is_no_program_is_torchs_own_under_fsdp2(group):
    """Not that of one process: there, Muon's products in bfloat16 are summed in another order."""
    runs = []
    for wrap in (ts.fuse, lambda optimizer: optimizer):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(16, 37, bias=False), nn.Linear(37, 24, bias=False))
        fully_shard(model, mesh=DeviceMesh.from_group(group, "cpu"))
        go({"model": model, "optimizer": wrap(torch.optim.Muon(model.parameters()))}, range(2))
        runs.append([p.full_tensor() for p in model.parameters()])
    assert_same(*runs)


def mesh_of(group, kind):
    if kind == "hybrid":
        return init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    return DeviceMesh.from_group(group, "cpu") if kind == "fsdp" else None


def build_as(group, kind, name, seed=0):
    things = build(name, mesh_of(group, kind), seed)
    if kind == "zero":
        ts.shard(things["optimizer"], group)
    return things


def first_part(group, kind, name, path):
    things = go(build_as(group, kind, name), range(2))
    with torch.no_grad():
        things["model"](torch.arange(3))  # This leaves FSDP2's parameters gathered.
    ts.save(path, things)


def second_part(group, kind, name, path):
    things = build_as(group, kind, name, seed=1)
    for _ in range(2):  # Into a fresh optimizer, and into one that has state.
        ts.load(path, things)
        assert_same_things(go(things, range(2, 4)), go(build(name), range(4)), name)
    assert ts.explain(things["optimizer"]).fused_fraction == 1


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("AdamW", ("fsdp", 2), ("fsdp", 3)),
        ("fused Lamb", ("hybrid", 4), ("zero", 2)),
        ("Lamb", ("zero", 3), ("hybrid", 4)),
        ("fused", ("fsdp", 3), ("fsdp", 2)),
    ],
)
def test_checkpoints_go_between_kinds_of_sharding(name, first, second, tmp_path):
    run(first_part, first[1], first[0], name, tmp_path)
    run(second_part, second[1], second[0], name, tmp_path)
    second_part(None, "plain", name, tmp_path)


@on_ranks(2)
def test_a_handler_saves_shards_only_of_one_step(group, tmp_path):
    def saves(kind, *parts, apart=False):
        """Each rank runs its part of an iteration, and then gets the signal."""
        model = fully_shard(nn.Linear(6, 1), mesh=DeviceMesh.from_group(group, "cpu"))
        optimizer = kind(model.parameters())
        run = {"model": model, "optimizer": optimizer}
        go(run, range(1))
        ts.save(tmp_path / "run", run)
        ts.load(tmp_path / "run", run)
        model(torch.ones(2, 6)).sum().backward()
        for name in parts[group.rank()].split():
            getattr(optimizer, name)()
        with handled_by(lambda *_: ts.save(tmp_path / "run", run)):
            try:
                if apart and group.rank():
                    signal.raise_signal(signal.SIGTERM)
                else:
                    signal.raise_signal(signal.SIGTERM)
            except ts.TruestepError as error:
                assert "and another after" in str(error) or "differ in 'opt" in str(error)
                return False
        return True

    foreach = partial(torch.optim.SGD, foreach=True)  # It advances no version counter.
    for kind in (foreach, ts.optim.SGD, torch.optim.Adam):
        assert not saves(kind, "", "step", apart=True)
        assert not saves(kind, "", "step zero_grad", apart=True)
        assert saves(kind, "step", "step")
        assert saves(kind, "step zero_grad", "step zero_grad", apart=True)
    assert saves(ts.optim.SGD, "step", "step zero_grad", apart=True)
    assert not saves(torch.optim.SGD, "", "step")


@on_ranks(2)
def test_state_of_another_shape_comes_back_replicated(group, tmp_path):
    model = fully_shard(nn.Linear(6, 8), mesh=DeviceMesh.from_group(group, "cpu"))
    saved, loaded = (torch.optim.SGD(model.parameters()) for _ in range(2))
    saved.state[model.weight]["columns"] = model.weight.new_ones(6) * 3
    ts.save(tmp_path, {"optimizer": saved}, names=model)
    ts.load(tmp_path, {"optimizer": loaded}, names=model)
    columns = loaded.state[model.weight]["columns"]
    assert columns.placements == (Replicate(),) and columns.to_local().tolist() == [3] * 6


@on_ranks(2)
def test_columns_replicas_and_partial_gradients(group, tmp_path):
    mesh = DeviceMesh.from_group(group, "cpu")
    torch.manual_seed(0)
    values, grads = torch.randn(2, 4, 6, 5)
    plain = nn.ParameterList(list(map(torch.clone, values)))
    placements = [Shard(1), Replicate(), Shard(0)]
    spread = [distribute_tensor(v, mesh, [placement]) for v, placement in zip(values, placements)]
    model = nn.ParameterList([*spread, values[3].clone()])
    for p, other, grad in zip(model, plain, grads):
        is_spread = isinstance(p, DTensor)
        p.grad = DTensor.from_local(grad / 2, mesh, [Partial()]) if is_spread else grad
        other.grad = grad
    optimizers = [ts.optim.Lamb(m.parameters(), clip_grad_norm=1.0) for m in (model, plain)]
    for optimizer in optimizers:
        optimizer.step()
    assert ts.explain(optimizers[0]).fused_fraction == 1
    ts.save(tmp_path, {"model": model, "optimizer": optimizers[0]})
    loaded = nn.ParameterList([torch.zeros(6, 5) for _ in values])
    ts.load(tmp_path, {"model": loaded})
    assert_same(loaded.state_dict(), plain.state_dict(), exact=False)


@on_ranks(2)
def test_what_is_refused_by_name(group, tmp_path):
    with pytest.raises(ts.TruestepError, match="DTensor, so its state is sharded already"):
        ts.shard(build("AdamW", DeviceMesh.from_group(group, "cpu"))["optimizer"], group)
    for use_orig_params in (False, True):
        model = FullyShardedDataParallel(
            nn.Linear(4, 4), group, device_id=torch.device("cpu"), use_orig_params=use_orig_params
        )
        model(torch.ones(4)).sum().backward()
        for call in (
            lambda m: ts.shard(ts.optim.Adam(m.parameters()), group),
            lambda m: ts.optim.Lamb(m.parameters()).step(),
            lambda m: ts.optim.Adam(m.parameters(), clip_grad_norm=1.0).step(),
            lambda m: ts.save(tmp_path, {"model": m}),
        ):
            with pytest.raises(ts.TruestepError, match="FSDP1"):
                call(model)
        before = [p.detach().clone() for p in model.parameters()]
        ts.optim.SGD(model.parameters(), lr=1.0).step()
        for p, old in zip(model.parameters(), before):
            assert p.grad is None or torch.equal(p, old - p.grad)


@on_ranks(2)
def test_whole_state_for_a_dtensor_is_refused_by_name(group):
    optimizer = build("AdamW", DeviceMesh.from_group(group, "cpu"))["optimizer"]
    whole = go(build("AdamW"), [0])["optimizer"].state_dict()
    with pytest.raises(ts.TruestepError, match=r"\[0\]: 'exp_avg' is whole, but .* a DTensor"):
        optimizer.load_state_dict(whole)
    assert not optimizer.state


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
