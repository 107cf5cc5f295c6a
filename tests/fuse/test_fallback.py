"""What cannot be fused runs the original step, once, and the recording leaves no trace."""

import gc
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist

import truestep as ts
from tests.fuse.scripts import build
from tests.fuse.twins import (
    assert_alike,
    assert_falls_back,
    assert_fuses,
    everything,
    our_warnings,
    params_of,
    per_parameter,
    take_steps,
    twins,
    weights,
)
from tests.sameness import set_gradients

doubled = torch.compile(lambda x: x * 2, backend="eager")
VECTOR = torch.ones(2)


def sums_over_all(self, p, state):
    self.total = getattr(self, "total", 0) + p.grad.square().sum()
    p.sub_(p.grad / self.total)


def sums_floats(self, p, state):
    self.total = getattr(self, "total", 0) + p.grad.square().sum().item()
    p.sub_(p.grad / self.total)


def keeps_the_last_norm(self, p, state):
    p.sub_(p.grad)
    self.param_groups[0]["norms"] = [p.norm().item()]


def slows_down_all(self, p, state):
    if p.grad.norm() > 3:
        self.param_groups[0]["lr"] *= 0.5
    p.sub_(p.grad, alpha=self.param_groups[0]["lr"])


def swallows_errors(self, p, state):
    try:
        p.sub_(p.grad.cumsum(0))
    except BaseException:
        p.zero_()


def halves_until_small(self, p, state):
    while p.grad.norm() > 1:
        p.grad.div_(2)
    p.sub_(p.grad)


def sets_an_attribute(self, p, state):
    p.seen = getattr(p, "seen", 0) + 1
    p.sub_(p.grad, alpha=p.seen)


OBSTACLES = [
    (lambda self, p, state: p.sub_(p.grad.cumsum(0)), "uses cumsum"),
    (lambda self, p, state: p[1:].sub_(1), "indexes or slices"),
    (lambda self, p, state: p.sub_(p.grad.data_ptr() % 2), "data_ptr"),
    (lambda self, p, state: p.detach().numpy().__isub__(1), "numpy"),
    (lambda self, p, state: p.sub_(doubled(p.grad)), "compiled"),
    (lambda self, p, state: torch.ops.aten.sub_.Tensor(p, p.grad), "torch.ops.aten.sub_"),
    (lambda self, p, state: p.sub_(round(p.grad.norm().item(), 2)), "in plain Python"),
    (lambda self, p, state: state.update(note=random.Random) or p.sub_(1), "keeps a type"),
    (lambda self, p, state: p.div_(torch.stack([p.norm(), p.max()]).max()), "of one parameter's"),
    (lambda self, p, state: p.sub_(p.grad.gather(0, (p > 9).long())), "uses gather"),
    (lambda self, p, state: p.sub_(p.new_tensor([1.0, 2.0]).sum()), "from a list"),
    (lambda self, p, state: p.sub_(p.new_tensor(p.grad.detach())), "several elements"),
    (sums_over_all, "carrying a value"),
    (sums_floats, "carrying a value"),
    (keeps_the_last_norm, "changes something that the parameters share"),
    (slows_down_all, "changes what all of them share"),
    (swallows_errors, "cumsum"),
    (halves_until_small, "branches on the data too often"),
    (sets_an_attribute, "attribute"),
]


@pytest.mark.parametrize(("update", "reason"), OBSTACLES, ids=[reason for _, reason in OBSTACLES])
def test_the_original_runs_with_one_warning(update, reason):
    assert_falls_back(per_parameter(update), reason)


@pytest.mark.parametrize("verdict", [any, all, lambda flags: sum(flags) == 4])
@pytest.mark.parametrize("lazily", [False, True])
def test_a_branch_on_all_parameters_together(verdict, lazily):
    class Wary(torch.optim.SGD):
        def step(self):
            flags = (bool(p.grad.norm() > 2.5) for p in params_of(self))
            if not verdict(flags if lazily else list(flags)):
                super().step()

    assert_falls_back(Wary, "depends on another's data")


def test_the_report_blames_small_tensors_only_if_a_full_recording_would_do():
    notes = []
    for update in (slows_down_all, lambda self, p, state: p.sub_(VECTOR.sum())):
        optimizer = ts.fuse(per_parameter(update)(weights()), record_in_full=bool(notes))
        set_gradients(params_of(optimizer), 0)
        with our_warnings():
            optimizer.step()
        notes.append(ts.explain(optimizer).notes)
    assert "recording all parameters is slower" in notes[0][0] and not notes[1]


