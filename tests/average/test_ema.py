import copy
import io
import pickle
import random
import threading

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils import parametrize
from torch.optim import swa_utils

import truestep as ts
from tests.average.test_averaged_model import holding
from tests.average.trees import disturb, every_name, random_tree, rearrange
from tests.move.models import Tied, assert_same, backward, copied, ready, train, transformer
from truestep.cli import main


def updated(ema, model, times):
    for _ in range(times):
        disturb(model)
        ema.update()
    return ema


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("buffers", ["copy", "average"])
def test_equals_torchs_averaged_model_bit_for_bit(buffers, dtype):
    model = ts.move(Tied(), dtype)
    ema = ts.EMA(model, [0.9, 0.3], buffers=buffers)
    theirs = [
        swa_utils.AveragedModel(
            model, None, None, swa_utils.get_ema_multi_avg_fn(decay), buffers == "average"
        )
        for decay in (0.9, 0.3)
    ]
    for _ in range(4):
        updated(ema, model, 1)
        for index, average in enumerate(theirs):
            average.update_parameters(model)
            assert_same(ema.state_dict(index), average.module.state_dict())


@pytest.mark.parametrize("capturable", [False, True])
@pytest.mark.parametrize(
    ("options", "decay_after"),
    [
        ({"decay": "equal"}, lambda n: n / (n + 1)),
        ({"decay": 0.4, "warmup": 10}, lambda n: min(0.4, (1 + n) / (10 + n))),
        ({"decay": lambda n: [None, 0, 1, 0.5][min(n, 3)]}, lambda n: [None, 0, 1, 0.5][min(n, 3)]),
        ({"decay": 0.8, "start": 2, "every": 3}, lambda n: 0.8),
    ],
)
def test_schedules_follow_their_formulas(options, decay_after, capturable):
    model = Tied().double()
    ema, count = ts.EMA(model, capturable=capturable, **options), 0
    due = range(options.get("start", 0), 12, options.get("every", 1))
    for step in range(12):
        updated(ema, model, 1)
        weight, mask = model.head.weight.detach(), model.mask
        if count == 0:
            expected, expected_mask = weight.clone(), mask.clone()
        elif step in due:
            expected = decay_after(count) * expected + (1 - decay_after(count)) * weight
            expected_mask = mask.clone()
        count += step in due
        assert ema.updates == count
        torch.testing.assert_close(ema["head.weight"], expected, rtol=1e-12, atol=1e-14)
        assert torch.equal(ema["mask"], expected_mask)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn])
def test_low_precision_weights_are_averaged_in_float32(dtype):
    model = nn.ParameterList([torch.ones(37, dtype=dtype)])
    ema = ts.EMA(model)
    ema.update()
    model[0].detach().fill_(2)
    for _ in range(1000):
        ema.update()
    torch.testing.assert_close(ema["0"], torch.full((37,), 2 - 0.999**1000), rtol=1e-5, atol=0)


def test_integers_bools_and_infinities_stay_what_they_are():
    model = holding(
        positions=torch.arange(1000).expand(2, -1),
        large=torch.tensor(2**62 + 1),
        flags=torch.tensor([True, False]),
        mask=torch.tensor([0, -torch.inf]),
        graph=torch.eye(3).to_sparse(),
    )
    model.register_buffer("cache", torch.ones(1), persistent=False)
    ema = ts.EMA(model, 0.9999, buffers="average")
    for size in range(3):
        model.flags, model.cache = ~model.flags, torch.ones(size)
        ema.update()
    with ema.applied():
        assert_same(ema.state_dict(), model.state_dict())


def test_odd_tensors():
    torch.manual_seed(0)
    shapes = [torch.randn(6, 8)[:, ::2], torch.randn(3, 5).t(), torch.randn(0, 2), torch.randn(())]
    model = nn.ParameterList([*shapes, torch.randn(5, dtype=torch.complex128)])
    ema = updated(ts.EMA(model, 0.75), model, 1)
    before = copied(model.state_dict())
    with torch.no_grad():
        for parameter in model:
            parameter.mul_(5)
    ema.update()
    torch.testing.assert_close(dict(ema.state_dict()), {n: 2 * t for n, t in before.items()})


