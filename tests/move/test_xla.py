"""Real XLA, on its CPU device. `make xla` runs this in an environment of its own."""

import pytest
import torch

import truestep as ts
from tests.move.models import Tied, assert_same, copied, structure, train
from tests.move.test_moving import Views

pytestmark = pytest.mark.slow


@pytest.fixture
def xla(monkeypatch):
    monkeypatch.setenv("PJRT_DEVICE", "CPU")
    return pytest.importorskip("torch_xla")


@pytest.mark.timeout(1800)
def test_bart_large_stays_tied_through_a_training_step(xla):
    from transformers import AutoConfig, BartForConditionalGeneration

    config = AutoConfig.from_pretrained("facebook/bart-large-cnn")
    model = BartForConditionalGeneration(config)
    before, weight = structure(model), model.lm_head.weight.detach().clone()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    ts.move(model, xla.device(), optimizer=optimizer)
    assert structure(model) == before
    assert {p.device.type for p in model.parameters()} == {"xla"}

    tokens = torch.arange(4, 12).unsqueeze(0).to(xla.device())
    model(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
    xla.sync()
    assert structure(model) == before
    stepped = model.lm_head.weight.detach().cpu()
    assert not torch.equal(stepped, weight)
    assert torch.equal(model.model.encoder.embed_tokens.weight.detach().cpu(), stepped)
    print(f"\n{before[1]} parameters before the move, {structure(model)[1]} after a step on XLA")


def test_a_plain_move_unties_and_keep_ties_mends_it(xla):
    model = Tied()
    before, values = structure(model), copied(model.state_dict())
    with ts.keep_ties(model):
        model.to(xla.device())
        assert structure(model) != before
    assert structure(ts.move(model, "cpu")) == before
    assert_same(model.state_dict(), values)


def test_views_are_refused(xla):
    with pytest.raises(ts.TruestepError, match="weight, transposed, row"):
        ts.move(Views(), xla.device())


def test_both_averages_follow_a_tied_model_there(xla):
    results = []
    for device in ("cpu", xla.device()):
        model = Tied()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        ema = ts.EMA(model, "equal").attach(optimizer)
        ts.move(model, device, optimizer=optimizer)
        average = ts.NameMatchedAveragedModel(model)
        for step in range(3):
            train(model, optimizer, [step])
            average.update_parameters(model)
            xla.sync()
        assert structure(average.module) == structure(model)
        for state in (ema.state_dict(), average.module.state_dict()):
            results.append({name: tensor.cpu() for name, tensor in state.items()})
    for result in results[1:]:
        torch.testing.assert_close(result, results[0])