def test_the_warning_and_the_report_give_the_line():
    def update(self, p, state):
        p.sub_(p.grad.flip(0))

    _, fused = assert_falls_back(per_parameter(update), "p.sub_(p.grad.flip(0))")
    assert f"test_fallback.py:{update.__code__.co_firstlineno + 1}" in str(ts.explain(fused))


CALLS = 0


class Busy(torch.optim.Optimizer):
    """Changes all that it can reach, and then does what cannot be fused."""

    made = 0

    def __init__(self, params, last):
        super().__init__(params, {"history": [], "count": torch.zeros(())})
        self.log, self.table, self.last = {"steps": set()}, np.zeros(3), last
        self.generator = random.Random(0)

    @torch.no_grad()
    def step(self):
        global CALLS
        CALLS += 1
        Busy.made += 1
        group = self.param_groups[0]
        group["history"].append(len(group["history"]))
        group["count"] += 1
        self.log["steps"].add(len(self.log["steps"]))
        self.table += 1
        self.state["shared"] = self.state.get("shared", 0) + 1
        for p in group["params"]:
            state = self.state[p]
            state.setdefault("steps", []).append(1)
            state["m"] = state.get("m", 0) + p.grad
            p.grad.mul_(2)
            p.sub_(state["m"] * group["count"])
        self.last(self, p)


def observe(optimizer):
    generators = random.random(), np.random.rand(), torch.rand(()).item()
    own = optimizer.log, optimizer.table.tolist(), optimizer.generator.random()
    return everything(optimizer), generators, own, CALLS, Busy.made


def start(last, monkeypatch):
    monkeypatch.setitem(globals(), "CALLS", 0)
    Busy.made = 0
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    optimizer = Busy(weights(), last)
    set_gradients(params_of(optimizer), 0)
    return optimizer


LAST_ACTS = {
    "nothing": lambda self, p: None,
    "torch": lambda self, p: p.add_(torch.randn_like(p)),
    "a torch number": lambda self, p: p.add_(torch.rand(()).item()),
    "python": lambda self, p: p.add_(random.random()),
    "numpy": lambda self, p: p.add_(np.random.rand()),
    "its own": lambda self, p: p.add_(self.generator.random()),
}


@pytest.mark.parametrize("name", LAST_ACTS)
def test_every_effect_happens_exactly_once(name, monkeypatch):
    runs = []
    for prepare in (lambda optimizer: optimizer, ts.fuse):
        optimizer = prepare(start(LAST_ACTS[name], monkeypatch))
        with our_warnings():
            for _ in range(3):
                optimizer.step()
        runs.append(observe(optimizer))
    assert_alike(runs[1], runs[0])
    assert ts.explain(optimizer).backend == ("cpu" if name == "nothing" else "original")


@pytest.mark.parametrize("name", list(LAST_ACTS)[1:])
def test_strict_raises_and_changes_nothing(name, monkeypatch):
    expected = observe(start(LAST_ACTS[name], monkeypatch))
    optimizer = ts.fuse(start(LAST_ACTS[name], monkeypatch), strict=True)
    with pytest.raises(ts.TruestepError, match=r"Busy\.step cannot be fused: it draws random"):
        optimizer.step()
    assert_alike(observe(optimizer), expected, 0)


def fail(self, p):
    raise LookupError("its own")


def test_the_steps_own_exception_arrives_as_it_would_unfused(monkeypatch):
    runs = []
    for prepare in (lambda optimizer: optimizer, ts.fuse):
        optimizer = prepare(start(fail, monkeypatch))
        with our_warnings() as messages, pytest.raises(LookupError, match="its own") as caught:
            optimizer.step()
        assert not messages
        assert caught.value.__context__ is None
        runs.append(observe(optimizer))
    assert_alike(runs[1], runs[0], 0)
    with pytest.raises(LookupError, match="its own"):
        ts.fuse(start(fail, monkeypatch), strict=True).step()


def test_an_iterator_is_advanced_once():
    kind = per_parameter(lambda self, p, state: p.sub_(next(self.counter)))

    def factory(params):
        optimizer = kind(params)
        optimizer.counter = itertools.count()
        return optimizer

    assert_falls_back(factory, "cannot be wound back")


