import copy
import weakref

import pytest
import torch
from torch import nn

import truestep as ts
from tests.move.models import (
    Tied,
    assert_same,
    backward,
    copied,
    ready,
    structure,
    train,
    transformer,
)


@pytest.fixture(params=["default", "overwrite", "swap"])
def conversion_flag(request):
    setter = getattr(torch.__future__, f"set_{request.param}_module_params_on_conversion", bool)
    setter(True)
    yield request.param
    setter(False)


class Views(nn.Module):
    def __init__(self):
        super().__init__()
        base = torch.arange(20.0)
        self.weight = nn.Parameter(base[4:16].view(3, 4))
        self.transposed = nn.Parameter(self.weight.detach().t())
        self.register_buffer("row", base[8:12])


@pytest.mark.parametrize("device", ["meta", "lazy"])
@pytest.mark.parametrize("kind", ["bart", "t5", "gpt2"])
def test_transformers_stay_tied(kind, device):
    model = transformer(kind)
    before, values = structure(model), copied(model.state_dict())
    assert structure(copy.deepcopy(model).to(ready(device))) != before
    assert ts.move(model, device) is model
    assert structure(model) == before
    assert {t.device.type for t in model.state_dict().values()} == {device}
    if device == "meta":
        assert ts.materialize(model, "cpu") is model
        model.load_state_dict(values)
    else:
        ts.move(model, "cpu")
    assert structure(model) == before
    assert_same(model.state_dict(), values)


def test_bart_keeps_its_49_parameters_under_every_conversion_flag(conversion_flag):
    model = ts.move(transformer("bart"), torch.float64)
    assert len(list(model.parameters())) == 49
    assert [len(group) for group in ts.ties(model)] == [4]


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [
        ((torch.float64,), {}),
        (("cpu", torch.bfloat16, True), {}),
        ((torch.ones(1, dtype=torch.float16),), {}),
        ((), {"memory_format": torch.channels_last}),
        ((), {}),
    ],
)
def test_the_result_is_that_of_module_to(args, kwargs):
    model = nn.Sequential(Tied(), nn.Conv2d(2, 3, 2))
    expected = copy.deepcopy(model).to(*args, **kwargs).state_dict()
    found = ts.move(model, *args, **kwargs).state_dict()
    assert_same(found, expected)
    assert [t.stride() for t in found.values()] == [t.stride() for t in expected.values()]
    assert model[0].mask is model[0].first.mask


def test_a_shared_tensor_is_transferred_once():
    class Count(torch.overrides.TorchFunctionMode):
        transfers = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            self.transfers += func is torch.Tensor.to and result is not args[0]
            return result

    model = Tied()
    with Count() as count:
        ts.move(model, "meta")
    assert count.transfers == len([*model.parameters(), *model.buffers()])


class Marked(nn.Parameter):
    pass


@pytest.mark.parametrize("target", [torch.float64, "lazy"])
@pytest.mark.parametrize("weakly_held", [False, True])
def test_what_a_tensor_carries_survives(target, weakly_held, conversion_flag):
    model, kind = Tied(), Marked
    if conversion_flag == "swap":  # Under this flag torch itself refuses both.
        kind, weakly_held = nn.Parameter, False
    model.head.weight = model.embed.weight = weight = kind(model.embed.weight.data)
    backward(model)
    gradient, calls = weight.grad.clone(), []
    weight.no_decay = model.mask.note = "kept"
    handle = weight.register_hook(lambda grad: calls.append("before"))
    weight.register_post_accumulate_grad_hook(lambda p: calls.append("after"))
    reference = weakref.ref(weight) if weakly_held else None

    ts.move(model, ready(target))
    moved = model.head.weight
    assert (moved is weight) or reference or conversion_flag == "overwrite"
    assert moved is model.embed.weight and type(moved) is kind
    assert moved.no_decay == model.first.mask.note == "kept"
    assert moved.requires_grad and not model.second.bias.requires_grad
    assert (moved.grad.dtype, moved.grad.device) == (moved.dtype, moved.device)
    assert torch.equal(moved.grad.cpu().float(), gradient)
    moved.sum().backward()
    handle.remove()
    moved.sum().backward()
    assert calls == ["before", "after", "after"]


