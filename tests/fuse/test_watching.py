"""Which steps a sample of the parameters can stand for, and what becomes of their effects."""

import contextlib
import contextvars
import dataclasses
import fnmatch
import functools
import io
import logging
import operator
import os
import pathlib
import queue
import threading
import time
import tracemalloc
import types
import warnings
import weakref

import numpy as np
import pytest
import torch

import truestep as ts
from tests.fuse.scripts import build, compare, is_quick
from tests.fuse.twins import (
    assert_alike,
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

QUICK = {
    "a count": "for p in ps: descend(p, lr / len(ps))",
    "its own list": "for p in self.all: descend(p, lr)",
    "a generator": "for p in each(self): descend(p, lr)",
    "a chain": "for p in itertools.chain.from_iterable([ps, ps[::-1]]): descend(p, lr)",
    "a flag": "found = False\nfor p in ps: descend(p, lr); found |= p.ndim == 1\nself.n += found",
    "a cache": "for p in ps: descend(p, self.table.setdefault(self.t, lr))",
    "a look at the first": "for p in ps: descend(p, lr * ps[0].ndim)",
    "a search": "n = next(p.ndim for p in ps if p.ndim < 2)\nfor p in ps: descend(p, lr * n)",
    "the largest": "n = max(p.numel() for p in ps)\nfor p in ps: descend(p, lr / n)",
    "an empty exception": "for p in ps: descend(p, 0 if p in self.table else lr)",
    "columns": "a, b = zip(*[(p, p.grad) for p in ps])\ntorch._foreach_sub_(a, b, alpha=lr)",
    "a list by index": """
        rates = [None] * len(ps)
        for i, p in enumerate(ps): rates[i] = lr * p.ndim
        for p, rate in zip(ps, rates): descend(p, rate)""",
    "one dtype": """
        kinds = collections.defaultdict(list)
        for p in ps: kinds[p.dtype].append(p)
        for part in kinds.values(): torch._foreach_sub_(part, [p.grad for p in part])""",
    "the state as a whole": """
        for p in ps: self.state[p]["n"] = self.state[p].get("n", 0) + 1
        for p, state in self.state.items(): descend(p, lr * state["n"])
        self.log.append((len(self.state.values()), len(list(self.state))))""",
    "a dict by parameter": """
        old = {p: p.clone() for p in ps}
        for p in ps: descend(p, lr); p.lerp_(old[p], 0.25)
        for p, before in old.items(): p.lerp_(before, 0.5 / len(old))""",
    "a range of that length by chance": """
        self.n = len(ps)
        for _ in range(11): torch._foreach_mul_(ps, 0.99)""",
    "a total": "n = sum(p.numel() for p in ps)\nfor p in ps: descend(p, lr / n)",
    "copies of what it has changed": """
        self.deep.t = self.t
        self.log.append([copy.copy(self.deep).t, copy.deepcopy(self.deep).t])
        for p in ps: descend(p, lr)""",
    "functions and sizes as values": """
        known = [descend, each]
        self.log.append([descend == known[0], known.index(each), len("{}".format(self.module))])
        for p in ps: descend(p, lr / p.shape[1:].numel())""",
    "a default list": """
        for p in ps:
            for beta in group.setdefault("betas", [0.5, 0.9]): descend(p, lr * beta)""",
    "zero_grad": "for p in ps: descend(p, lr)\nself.zero_grad(set_to_none=self.t > 2)",
    "iterators that others make": """
        import statistics
        first, second = itertools.tee(collections.Counter("aab").elements())
        self.log.append([statistics.mean([lr, 0.2]), len(list(first)), next(second)])
        for p in ps: descend(p, lr)""",
    "keywords": "for p in ps: (lambda **given: descend(p, given.pop('lr')))(lr=lr)",
    "effects beside the loop": """
        for p in ps: descend(p, lr * (1 if p.sum() > 0 else 2))
        self.deep.a.b[0]["c"] += 1; self.tick(); self.module[0].p *= 0.9; self.cell += 2
        self.array[1, 1:] += 1; self.long.append(sum(self.long[-3:])); print(self.log, self.cell)
        TOTAL += 1; type(self).calls += 1; self.recent.append(float(self.array.sum()))""",
    "a group that a function picks": """
        max(self.param_groups, key=lambda g: g["lr"])["lr"] *= 0.9
        for p in ps: descend(p, group["lr"])""",
    "a history in the state": """
        for p in ps: descend(p, lr); self.state[p].setdefault("all", []).append(p.norm().item())""",
}
PAYING = {
    "identity": "for p in ps: descend(p, lr * (1 + (LATE and id(p) in self.ids)))",
    "position": "for i, p in enumerate(ps): descend(p, lr * (self.rates[i] if LATE else 1))",
    "carrying": "n = 0\nfor p in ps: n += LATE; descend(p, lr * (1 + (n == 4)))",
    "outside of its turn": "for p in ps: descend(p, lr)\nif LATE: descend(p, lr)",
    "leaving a loop": "for p in ps:\n    descend(p, lr)\n    if LATE and p.ndim == 0: break",
    "prints": "for p in ps:\n    descend(p, lr)\n    if LATE: print(p.ndim)",
}


@pytest.mark.parametrize("name", QUICK)
def test_it_stays_on_the_quick_recording(name):
    assert all(map(is_quick, compare(QUICK[name], steps=4)))


@pytest.mark.parametrize("reason", PAYING)
def test_it_pays_at_the_steps_that_tell_parameters_apart_and_says_where(reason):
    body = PAYING[reason].replace("LATE", "(self.t % 3 == 0)")
    for strict in (False, True):
        reports = compare(body, strict=strict)
        assert list(map(is_quick, reports)) == [True, True, False] * 2
        assert reports[2].fused_fraction == strict
        assert "<string>:" in str(reports[2]) and "To avoid that" in str(reports[2])
        assert reason in str(reports[2])


@pytest.mark.parametrize(
    "body",
    [
        "for p in ps:\n    if p.sum() > 0: lr = group['lr'] / 2\n    descend(p, lr)",
        """
        for p in ps: self.state[p]["rate"] = lr if p.sum() > 0 else lr / 2
        lr = self.state[ps[0]]["rate"]
        for p in ps: descend(p, lr)""",
    ],
)
def test_what_one_parameters_branch_leaves_for_others(body):
    assert all("depends on another's data" in report.reasons[0] for report in compare(body))


def test_a_scalar_parameter_that_is_reached_from_outside():
    def factory(params):
        class Clamping(torch.optim.SGD):
            def step(self):
                super().step()
                params[-1].data.clamp_(-0.01, 0.01)

        return Clamping(params, lr=0.1)

    assert_fuses(factory, make_weights=lambda: weights(shapes=[(3,), (3,), (3,), ()]))


def test_large_tensors_pay_with_a_full_recording():
    def update(self, p, state):
        p.sub_(p.grad, alpha=1 + (p is params_of(self)[1]))

    pair = twins(per_parameter(update), lambda: weights(shapes=[(700, 700)] * 3))
    take_steps(pair, 2)
    assert ts.explain(pair[1]).fused_fraction == 1 and "on all parameters" in str(
        ts.explain(pair[1])
    )


def test_a_loss_is_reported_once():
    for shapes, count in (([(3,), (4,)], 1), ([(3,)] * 200, 0)):
        optimizer = ts.fuse(torch.optim.Adam(params := weights(shapes=shapes)))
        set_gradients(params, 0)
        with our_warnings() as messages:
            for _ in range(25):
                optimizer.step()
        assert ["slower fused" in each for each in messages] == [True] * count


def test_what_is_only_held_costs_nothing():
    class Unreadable(list):
        __iter__ = __len__ = copy = None

    found = []
    for size in (0, 50_000):
        optimizer, _ = build("for p in ps: descend(p, lr)\nself.long.append(self.long[-1])")
        optimizer.long *= 1 + size // 2000
        optimizer.held = [Unreadable(), iter(range(3)), [{"step": i} for i in range(size)]]
        for p in optimizer.all:
            optimizer.state[p]["history"] = [object()] * size
        set_gradients(ts.fuse(optimizer, strict=True).all, 0)
        optimizer.step()
        tracemalloc.start()
        optimizer.step()
        found.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert found[1] < found[0] + 50_000, "a copy of any of them would take eight times that"


def test_containers_in_the_state_keep_their_identity():
    def update(self, p, state):
        p.sub_(p.grad)
        state["own"]["norms"].append(p.norm().item())
        state["own"]["last"][:] = [state["own"]["last"][0] + 1]
        state["own"]["steps"] += 1
        state["shared"]["steps"] += 1

    def factory(params):
        optimizer, shared = per_parameter(update)(params), {"steps": 0}
        optimizer.owns = [{"norms": [], "last": [0, 0], "steps": 0} for _ in params]
        optimizer.lists = [[own["norms"], own["last"]] for own in optimizer.owns]
        for p, own in zip(params, optimizer.owns):
            optimizer.state[p].update(own=own, shared=shared)
        return optimizer

    plain, fused = assert_fuses(factory)
    assert_alike([fused.owns, fused.lists], [plain.owns, plain.lists])
    assert len({id(state["shared"]) for state in fused.state.values()}) == 1


@pytest.mark.parametrize(
    ("dtype", "factor"), [(torch.int32, 1664525), (torch.int64, 6364136223846793005 % 2**40)]
)
@pytest.mark.parametrize("shaped", [False, True])
def test_integers_wrap_as_in_torch(dtype, factor, shaped):
    def update(self, p, state):
        seed = state.setdefault("seed", torch.ones(p.shape if shaped else (), dtype=dtype))
        p.sub_(p.grad * (seed.mul_(factor).add_(1) % 7))

    pair = twins(per_parameter(update))
    take_steps(pair, 1)
    assert ts.explain(pair[1]).fused_fraction == 1
    with pytest.warns(ts.TruestepWarning, match="an integer leaves the range"):
        take_steps(pair, 3, first=1)


def around(act):
    """An optimizer that calls `act(self)` beside a step with a branch, so with several runs."""

    class Acting(torch.optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {})
            self.t, self.seen = 0, []

        @torch.no_grad()
        def step(self):
            self.t += 1
            self.seen.append(act(self))
            for p in params_of(self):
                p.sub_(p.grad, alpha=0.1 if p.norm() > 0 else 0.2)

    return Acting


@dataclasses.dataclass
class Meter:
    count: int = 0

    def tick(self):
        self.count += 1


SCALE = contextvars.ContextVar("scale", default=2)


def appends(self):
    with open(self.path, "a") as file:
        print("step", self.t, file=file)


def appends_by_path(self):
    with pathlib.Path(self.path).open("a") as file:
        file.write(str(fnmatch.fnmatch("bias", "b*")))


def appends_and_measures(self):
    appends(self)
    return os.path.getsize(self.path)


def tells(self):
    with open(self.path, "a") as file:
        return file.write(".") + file.tell()


def drops_when_full(self):
    with contextlib.suppress(queue.Full):
        self.outbox.put_nowait(self.t)


def logs_then_resets(self):
    self.meter.tick()
    logging.getLogger("step").warning("%s", self.meter)
    self.meter.count = 0


def logs_an_error(self):
    try:
        {}[self.t]
    except KeyError:
        logging.getLogger("step").exception("missing")


def redirects(self):
    with contextlib.redirect_stdout(self.text):
        print(self.t)


def locks(self):
    with self.lock, np.errstate(divide="ignore"):
        return SCALE.get() + weakref.proxy(self).t + (time.time() > 0)


@functools.cache
def cached_schedule(step):
    return 1 / step


ACTS = {
    appends: True,
    appends_by_path: True,
    logs_then_resets: True,
    redirects: True,
    locks: True,
    lambda self: cached_schedule(self.t): True,
    lambda self: len(list(map(operator.methodcaller("tick"), [self.meter]))): True,
    lambda self: warnings.warn(f"step {self.t}", stacklevel=1): True,
    appends_and_measures: False,
    tells: False,
    drops_when_full: False,
    logs_an_error: False,
}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("act", ACTS, ids=lambda act: act.__name__)
def test_each_effect_happens_once(act, strict, tmp_path, caplog):
    found = []
    for place, optimizer in enumerate(pair := twins(around(act), strict=strict)):
        optimizer.path = str(path := tmp_path / str(place))
        optimizer.outbox, optimizer.text, optimizer.meter = queue.Queue(2), io.StringIO(), Meter()
        optimizer.lock = threading.Lock()
        path.touch(), caplog.clear()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for step in range(3):
                set_gradients(params_of(optimizer), step)
                optimizer.step()
        said = [(str(w.message), w.lineno) for w in caught if w.category is UserWarning]
        logged = [(r.message, r.funcName, r.exc_info and r.exc_info[0]) for r in caplog.records]
        held = [optimizer.text.getvalue(), optimizer.outbox.qsize(), optimizer.meter.count]
        found.append([everything(optimizer), optimizer.seen, path.read_text(), said, logged, held])
    assert_alike(found[1], found[0])
    assert ts.explain(pair[1]).fused_fraction == (strict or ACTS[act])


def test_a_cached_function_that_reads_the_optimizer():
    def factory(params):
        schedule = functools.cache(lambda epoch: optimizer.t)
        optimizer = around(lambda self: schedule(self.t // 2))(params)
        return optimizer

    plain, fused = pair = twins(factory)
    with our_warnings():
        take_steps(pair, 4)
    assert fused.seen == plain.seen == [1, 2, 2, 4]


def test_a_dict_whose_items_are_attributes_and_an_inner_optimizer_with_a_scheduler():
    class Settings(dict):
        __getattr__, __setattr__ = dict.get, dict.__setitem__

    class Wrapping(torch.optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {})
            self.inner, self.settings = torch.optim.SGD(params, 0.1, 0.9), Settings(count=0)
            self.scheduler = torch.optim.lr_scheduler.StepLR(self.inner, 1, 0.5)

        def step(self):
            self.inner.step()
            self.scheduler.step()
            self.settings.count += getattr(self.settings, "count", 5) + 1

    plain, fused = assert_fuses(Wrapping)
    assert fused.settings == plain.settings == {"count": 15}
    assert fused.scheduler.get_last_lr() == plain.scheduler.get_last_lr()


@pytest.mark.parametrize("before", [1, True])
def test_a_closure_that_changes_what_the_step_has_read(before):
    class Reading(torch.optim.SGD):
        def step(self, closure):
            self.param_groups[0]["lr"] = (self.count, closure())[0] / 10
            super().step()

    def run(optimizer):
        optimizer.count = before
        set_gradients(params_of(optimizer), 0)
        optimizer.step(lambda: setattr(optimizer, "count", 2))
        return everything(optimizer)

    plain, fused = twins(Reading)
    if before is True:
        with pytest.raises(ts.TruestepError, match="closure has changed 'count'"):
            run(fused)
    else:
        with pytest.warns(ts.TruestepWarning, match="before its closure"):
            assert_alike(run(fused), run(plain), 0)


@dataclasses.dataclass(order=True)
class Arm:
    pulls: int


def picks_the_least(self):
    min(self.arms).pulls += 2
    return self.arms.index(min(self.arms))


def reads_through_windows(self):
    self.table[self.t] = 1
    return self.proxy[self.t] + sum(self.values) + len(self.proxy) + len(list(self.proxy.items()))


def formats_a_class_attribute(self):
    type(self).shown = self.t
    return "{0.shown}".format(self.kind)  # noqa: UP030, UP032


def shows_a_list(self):
    self.arms[0].pulls += 1
    return f"{self.arms}"


@pytest.mark.parametrize(
    "act", [picks_the_least, formats_a_class_attribute, reads_through_windows, shows_a_list]
)
def test_native_code_never_sees_what_the_step_has_changed_as_it_was(act):
    plain, fused = pair = twins(around(act))
    for optimizer in pair:
        optimizer.kind = type(optimizer)
        optimizer.arms, optimizer.table = [Arm(0), Arm(1)], (table := {})
        optimizer.proxy, optimizer.values = types.MappingProxyType(table), table.values()
    with our_warnings():
        take_steps(pair, 4)
    assert fused.seen == plain.seen
    assert ts.explain(fused).fused_fraction == (act in (reads_through_windows, shows_a_list))


def test_new_objects_are_known_while_another_thread_is_in_compiled_code():
    """Python then calls functions in another way, which adds a reference to their arguments."""
    inside, done = threading.Event(), threading.Event()

    @torch.compile(backend="eager")
    def waits():
        inside.set()
        done.wait(60)

    thread = threading.Thread(target=waits)
    thread.start()
    try:
        assert inside.wait(60)
        body = "for p in ps: descend(p, lr); self.state[p]['q'] = collections.deque(maxlen=2)"
        assert all(map(is_quick, compare(body, steps=2)))
    finally:
        done.set()
        thread.join()