def test_trainable_only_holds_the_adapters_and_notices_unfreezing():
    model = Tied().requires_grad_(False)
    model.first.requires_grad_()
    ema = updated(ts.EMA(model, 0.5, trainable_only=True), model, 2)
    assert list(ema) == list(ema.state_dict()) == ["first.weight", "first.bias"]
    model.first.requires_grad_(False)
    model.first.bias = nn.Parameter(model.first.bias.data, False)
    updated(ema, model, 1)
    model.first.requires_grad_()
    model.scale.requires_grad_()
    with pytest.raises(ts.TruestepError, match="scale: only in the model"):
        ema.update()
    kept = copied({"first.bias": ema._store.by_name["first.bias"].held[0]})
    assert ema.adopt().added == ("scale",)
    assert ema["scale"] == model.scale and torch.equal(ema["first.bias"], kept["first.bias"])


def test_a_change_of_structure_lists_every_name_and_changes_nothing():
    model = nn.Sequential(nn.LayerNorm(3), nn.Linear(3, 2))
    ema = updated(ts.EMA(model, 0.5), model, 2)
    before = copied(ema.state_dict())
    model[1].bias.data = torch.ones(1)
    with pytest.raises(ts.TruestepError, match=r"1.bias: shape \(2,\) in the average, but \(1,\)"):
        ema.update()
    parametrize.register_parametrization(model[0], "weight", nn.Tanh())
    with pytest.raises(ts.TruestepError, match=r"(?s)0.weight: only in.*original: only in.*1.bias"):
        ema.update()
    report = ema.adopt()
    assert (report.kept, report.dropped, ema.updates) == (("0.bias", "1.weight"), ("0.weight",), 2)
    assert_same(ema.state_dict(), model.state_dict() | {name: before[name] for name in report.kept})


@pytest.mark.parametrize("seed", range(12))
def test_a_rearranged_tree_equals_a_plain_average_by_name(seed):
    rng, buffers = random.Random(seed), ["copy", "average"][seed % 2]
    model = random_tree(rng)
    ema, expected = ts.EMA(model, 0.9, buffers=buffers), {}
    for _ in range(8):
        rearrange(model, rng, expected)
        updated(ema, model, 1)
        for name, tensor in copied(every_name(model)).items():
            averaged = name in expected and (buffers == "average" or ".p" in name)
            expected[name] = expected[name].lerp(tensor, 1 - 0.9) if averaged else tensor
        assert_same(ema.state_dict(), expected)
        assert all(ema[group[0]] is ema[name] for group in ts.ties(model) for name in group)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_applied_restores_exactly_also_after_an_exception(mode, dtype):
    model = ts.move(Tied(), dtype)
    ema = updated(ts.EMA(model, [0.9, 0.5]), model, 3)
    live, averages = copied(model.state_dict()), copied(ema.state_dict(1))
    addresses = [tensor.data_ptr() for tensor in model.state_dict().values()]
    with pytest.raises(KeyError), mode(), ema.applied(1):
        assert_same(model.state_dict(), {n: t.to(live[n].dtype) for n, t in averages.items()})
        model(torch.arange(4))
        model.mask = model.mask + 1
        raise KeyError
    assert_same(model.state_dict(), live)
    assert_same(ema.state_dict(1), averages)
    assert addresses == [tensor.data_ptr() for tensor in model.state_dict().values()]
    ema.copy_to_model(1)
    assert torch.equal(model.head.weight, averages["head.weight"].to(dtype))


def test_a_buffer_over_a_parameters_memory_is_averaged_and_one_beside_it_is_copied(tmp_path):
    flat = torch.zeros(8)
    model = holding(transposed=flat[:6].view(2, 3).t(), beside=flat[6:])
    model.register_buffer("bits", flat[:6].view(torch.int32))
    model.weight = nn.Parameter(flat[:6].view(2, 3))
    ema = ts.EMA(model, 0.75)
    ema.update()
    flat += 4
    ema.update()
    with ema.applied():
        assert flat.tolist() == [1] * 6 + [4] * 2
    assert flat.tolist() == [4] * 8
    assert torch.equal(ema["transposed"], ema["weight"].t())
    ts.save(tmp_path / "run", {"ema": ema})
    assert not main(["export", str(tmp_path / "run"), str(tmp_path / "out"), "--averaged"])
    for averages in (ema, load_file(tmp_path / "out" / "model.safetensors")):
        assert averages["bits"].view(torch.float32).tolist() == [1] * 6
    model.load_state_dict(ema.state_dict())
    assert flat.tolist() == [1] * 6 + [4] * 2


def test_a_buffer_that_leaves_the_state_dict_is_a_change_of_structure():
    model = holding(cache=torch.zeros(2), count=torch.zeros(2))
    ema = ts.EMA(model)
    ema.update()
    model.register_buffer("cache", model.cache, persistent=False)
    with pytest.raises(ts.TruestepError, match="cache: only in the average"):
        ema.update()
    assert ema.adopt().dropped == ("cache",)
    assert list(ema.state_dict()) == list(model.state_dict())