@pytest.mark.parametrize("kind", [torch.optim.NAdam, torch.optim.ASGD, torch.optim.Adafactor])
def test_an_optimizer_follows_a_cast(kind, conversion_flag):
    model = Tied()
    optimizer = kind(model.parameters())
    train(model, optimizer, range(2))
    before = copy.deepcopy(optimizer.state_dict()["state"])
    ts.move(model, torch.float64, optimizer=optimizer)
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, model.parameters()))
    for index, state in optimizer.state_dict()["state"].items():
        for key, value in state.items():
            scalar = key in ("step", "mu_product", "eta", "mu")
            assert value.dtype == (torch.float32 if scalar else torch.float64)
            assert torch.equal(value.float(), before[index][key])
    train(model, optimizer, [2])
    assert optimizer.state[model.head.weight]["step"] == 3


@pytest.mark.parametrize(
    ("before", "after", "state_dtype"),
    [
        (torch.float32, torch.bfloat16, torch.float32),
        (torch.bfloat16, torch.float64, torch.float64),
        (torch.float64, torch.bfloat16, torch.float32),
    ],
)
def test_the_state_beside_master_weights_stays_float32_at_least(before, after, state_dtype):
    model = ts.move(nn.Linear(3, 2), before)
    optimizer = ts.optim.Adam(model.parameters(), master_weights=True, foreach=True)
    model(torch.rand(3, dtype=before)).sum().backward()
    optimizer.step()
    moment = optimizer.state[model.weight]["exp_avg"].to(state_dtype, copy=True)
    ts.move(model, after, optimizer=optimizer)
    assert_same({"moment": optimizer.state[model.weight]["exp_avg"]}, {"moment": moment})
    optimizer.step()
    assert optimizer.state[model.weight]["step"] == 2


class Counting(ts.optim.RuleOptimizer):
    initial_state = staticmethod(lambda param: {"count": 300})

    @staticmethod
    def rule(param, grad, state):
        state["count"] = state["count"] + 1
        return param - grad


def test_counters_and_hyperparameters_are_not_rounded():
    model = nn.ParameterList([torch.tensor(1.0), torch.tensor(2.0), torch.ones(3)])
    ours = Counting([model[0]], {}, foreach=True)
    model[0].grad = torch.ones(())
    ours.step()
    theirs = torch.optim.SGD([model[1], model[2]], lr=torch.tensor([0.001]))
    for param in model[1], model[2]:
        theirs.state[param] = {"seen": torch.tensor(301.0), "step": torch.tensor([301.0])}
        theirs.state[param]["moment"] = torch.ones_like(param)
    ts.move(model, torch.bfloat16, optimizer=[ours, theirs])
    assert ours.state[model[0]]["count"].item() == 301
    assert theirs.param_groups[0]["lr"].dtype == torch.float32
    for state in theirs.state.values():
        assert (state["seen"].item(), state["step"].item()) == (301, 301)
        assert state["moment"].dtype == torch.bfloat16


class Misleading(ts.optim.RuleOptimizer):
    initial_state = staticmethod(lambda param: {"count": 0, "step": torch.zeros_like(param)})

    @staticmethod
    def rule(param, grad, state):
        state["count"], state["step"] = state["count"] + 1, state["step"] / 2 + grad
        return param - state["step"]


@pytest.mark.parametrize("shape", [(), (1,)])
def test_a_rules_counters_are_those_that_it_declares(shape):
    model = nn.ParameterList([torch.ones(shape)])
    optimizer = Misleading(model.parameters(), {}, foreach=True)
    model[0].grad = torch.ones(shape)
    optimizer.step()
    ts.move(model, "meta", torch.float64, optimizer=optimizer)
    count, step = optimizer.state[model[0]].values()
    assert (count.item(), count.dtype) == (1, torch.float32)
    assert step.is_meta and step.dtype == torch.float64


def test_tensor_betas_follow_a_capturable_optimizer():
    model, betas = nn.Linear(2, 2), (torch.tensor(0.9), torch.tensor(0.99))
    optimizer = torch.optim.Adam(model.parameters(), betas=betas, capturable=True)
    ts.move(model, "meta", optimizer=optimizer)
    assert [beta.is_meta for beta in optimizer.param_groups[0]["betas"]] == [True, True]


