"""Objects in an optimizer's state, optimizers inside optimizers, and unknown classes in pickles."""

import collections
import dataclasses
import enum
import fractions
import sys
import types

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import truestep as ts
from tests.checkpoint.runs import Net, assert_identical, make_run, snapshot, train
from tests.checkpoint.test_optimizers import third_party
from truestep.cli import main
from truestep.errors import DamagedCheckpointError


def assert_continues_alike(resumed, uninterrupted, steps=range(3, 8)):
    for run in (resumed, uninterrupted):
        schedulers = [run["scheduler"]] if "scheduler" in run else []
        train(run["model"], run["optimizer"], steps, *schedulers)
    assert_identical(resumed["model"].state_dict(), uninterrupted["model"].state_dict())


class Side(enum.Enum):
    UP, DOWN = "up", "down"


@dataclasses.dataclass(slots=True)
class Tally:
    side: Side
    count: int = 0


class Trace:
    def __init__(self, p):
        self.total, self.tally = torch.zeros_like(p), Tally(Side.UP)

    def follow(self, grad):
        self.tally.count += 1
        self.tally.side = Side.DOWN if self.tally.side is Side.UP else Side.UP
        return (
            self.total.add_(grad, alpha=1 if self.tally.side is Side.UP else 0.5) / self.tally.count
        )