def test_a_cast_inside_applied_loses_nothing():
    model = Tied()
    ema = updated(ts.EMA(model), model, 2)
    live = copied(model.state_dict())
    with ema.applied():
        ts.move(model, torch.float64)
    assert_same(ts.move(model, torch.float32).state_dict(), live)


def test_steps_and_updates_inside_applied_are_refused():
    model, other = Tied(), Tied()
    ema, second = updated(ts.EMA(model), model, 2), ts.EMA(model.first)
    optimizers = [kind(model.parameters()) for kind in (torch.optim.AdamW, ts.optim.AdamW)]
    backward(model)
    with ema.applied():
        for call in [ema.update, second.update, ema.copy_to_model, *(o.step for o in optimizers)]:
            with pytest.raises(ts.TruestepError, match=r"inside ema\.applied\(\): (scale|first)"):
                call()
        train(other, torch.optim.SGD(other.parameters()), [0])
    assert not any(optimizer.state for optimizer in optimizers) and ema.updates == 2
    optimizers[0].step()


def test_until_the_first_update_the_average_is_the_live_model():
    model = Tied()
    ema = ts.EMA(model, start=5)
    with torch.inference_mode():
        ema.state_dict()
    live = copied(updated(ema, model, 2) and model.state_dict())
    with ema.applied():
        assert_same(model.state_dict(), live)
    assert_same(ema.state_dict(), live)
    assert updated(ema, model, 5).updates == 2


def test_averages_are_read_and_written_by_name():
    model = Tied()
    ema = ts.EMA(model, [0.5, 0.75])
    ema["scale", 1] = torch.tensor(5.5)
    ema.update()
    assert (ema["scale"], ema["scale", 1]) == (1.5, 4.5)
    assert "head.weight" in ema and "nothing" not in ema
    with pytest.raises(KeyError, match="nothing"):
        ema["nothing"]
    with pytest.raises(IndexError, match="no decay 2"):
        ema["scale", 2]
    with pytest.raises(ts.TruestepError, match=r"mask: shape \(5,\) in the average, but \(1,\)"):
        ema["mask"] = torch.ones(1)


def test_the_averages_follow_the_model_or_stay_on_their_own_device():
    model, twin = Tied(), Tied()
    following, fixed = ts.EMA(model, 0.5), ts.EMA(model, 0.5, device="cpu")
    remote, expected = ts.EMA(twin, 0.5, device=ready("lazy")), ts.EMA(twin, 0.5)
    for device in ("cpu", "lazy", "lazy"):
        disturb(twin)
        ts.move(model, "cpu").load_state_dict(twin.state_dict())
        ts.move(model, device)
        for ema in (following, fixed, remote, expected):
            ema.update()
    for ema, device in ((following, "lazy"), (fixed, "cpu"), (remote, "lazy")):
        assert {tensor.device.type for tensor in ema.state_dict().values()} == {device}
        found = {name: tensor.cpu() for name, tensor in ema.state_dict().items()}
        torch.testing.assert_close(found, dict(expected.state_dict()))


def test_a_model_on_the_meta_device_can_be_wrapped_but_not_averaged():
    model = ts.move(Tied(), "meta")
    model.lock = threading.Lock()
    ema = ts.EMA(model, 0.5)
    with pytest.raises(ts.TruestepError, match=r"meta device.*embed\.weight"):
        ema.update()
    ts.materialize(model, "cpu").load_state_dict(Tied().state_dict())
    ema.update()
    ts.move(model, "meta")
    assert_same(ema.state_dict(), Tied().state_dict())


@pytest.mark.parametrize("wrap", [torch.compile, nn.DataParallel])
def test_the_export_loads_with_from_pretrained(wrap, tmp_path):
    model = transformer("gpt2")
    ema = updated(ts.EMA(wrap(model), 0.5), model, 3)
    model.save_pretrained(tmp_path, state_dict=ema.state_dict())
    assert_same(type(model).from_pretrained(tmp_path).state_dict(), ema.state_dict())
    assert not torch.equal(ema["lm_head.weight"], model.lm_head.weight)