def test_training_goes_on_across_a_move_to_another_device():
    runs = []
    for device in ("cpu", ready("lazy")):
        model = Tied().eval()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False)
        train(model, optimizer, range(2))
        ts.move(model, device, optimizer=optimizer)
        state = optimizer.state[model.head.weight]
        assert (state["exp_avg"].device.type, state["step"].device.type) == (device, "cpu")
        train(model, optimizer, [2])
        runs.append(ts.move(model, "cpu").state_dict())
    torch.testing.assert_close(*runs)


def test_nested_state_inner_optimizers_and_foreign_parameters():
    model, other = Tied(), nn.Parameter(torch.ones(2))
    inner = torch.optim.SGD([model.scale, model.head.weight, other])
    outer = torch.optim.SGD([model.head.weight])
    outer.base = inner
    inner.state[model.head.weight] = {"past": {0.9: [torch.ones(3), 7]}, "n": torch.arange(2)}
    inner.state[other] = {"buffer": torch.ones(2)}
    ts.move(model, "meta", torch.float64, optimizer=[outer])
    state = inner.state[model.head.weight]
    assert (state["past"][0.9][0].dtype, state["past"][0.9][1]) == (torch.float64, 7)
    assert state["n"].is_meta and state["n"].dtype == torch.int64
    assert other.is_cpu and inner.state[other]["buffer"].is_cpu


def test_views_stay_views(conversion_flag):
    model = ts.move(Views(), torch.float64)
    assert torch.equal(model.transposed, Views().transposed.double())
    ts.materialize(ts.move(model, "meta"), "cpu")
    with torch.no_grad():
        model.weight.copy_(torch.arange(12).view(3, 4))
    assert torch.equal(model.transposed, model.weight.t())
    assert model.row.tolist() == [4, 5, 6, 7]


def test_views_that_cannot_stay_views_are_refused_by_name():
    model = nn.Sequential(nn.Linear(2, 2), Views())
    with pytest.raises(ts.TruestepError, match=r"1.weight, 1.transposed, 1.row .* lazy"):
        ts.move(model, ready("lazy"))
    model[1].register_buffer("image", model[1].weight.detach().view(1, 3, 2, 2))
    with pytest.raises(ts.TruestepError, match=r"1.image .* torch.channels_last"):
        ts.move(model, memory_format=torch.channels_last)
    model[1].register_buffer("bits", model[1].row.view(torch.int32))
    with pytest.raises(ts.TruestepError, match=r"1.bits .* different dtypes"):
        ts.move(model, torch.float64)
    ts.move(model, "cpu", torch.float32)
    assert all(p.is_cpu and p.dtype == torch.float32 for p in model.parameters())


def test_modules_that_cache_their_tensors_are_told():
    model, inputs = nn.LSTM(3, 4), torch.randn(2, 3)
    values, expected = copied(model.state_dict()), model(inputs)[0].detach()
    ts.materialize(ts.move(model, "meta"), "cpu").load_state_dict(values)
    assert torch.equal(model(inputs)[0], expected)


def test_a_module_whose_shapes_are_not_known_yet_moves():
    model = ts.move(nn.LazyLinear(3), torch.float64)
    assert model(torch.ones(2, dtype=torch.float64)).dtype == torch.float64


@pytest.mark.parametrize("target", [torch.float16, "meta"])
def test_a_failure_half_way_changes_nothing(target):
    class Stubborn(nn.Module):
        def _apply(self, fn):
            raise OSError("no")

    model = nn.Sequential(Tied(), Stubborn())
    backward(model[0])
    values, gradient = copied(model.state_dict()), model[0].scale.grad
    with pytest.raises(OSError, match="no"):
        ts.move(model, target)
    assert_same(model.state_dict(), values)
    assert model[0].scale.grad is gradient


def test_bad_arguments():
    model = Tied()
    with pytest.raises(TypeError, match=r"torch\.int32"):
        ts.move(model, torch.int32)
    with pytest.raises(TypeError, match="Optimizer, but got str"):
        ts.move(model, "meta", optimizer="adam")
    model.second.to("meta")
    with pytest.raises(
        NotImplementedError, match=r"second.weight, second.bias. Use ts.materialize"
    ):
        ts.move(model, "cpu", torch.float64)
    assert model.scale.dtype == torch.float32


def test_materialize_keeps_the_values_of_what_was_not_on_meta():
    model = nn.Linear(2, 2, device="meta")
    model.register_buffer("frequencies", torch.arange(50.0), persistent=False)
    ts.materialize(model, "cpu")
    assert model.weight.is_cpu and model.frequencies.tolist() == list(range(50))
