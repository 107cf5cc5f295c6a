import copy
import pickle
import random
import threading
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.optim import swa_utils

import truestep as ts
from tests.average.trees import disturb, every_name, random_tree, rearrange
from tests.move.models import Tied, assert_same, copied, ready, structure, train

EMA = {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.9)}


def holding(**buffers):
    module = nn.Module()
    for name, tensor in buffers.items():
        module.register_buffer(name, tensor)
    return module


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("parametrized", [False, True])
@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize("options", [{}, EMA, {"avg_fn": swa_utils.get_ema_avg_fn(0.8)}])
def test_equals_torchs_class_bit_for_bit(options, use_buffers, parametrized, dtype):
    model = ts.move(Tied(), dtype)
    if parametrized:
        parametrizations.weight_norm(model.first)
        parametrizations.spectral_norm(model.second)
    ours = ts.NameMatchedAveragedModel(model, use_buffers=use_buffers, **options)
    theirs = swa_utils.AveragedModel(model, use_buffers=use_buffers, **options)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(4):
        train(model, optimizer, [step])
        ours.update_parameters(model)
        theirs.update_parameters(model)
    theirs.module.norm.num_batches_tracked.fill_(4)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert_same(ours.state_dict(), theirs.state_dict())


def test_a_copy_on_another_device_is_tied_and_equals_torchs():
    model, device = Tied(), torch.device(ready("lazy"))
    ours = ts.NameMatchedAveragedModel(model, device)
    assert structure(ours.module) == structure(model)
    plain = nn.Sequential(model.first, model.second)
    pair = [kind(plain, device) for kind in (ts.NameMatchedAveragedModel, swa_utils.AveragedModel)]
    for _ in range(3):
        disturb(model)
        for average in pair:
            average.update_parameters(plain)
    assert pair[0].module[0].weight.device.type == "lazy"
    assert_same(*({k: v.cpu() for k, v in average.state_dict().items()} for average in pair))


def test_works_with_update_bn_swalr_pickle_and_torchs_state_dict():
    results = []
    for kind in (ts.NameMatchedAveragedModel, swa_utils.AveragedModel):
        model = Tied()
        average, optimizer = kind(model), torch.optim.SGD(model.parameters(), lr=0.1)
        schedule = swa_utils.SWALR(optimizer, swa_lr=0.01, anneal_epochs=2)
        for step in range(3):
            train(model, optimizer, [step])
            schedule.step()
            average.update_parameters(model)
            average = pickle.loads(pickle.dumps(copy.deepcopy(average)))
        swa_utils.update_bn([torch.arange(9), torch.arange(4, 19)], average)
        results.append(average.state_dict())
    assert_same(*results)
    fresh = ts.NameMatchedAveragedModel(Tied(seed=1))
    fresh.load_state_dict(results[1])
    assert_same(fresh.state_dict(), results[1])
    assert structure(fresh.module) == structure(model)


@pytest.mark.parametrize("size", [2, 3])
def test_a_buffer_registered_again_follows_its_name(size):
    model = holding(a=torch.zeros(2), b=torch.ones(size))
    average = ts.NameMatchedAveragedModel(model)
    del model.a
    model.register_buffer("a", torch.full((2,), 5.0))
    average.update_parameters(model)
    assert (average.module.a.tolist(), average.module.b.tolist()) == ([5, 5], [1] * size)


def test_the_copys_sharing_follows_and_is_saved():
    one, two = torch.tensor(1.0), torch.tensor(2.0)
    model = holding(a=one, b=one, c=two)
    average, resumed = ts.NameMatchedAveragedModel(model), ts.NameMatchedAveragedModel(model)
    model.b = two
    average.update_parameters(model)
    resumed.load_state_dict(average.state_dict())
    for module in (average.module, resumed.module):
        assert [module.a, module.b, module.c] == [1, 2, 2]
    assert ts.ties(average.module) == [("b", "c")]


def test_views_of_one_storage_are_averaged_once():
    base = torch.zeros(4)
    model = holding(whole=base, part=base[1:3], wide=base[:1].expand(3))
    average = ts.NameMatchedAveragedModel(model, use_buffers=True)
    average.update_parameters(model)
    base += 4
    average.update_parameters(model)
    assert [buffer.unique().item() for buffer in average.module.buffers()] == [2, 2, 2]