@pytest.mark.parametrize("stop", [0, 1, 4, 5])
@pytest.mark.parametrize("route", ["torch.save", "second decay", "pickle", "ts.save"])
def test_a_resumed_average_equals_the_uninterrupted_one(route, stop, tmp_path):
    def make(model):
        return ts.EMA(model, [0.9, "equal"], warmup=3, start=1, every=2)

    model = ts.move(Tied(), torch.bfloat16)
    whole, resumed = updated(make(model), model, stop), make(model)
    if route == "pickle":
        other, resumed = pickle.loads(pickle.dumps(copy.deepcopy((model, whole))))
    elif route == "ts.save":
        ts.save(tmp_path / "run", {"ema": whole})
        ts.load(tmp_path / "run", {"ema": resumed})
    else:
        resumed.load_state_dict(through_a_file(whole.state_dict(int(route == "second decay"))))
    for _ in range(4):
        updated(whole, model, 1)
        if route == "pickle":
            other.load_state_dict(model.state_dict())
        resumed.update()
    assert resumed.updates == whole.updates
    for index in (0, 1):
        assert_same(resumed.state_dict(index), whole.state_dict(index))


def test_the_count_never_restarts_silently():
    model, seed = Tied(), Tied(seed=1).state_dict()
    del seed["head.weight"]
    ramped, constant = ts.EMA(model, "equal"), ts.EMA(model, 0.75)
    with pytest.raises(ts.TruestepError, match=r"Set ema\.updates"):
        ramped.load_state_dict(seed)
    ramped.updates = 3
    ramped.load_state_dict(seed)
    with pytest.warns(ts.TruestepWarning, match="starts again at 1"):
        constant.load_state_dict(seed)
    for ema in (ramped, constant):
        ema.update()
        assert torch.equal(ema["head.weight"], seed["embed.weight"].lerp(model.head.weight, 0.25))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"extra": torch.ones(1), "scale": torch.ones(2)}, "(?s)extra: only in the dict.*scale"),
        ({"head.weight": torch.ones(19, 5)}, "embed.weight and head.weight"),
        ({"norm.num_batches_tracked": torch.tensor(0.5)}, "norm.num_batches_tracked"),
        ({"norm.bias": torch.ones(5, device="meta")}, "norm.bias"),
    ],
)
def test_a_dict_that_does_not_fit_changes_nothing(change, message):
    model = Tied()
    ema, state = updated(ts.EMA(model), model, 2), ts.EMA(Tied(seed=1)).state_dict()
    before = copied(ema.state_dict())
    state.update(change)
    with pytest.raises(ts.TruestepError, match=message):
        ema.load_state_dict(state)
    with pytest.raises(ts.TruestepError, match="2 decays, the EMA 1"):
        ema.load_state_dict(ts.EMA(model, [0.1, 0.2]).state_dict())
    assert_same(ema.state_dict(), before)
    assert ema.updates == 2


@pytest.mark.parametrize(
    "options",
    [
        {"decay": 1.5},
        {"decay": float("nan")},
        {"decay": []},
        {"decay": "swa"},
        {"warmup": True},
        {"warmup": 0.5},
        {"start": -1},
        {"every": 0},
        {"every": 1.5},
        {"buffers": True},
    ],
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=f"Invalid {next(iter(options))}"):
        ts.EMA(Tied(), **options)


def test_bad_models():
    with pytest.raises(TypeError, match="Module, but got generator"):
        ts.EMA(Tied().parameters())
    with pytest.raises(ValueError, match="no trainable tensor"):
        ts.EMA(Tied().requires_grad_(False), trainable_only=True)
    with pytest.raises(ts.TruestepError, match="no shape yet: weight, bias"):
        ts.EMA(nn.LazyLinear(2))


def test_autocast_does_not_go_on_with_the_weights_that_it_has_cached():
    model, inputs = nn.Linear(4, 3), torch.randn(2, 4)
    ema = updated(ts.EMA(model, decay=0.9), model, 3)
    averaged = copy.deepcopy(model)
    averaged.load_state_dict(ema.state_dict())
    with torch.autocast("cpu"):
        live, expected = model(inputs), averaged(inputs)
        with ema.applied():
            assert torch.equal(model(inputs), expected)
        assert torch.equal(model(inputs), live) and not torch.equal(live, expected)
        ema.copy_to_model()
        assert torch.equal(model(inputs), expected)


def test_an_ema_is_seeded_from_the_state_dict_of_a_wrapped_and_partly_frozen_model():
    model = nn.DataParallel(nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2)))
    ema = updated(ts.EMA(model, trainable_only=True), model, 2)
    weights = copied(model.state_dict())
    weights["module.1.weight"] += 5
    ema.load_state_dict(weights)
    assert torch.equal(ema["1.weight"], weights["module.1.weight"])
    assert ema["module.1.weight"] is ema["1.weight"]
    weights["module.0.bias"] += 1
    with pytest.raises(ts.TruestepError, match=r"0\.bias: only in the dict"):
        ema.load_state_dict(weights)
