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


def test_an_attached_ema_follows_a_tied_model_there(xla):
    def on_host():
        xla.sync()
        return {name: tensor.cpu().clone() for name, tensor in model.state_dict().items()}

    model, history = Tied(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    ema = ts.EMA(model, "equal").attach(optimizer)
    ts.move(model, xla.device(), optimizer=optimizer)
    for step in range(4):
        train(model, optimizer, [step])
        history.append(on_host())
        means = {
            name: torch.stack([live[name] for live in history]).mean(0)
            for name, _ in model.named_parameters(remove_duplicate=False)
        }
        with ema.applied():
            torch.testing.assert_close(on_host(), history[-1] | means)
        assert_same(on_host(), history[-1])