def test_a_change_of_structure_lists_every_name_until_it_is_adopted():
    model = nn.Sequential(nn.LayerNorm(3), nn.Linear(3, 2))
    average = ts.NameMatchedAveragedModel(model).eval()
    for _ in range(2):
        disturb(model)
        average.update_parameters(model)
    before = copied(average.state_dict())
    parametrize.register_parametrization(model[0], "weight", nn.Tanh())
    model[1].bias = nn.Parameter(torch.ones(1))
    with pytest.raises(ts.TruestepError) as error:
        average.update_parameters(model)
    assert str(error.value).splitlines()[1:4] == [
        "  0.weight: only in the average, shape (3,)",
        "  0.parametrizations.weight.original: only in the model, shape (3,)",
        "  1.bias: shape (2,) in the average, but (1,) in the model",
    ]
    assert_same(average.state_dict(), before)

    report = average.adopt(model)
    assert (report.kept, report.reshaped) == (("0.bias", "1.weight"), ("1.bias",))
    assert (report.added, report.dropped) == (
        ("0.parametrizations.weight.original",),
        ("0.weight",),
    )
    assert "dropped: 0.weight" in str(report) and not average.module.training
    kept = {name: before[f"module.{name}"] for name in report.kept}
    assert_same(average.module.state_dict(), model.state_dict() | kept)
    average.update_parameters(model)
    assert average.n_averaged == 3


def test_values_that_the_copy_cannot_hold_are_refused():
    model = holding(count=torch.tensor(1))
    average = ts.NameMatchedAveragedModel(model)
    model.count = torch.tensor(1.5)
    with pytest.raises(ts.TruestepError, match=r"count: a torch\.int64"):
        average.update_parameters(model)


@pytest.mark.parametrize(("decay", "widened", "warns"), [(0.999, 0, 1), (0.9, 0, 0), (0.999, 1, 0)])
def test_warns_once_when_the_dtype_is_too_coarse(decay, widened, warns):
    model = nn.Linear(3, 2, bias=False, dtype=torch.bfloat16).requires_grad_(False)
    average = ts.NameMatchedAveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(decay))
    if widened:
        average.float()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for value in [1] + [2] * 60:
            model.weight.fill_(value)
            average.update_parameters(model)
    assert [(w.category, w.filename) for w in caught] == [(ts.TruestepWarning, __file__)] * warns
    assert bool((average.module.weight == 1).all()) == warns


def test_integers_and_bools_are_copied():
    model = holding(positions=torch.arange(1000), mask=torch.tensor([True, False]))
    update = swa_utils.get_ema_multi_avg_fn(0.9999)
    average = ts.NameMatchedAveragedModel(model, multi_avg_fn=update, use_buffers=True)
    for _ in range(3):
        model.mask.logical_not_()
        average.update_parameters(model)
    assert_same(average.module.state_dict(), model.state_dict())


@pytest.mark.parametrize("wrap", [torch.compile, nn.DataParallel])
def test_wrapper_prefixes_do_not_count(wrap):
    model = Tied()
    averages = ts.NameMatchedAveragedModel(model), ts.NameMatchedAveragedModel(wrap(model))
    disturb(model)
    averages[0].update_parameters(wrap(model))
    averages[1].update_parameters(model)
    for average in averages:
        assert_same(ts.names.unwrap(average.module).state_dict(), model.state_dict())


def test_a_model_that_cannot_be_copied_points_to_ema():
    model = Tied()
    model.lock = threading.Lock()
    with pytest.raises(ts.TruestepError, match=r"ts\.EMA"):
        ts.NameMatchedAveragedModel(model)


@pytest.mark.parametrize("seed", range(20))
def test_a_rearranged_tree_equals_a_plain_average_by_name(seed):
    rng, use_buffers = random.Random(seed), seed % 2
    model = random_tree(rng)
    average = ts.NameMatchedAveragedModel(model, use_buffers=use_buffers, **EMA)
    expected = {}
    for _ in range(8):
        rearrange(model, rng, expected)
        disturb(model)
        average.update_parameters(model)
        for name, tensor in copied(every_name(model)).items():
            averaged = name in expected and (use_buffers or ".p" in name)
            expected[name] = expected[name].lerp(tensor, 1 - 0.9) if averaged else tensor
        assert_same(every_name(average.module), expected)
        assert set(map(frozenset, ts.ties(average.module))) == set(map(frozenset, ts.ties(model)))