class Tracing(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            if p.grad is not None:
                p -= 0.1 * self.state[p].setdefault("trace", Trace(p)).follow(p.grad)


def galore(model):
    options = {"rank": 2, "update_proj_gap": 4, "scale": 1.0, "projection_type": "full"}
    return third_party("GaLore")([{"params": list(model.parameters()), **options}])


def tracing(model):
    return Tracing(model.parameters())


@pytest.mark.parametrize("build", [galore, tracing])
@pytest.mark.parametrize("form", ["truestep", "converted", "torch.save"])
def test_objects_of_the_optimizers_package_resume(tmp_path, build, form):
    saved, fresh, path = make_run(0, 3, build), make_run(1, 0, build), tmp_path / "run"
    if form == "torch.save":
        torch.save(snapshot(saved), path)
    else:
        ts.save(path, saved)
    if form == "converted":
        assert main(["convert", str(path), str(tmp_path / "run.pt")]) == 0
        path = tmp_path / "run.pt"
    ts.load(path, fresh)
    assert_continues_alike(fresh, saved)


class Finalised:
    def __del__(self):
        pass


@pytest.mark.parametrize(
    ("name", "attributes"),
    [
        ("subprocess.Popen", {}),
        ("torch.utils.data.DataLoader", {}),
        ("wave.Wave_read", {}),
        (f"{__name__}.fractions.Fraction", {}),
        (f"{__name__}.galore", {}),
        (f"{__name__}.Finalised", {}),
        (f"{__name__}.Trace", {"follow": 1}),
        (f"{__name__}.Trace", {"__class__": 1}),
        (f"{__name__}.Side", {"<arguments>": ("sideways",)}),
    ],
)
def test_a_file_cannot_choose_another_class(name, attributes):
    source, fresh = snapshot(make_run(0, 0, tracing)), make_run(1, 0, tracing)
    source["optimizer"]["state"][1] = {"trace": {"<class>": name, **attributes}}
    before, modules = snapshot(fresh), set(sys.modules)
    with pytest.raises(ts.TruestepError, match=rf"optimizer/embed.weight/trace: a {name}"):
        ts.load(source, fresh)
    assert_identical(snapshot(fresh), before)
    assert "wave" not in sys.modules.keys() - modules


@pytest.mark.parametrize("kind", ["foreign", "local", "shared", "parameter"])
def test_an_object_that_could_not_come_back_is_refused_by_save(tmp_path, kind):
    run = make_run(0, 1, tracing)
    first, second = (run["optimizer"].state[p] for p in run["model"].a.parameters())
    if kind == "parameter":
        second["trace"].total = run["model"].a.bias
    else:
        local = dataclasses.make_dataclass("Local", ["x"])(1)
        choices = {"foreign": fractions.Fraction(1), "local": local, "shared": first["trace"]}
        second["trace"] = choices[kind]
    with pytest.raises(ts.TruestepError, match=r"a\.bias/trace: a "):
        ts.save(tmp_path / "run", run)


@dataclasses.dataclass(frozen=True)
class Settings:
    side: Side
    sizes: tuple = (1, 2)


class Switch:
    def __init__(self, side):
        self.parts = {"settings": Settings(side), "sides": [side]}

    def state_dict(self):
        return self.parts

    def load_state_dict(self, state):
        self.parts = state


def test_dataclasses_and_enums_are_plain_values_but_objects_get_their_own_back(tmp_path):
    values = {"settings": Settings(Side.DOWN), "by_side": {Side.UP: 1}}
    ts.save(tmp_path, values | {"switch": Switch(Side.DOWN)})
    loaded = ts.load(tmp_path, {"switch": (switch := Switch(Side.UP))})
    assert loaded == {"settings": {"side": "down", "sizes": (1, 2)}, "by_side": {"up": 1}}
    assert switch.parts == Switch(Side.DOWN).parts
    for bad in ({Settings(Side.UP): 1}, {Settings(Side.UP)}, {Side.UP: 1, "up": 2}):
        with pytest.raises(ts.TruestepError, match="bad: a "):
            ts.save(tmp_path, {"bad": bad})


class Sharing(torch.optim.Optimizer):
    """Shares its groups with the optimizer inside it, and knows nothing of that one's state."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.05})
        self.base = torch.optim.Adam(self.param_groups)

    def step(self):
        self.base.step()


class Overwriting(Sharing):
    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.base.load_state_dict(state_dict)


class Forwarding(Sharing):
    """Its state dict is the inner one's, whose loader leaves this one with the old groups."""

    def state_dict(self):
        return self.base.state_dict()

    def load_state_dict(self, state_dict):
        self.base.load_state_dict(state_dict)


class Several(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params := list(params), {"lr": 0.05})
        self.parts = {"first": [Sharing(params[:3])], "rest": ts.optim.NAdam(params[3:])}

    def step(self):
        self.parts["first"][0].step()
        self.parts["rest"].step()


class OnCopies(torch.optim.Optimizer):
    """Steps float64 copies, which no model holds."""

    def __init__(self, params):
        super().__init__(params := list(params), {"lr": 0.05})
        self.inner = torch.optim.Adam([p.detach().double() for p in params])

    @torch.no_grad()
    def step(self):
        pairs = list(zip(self.param_groups[0]["params"], self.inner.param_groups[0]["params"]))
        for p, copy in pairs:
            copy.grad = None if p.grad is None else p.grad.double()
        self.inner.step()
        for p, copy in pairs:
            p.copy_(copy)


class Helped(torch.optim.Optimizer):
    """Reaches its optimizers through an object and through a bound method."""

    class Helper:
        __slots__ = ("optimizers", "stranger")

    def __init__(self, params):
        super().__init__(params := list(params), {"lr": 0.05})
        self.helper, self.finish = self.Helper(), torch.optim.NAdam(params[3:]).step
        self.helper.optimizers = [torch.optim.Adam(params[:3])]
        self.helper.stranger = torch.optim.Adam([torch.ones(1)])

    def step(self):
        self.helper.optimizers[0].step()
        self.finish()


def scheduled(kind, seed, steps):
    run = make_run(seed, 0, lambda model: kind(model.parameters()))
    run["scheduler"] = lr_scheduler.ExponentialLR(run["optimizer"], 0.7)
    train(run["model"], run["optimizer"], range(steps), run["scheduler"])
    return run


@pytest.mark.filterwarnings("ignore:.*lr_scheduler")
@pytest.mark.parametrize("kind", [Sharing, Overwriting, Forwarding, Several, OnCopies, Helped])
@pytest.mark.parametrize(("steps", "converted"), [(3, False), (3, True), (0, False)])
def test_the_state_of_inner_optimizers_resumes(tmp_path, kind, steps, converted):
    saved, fresh, path = scheduled(kind, 0, steps), scheduled(kind, 1, 1), tmp_path / "run"
    ts.save(path, saved)
    if converted:
        assert main(["convert", str(path), str(tmp_path / "run.pt")]) == 0
        path = tmp_path / "run.pt"
    ts.load(path, fresh)
    assert_continues_alike(fresh, saved)


def test_a_helpers_optimizer_of_other_parameters_is_left_alone(tmp_path):
    ts.save(tmp_path, scheduled(Helped, 0, 0))
    stranger = (fresh := scheduled(Helped, 1, 0))["optimizer"].helper.stranger
    stranger.param_groups[0]["lr"] = 7
    ts.load(tmp_path, fresh)
    assert stranger.param_groups[0]["lr"] == 7


def test_a_file_without_the_inner_state_says_so():
    source, fresh = snapshot(scheduled(Sharing, 0, 0)), scheduled(Sharing, 1, 0)
    assert (
        "optimizer/base: the checkpoint has no state for it" in ts.load(source, fresh).report.notes
    )


def test_a_failed_load_puts_the_inner_state_and_the_shared_groups_back(tmp_path):
    class Refusing(Switch):
        def load_state_dict(self, state):
            if state["sides"] == [Side.UP]:
                raise ValueError

    ts.save(tmp_path, scheduled(Overwriting, 0, 3) | {"last": Refusing(Side.UP)})
    fresh, twin = scheduled(Overwriting, 1, 2), scheduled(Overwriting, 1, 2)
    with pytest.raises(ts.TruestepError, match="'last' refused"):
        ts.load(tmp_path, fresh | {"last": Refusing(Side.DOWN)})
    assert_continues_alike(fresh, twin)


@pytest.fixture
def stranger(monkeypatch):
    """A module whose classes fail the test when a pickle uses them, once `arm()` is called."""
    module, used = types.ModuleType("stranger"), []
    monkeypatch.setitem(sys.modules, "stranger", module)
    for name, base in {"Thing": object, "Table": dict, "Row": list}.items():
        setattr(module, name, type(name, (base,), {"__module__": "stranger"}))

    def arm():
        vars(module).clear()
        module.__getattr__ = lambda name: used.append(name) if name[0] != "_" else None

    module.arm = arm
    yield module
    assert not used


@pytest.mark.parametrize("is_zip", [True, False])
def test_unknown_classes_are_not_run_and_block_nothing(tmp_path, stranger, is_zip, capsys):
    thing, loop = stranger.Thing(), stranger.Thing()
    loop.method = fractions.Fraction.limit_denominator  # It is pickled as a call of getattr.
    thing.size, thing.table, loop.again = 3, stranger.Table(a=torch.ones(2)), loop
    containers = {
        "row": stranger.Row([1, 2]),
        "recent": collections.deque([1], 4),
        "lists": collections.defaultdict(list, a=[1]),
    }
    content = {"model": Net(0).state_dict(), "args": thing, "loop": [loop], "log": {"last": thing}}
    torch.save(
        content | containers, path := tmp_path / "run", _use_new_zipfile_serialization=is_zip
    )
    stranger.arm()

    loaded = ts.load(path, {"model": (model := Net(1))})
    assert_identical(model.state_dict(), Net(0).state_dict())
    record = {"<class>": "stranger.Thing", "size": 3, "table": {"a": torch.ones(2)}}
    assert_identical(dict(loaded), containers | {"log": {"last": record}, "row": [1, 2]})
    assert "args: not read" in str(loaded.report) and "loop: not read" in str(loaded.report)
    with pytest.raises(KeyError, match=r"stranger\.Thing"):
        loaded["args"]
    with pytest.raises(ts.TruestepError, match=r"switch: it holds a pickled stranger\.Thing"):
        ts.load(path, {"switch": Switch(Side.UP)}, keys={"switch": "log"})
    for command in (["inspect", path], ["check", path], ["convert", path, tmp_path / "new"]):
        assert main(list(map(str, command))) == 0
        assert "Not read: args" in capsys.readouterr().out
    assert_identical(dict(ts.load(tmp_path / "new")), dict(loaded))


def test_a_tensor_that_cannot_be_read_blocks_only_its_entry():
    source = {"model": Net(0).state_dict(), "plan": {"a.b": torch.empty(2, device="meta")}}
    assert "plan/a.b in the dict is a tensor on the meta" in str(
        ts.load(source, {"model": Net()}).report
    )


@pytest.mark.parametrize("is_bare", [True, False])
def test_a_pickled_run_is_refused_with_advice_that_works(tmp_path, is_bare):
    saved, fresh = make_run(0, 2), make_run(1)
    torch.save(saved["model"] if is_bare else saved | {"step": 2}, tmp_path / "run")
    target = {"model": fresh["model"]} if is_bare else fresh
    with pytest.raises(ts.TruestepError, match=r"pickled .*Net.*weights_only=False") as caught:
        ts.load(tmp_path / "run", target)
    assert not isinstance(caught.value, DamagedCheckpointError)
    ts.load(torch.load(tmp_path / "run", weights_only=False), target)
    assert_identical(snapshot(target), snapshot({key: saved[key] for key in target}))


@pytest.mark.parametrize("holder", [dict, lambda named: [dict(named)]])
def test_a_container_of_parameters_names_them(tmp_path, holder):
    saved = make_run(0, 2)
    fresh = make_run(1, 0, lambda model: torch.optim.AdamW([*model.parameters()][::-1]))
    fresh["model"].load_state_dict(dict(saved["model"].named_buffers()), strict=False)
    for call, run in ((ts.save, saved), (ts.load, fresh)):
        weights = holder(run["model"].named_parameters())
        call(tmp_path, {"weights": weights, "optimizer": run["optimizer"]})
    assert_continues_alike(fresh, saved)
    assert isinstance(fresh["model"].a.weight, nn.Parameter)
