import pytest
import torch
from torch import nn

import truestep as ts
from tests.move.models import Tied, assert_same, copied, ready, structure, train, transformer
from tests.move.test_moving import Views


@pytest.mark.parametrize("kind", ["bart", "t5", "gpt2"])
@pytest.mark.parametrize(
    "code",
    [
        lambda model: model.to("meta"),
        lambda model: model.to(ready("lazy")),
        lambda model: model.to("meta").to_empty(device="cpu"),
        lambda model: model.load_state_dict(copied(model.state_dict()), assign=True),
    ],
    ids=["meta", "lazy", "to_empty", "assign"],
)
def test_ties_outlast_code_that_breaks_them(kind, code):
    model = transformer(kind)
    before = structure(model)
    model.lm_head.weight.no_decay = True
    with ts.keep_ties(model):
        code(model)
        assert structure(model) != before
    assert structure(model) == before
    assert model.lm_head.weight.no_decay


def test_an_assigned_weight_is_stepped_once():
    plain, assigned = Tied(), Tied(seed=1).to("cpu")
    with ts.keep_ties(assigned):
        assigned.load_state_dict(Tied().state_dict(), assign=True)
    for model in (plain, assigned):
        train(model, torch.optim.AdamW(model.parameters()), range(2))
    assert_same(assigned.state_dict(), plain.state_dict())


def test_shared_buffers_and_views_outlast_a_cast():
    model = nn.Sequential(Tied(), Views())
    with ts.keep_ties(model):
        model.double()
    assert model[0].mask is model[0].first.mask
    model[1].row.fill_(-1)
    assert model[1].transposed.dtype == torch.float64
    assert model[1].transposed[0].tolist() == model[1].weight[:, 0].tolist() == [4, -1, 12]


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("wrap", [lambda model: model, nn.DataParallel])
def test_loading_different_values_under_tied_names_is_refused_before_it_starts(assign, wrap):
    model = wrap(Tied())
    before, weights = copied(model.state_dict()), copied(wrap(Tied(seed=1)).state_dict())
    weights[next(key for key in weights if "head" in key)][3, 1] += 1
    with (
        pytest.raises(ts.TruestepError, match=r"embed.weight and head.weight"),
        ts.keep_ties(model),
    ):
        model.load_state_dict(weights, assign=assign)
    assert_same(model.state_dict(), before)
    model.load_state_dict(weights)


def test_different_values_left_behind_are_an_error():
    model = Tied()
    with pytest.raises(ts.TruestepError, match=r"mask and first\.mask"), ts.keep_ties(model):
        model.mask = model.mask + 1


def test_views_that_disagree_are_an_error():
    model = Views()
    weights = copied(model.state_dict())
    weights["transposed"][0, 0] = 99
    with (
        pytest.raises(ts.TruestepError, match=":\n  weight and transposed\nG"),
        ts.keep_ties(model),
    ):
        model.load_state_dict(weights)
    with pytest.raises(ts.TruestepError, match="weight and row"), ts.keep_ties(model):
        model.double().row.add_(1)
    model = Views()
    with pytest.raises(ts.TruestepError, match=r"transposed, row .* lazy"), ts.keep_ties(model):
        model.to(ready("lazy"))


def test_the_original_is_kept_and_an_exception_goes_through():
    model = Tied()
    original = model.head.weight
    with pytest.raises(KeyError), ts.keep_ties(model):
        model.embed.weight = nn.Parameter(original.detach().clone())
        raise KeyError
    assert model.embed.weight is model.head.weight is original


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_module_keeps_its_ties():
    model = torch.jit.script(Tied())
    with ts.keep_ties(model):
        model.double()
    assert structure(ts.move(model, torch.float32)) == structure(Tied())


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_assigning_one_tied_name_assigns_them_all(device):
    model = ts.move(transformer("bart"), device)
    before, (group,) = structure(model), ts.ties(model)
    values = {name: t + 1 for name, t in transformer("bart").state_dict().items()}
    file = {name: t for name, t in values.items() if name not in group[:-1]}
    with ts.keep_ties(model):
        result = model.load_state_dict(file, assign=True, strict=False)
    assert sorted(result.missing_keys) == sorted(group[:-1])
    assert structure(model) == before and group[0] not in file
    assert_same(model.state_dict(), values)


def test_a_name_that_is_left_on_meta_takes_the_values_of_the_one_that_was_filled():
    model = ts.move(transformer("gpt2"), "meta")
    with ts.keep_ties(model):
        weight = model.lm_head.weight = nn.Parameter(torch.randn(model.lm_head.weight.shape))
    assert model.transformer.wte.weight is weight