def test_a_collective_is_not_called_while_recording():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        for collective in (lambda p: dist.all_reduce(p.grad), lambda p: dist.barrier()):
            kind = per_parameter(lambda self, p, state, call=collective: (call(p), p.sub_(p.grad)))
            optimizer = ts.fuse(kind(params := weights()))
            set_gradients(params, 0)
            before = dist.group.WORLD._get_sequence_number_for_group()
            with pytest.warns(ts.TruestepWarning, match="collective|native"):
                optimizer.step()
            assert dist.group.WORLD._get_sequence_number_for_group() == before + len(params)
    finally:
        dist.destroy_process_group()


def test_sparse_and_complex_tensors():
    plain, fused = twins(torch.optim.SGD)
    for optimizer in (plain, fused):
        set_gradients(params := params_of(optimizer), 0)
        params[1].grad = params[1].grad.to_sparse()
    plain.step()
    with pytest.warns(ts.TruestepWarning, match=r"a gradient is sparse.*, for .*\[1\]"):
        fused.step()
    assert_alike(everything(fused), everything(plain), 0)
    optimizer = ts.fuse(torch.optim.Adam([p := torch.ones(3, dtype=torch.complex64)]))
    p.grad = torch.ones_like(p)
    with pytest.warns(ts.TruestepWarning, match="complex"):
        optimizer.step()


def test_state_that_shares_memory():
    def update(self, p, state):
        if not state:
            state["a"] = state["b"] = torch.zeros_like(p)
        state["a"].add_(p.grad)
        p.sub_(state["b"])

    assert_falls_back(per_parameter(update), "share memory")


def test_a_differentiable_step_keeps_its_graph():
    lr = torch.tensor(0.1, requires_grad=True)
    optimizer = torch.optim.SGD([p := torch.ones(3)], lr=lr, differentiable=True)
    p.grad = torch.ones(3)
    with pytest.warns(ts.TruestepWarning, match="differentiable"):
        ts.fuse(optimizer).step()
    assert torch.autograd.grad(p.sum(), lr)[0] == -3


def test_each_step_is_fused_if_it_can_be_whatever_came_before():
    def update(self, p, state):
        p.sub_(p.grad.flip(0) if self.awkward else p.grad)

    optimizer = ts.fuse(per_parameter(update)(params := weights()))
    set_gradients(params, 0)
    backends = []
    with our_warnings():
        for step in range(70):
            optimizer.awkward = step < 40
            optimizer.step()
            backends.append(ts.explain(optimizer).backend)
    assert backends == ["original"] * 40 + ["cpu"] * 30


def test_a_counter_inside_a_function_that_the_optimizer_holds():
    kind = per_parameter(lambda self, p, state: p.sub_(self.schedule()))

    def factory(params):
        count = 0

        def schedule():
            nonlocal count
            count += 1
            return count

        optimizer = kind(params)
        optimizer.schedule = schedule
        return optimizer

    assert_fuses(factory)


def test_two_optimizers_on_two_threads():
    with ThreadPoolExecutor(2) as pool:
        for done in [
            pool.submit(take_steps, twins(torch.optim.Adam, strict=True), 8) for _ in "ab"
        ]:
            done.result(timeout=60)
    assert gc.isenabled()
    assert torch.compile(lambda x: x + 1, backend="eager")(torch.ones(())) == 2


def test_a_step_in_inference_mode():
    pair = twins(torch.optim.Adam, strict=True)
    with torch.inference_mode():
        take_steps(pair, 3)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (
            "self.state = collections.defaultdict(dict)\nself.state[ps[0]]",
            "replaces an optimizer's state (<string>:48",
        ),
        ("if ps: self.add_param_group({'params': []})", "adds a parameter group"),
        ("norms = [p.norm().item() for p in ps]; norms.index(max(norms))", "as a whole"),
        ("self.inner.step()", "holds an optimizer whose groups"),
    ],
)
def test_the_reason_is_what_the_step_has_done(line, reason):
    optimizer = ts.fuse(build(line)[0])
    optimizer.inner = torch.optim.SGD(optimizer.all[:3])
    set_gradients(optimizer.all, 0)
    with our_warnings() as messages:
        optimizer.step()
    assert reason in messages[0]
