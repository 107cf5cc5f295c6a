"""A step sees its own changes, and everyone else sees each of them once."""

import contextlib
import contextvars
import dataclasses
import fnmatch
import functools
import hashlib
import io
import logging
import operator
import os
import pathlib
import queue
import re
import threading
import time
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
    take_steps,
    twins,
    weights,
)
from tests.sameness import set_gradients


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


def extends_a_buffer(self):
    self.buffer += b"x"
    return self.buffer.hex()


def substitutes(self):
    return re.compile("N").sub(lambda _: str(self.t), "step N")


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
    substitutes: True,
    extends_a_buffer: False,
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
        optimizer.lock, optimizer.buffer = threading.Lock(), bytearray()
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


class Slotted:
    __slots__ = ("count",)


# What a step reads before its closure, and how the closure changes that.
EARLY_READS = {
    "an empty dict": ("o.table.get('loss')", "o.table['loss'] = 1"),
    "a key that is no string": ("0 in o.table", "o.table[0] = 1"),
    "a whole dict": ("len(o.table)", "o.table['loss'] = 1"),
    "a class": ("o.calls", "type(o).calls = 1"),
    "a slot": ("o.slotted.count", "o.slotted.count = 1"),
    "a module": ("o.module.count", "o.module.count = 1"),
    "absent from a class": ("getattr(type(o), 'new', 0)", "type(o).new = 1"),
    "absent from an object's class": ("hasattr(o, 'new')", "type(o).new = 1"),
    "absent from a module": ("getattr(o.module, 'new', 0)", "o.module.new = 1"),
    "absent from a slot": ("hasattr(o.empty, 'count')", "o.empty.count = 1"),
    "absent from a tensor": ("hasattr(o.tensor, 'mark')", "o.tensor.mark = 1"),
    "absent from a parameter": (
        "[hasattr(p, 'mark') for p in o.param_groups[0]['params']].count(True)",
        "o.param_groups[0]['params'][1].mark = 1",
    ),
    "hidden by a subclass": ("o.inherited", "type(o).inherited = 1"),
    "an array": ("o.array[0]", "o.array[0] = 1"),
    "a tensor": ("o.tensor.item()", "o.tensor += 1"),
}


@pytest.mark.parametrize("name", EARLY_READS)
def test_no_change_by_the_closure_goes_unseen(name):
    read, change = eval(f"lambda o: {EARLY_READS[name][0]}"), EARLY_READS[name][1]

    class Base(torch.optim.SGD):
        inherited = 0

    class Reading(Base):
        calls = 0

        def step(self, closure):
            self.seen = (read(self), closure())[0]

    o = ts.fuse(Reading(weights()), strict=True)
    o.table, o.array, o.tensor = {}, np.zeros(2), torch.zeros(())
    o.slotted, o.empty, o.module = Slotted(), Slotted(), types.ModuleType("settings")
    o.slotted.count = o.module.count = 0
    o.step(lambda: None)
    assert o.seen == read(o)
    with pytest.raises(ts.TruestepError, match="closure has changed"):
        o.step(lambda: exec(change, {"o": o}))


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


def looks_for_an_equal(self):
    self.arms[0].pulls += 5
    return Arm(5) in self.arms


def matches_a_pattern(self):
    self.arms[0].pulls += 1
    match self.arms[0]:
        case Arm(pulls=count):
            return count


def feeds_a_hash(self):
    self.digest.update(b"step")
    return self.digest.hexdigest()


def gives_out_by_position(self):
    np.clip(self.array + 1, 0, 99, self.array)
    np.copyto(dst=self.array, src=self.array * 2)
    return self.array.flat[0]


class Rate(float):
    def __repr__(self):
        return "a rate"


def formats_a_subclass(self):
    return f"{Rate(0.25):.1f} {Rate(0.25)} {Rate(0.25)!r}"


FUSING = [reads_through_windows, shows_a_list, gives_out_by_position, formats_a_subclass]
FALLING_BACK = [picks_the_least, formats_a_class_attribute, looks_for_an_equal]
FALLING_BACK += [matches_a_pattern, feeds_a_hash]


@pytest.mark.parametrize("act", FUSING + FALLING_BACK)
def test_native_code_never_sees_what_the_step_has_changed_as_it_was(act):
    plain, fused = pair = twins(around(act))
    for optimizer in pair:
        optimizer.kind, optimizer.digest, optimizer.array = (
            type(optimizer),
            hashlib.sha256(),
            np.ones(2),
        )
        optimizer.arms, optimizer.table = [Arm(0), Arm(1)], (table := {})
        optimizer.proxy, optimizer.values = types.MappingProxyType(table), table.values()
    with our_warnings():
        take_steps(pair, 4)
    assert fused.seen == plain.seen
    assert ts.explain(fused).fused_fraction == (act in FUSING)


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


@pytest.mark.parametrize("wrap", ["np.vectorize(rate)", "np.frompyfunc(rate, 1, 1)"])
@pytest.mark.parametrize("is_kept", [False, True])
def test_a_vectorized_function_sees_the_steps_changes_and_has_its_effects_once(wrap, is_kept):
    body = f"""
        def rate(x): self.log.append(self.t); return x / self.t
        rates = (self.table.get('rates') or {wrap})
        for p in ps: descend(p, lr)
        self.n += float(rates(np.arange(3.0)).sum())
    """
    plain, fused = (build(body)[0] for _ in range(2))
    for optimizer in (plain, ts.fuse(fused, strict=True)):
        if is_kept:
            rate = lambda x, o=optimizer: o.log.append(o.t) or x / o.t  # noqa: E731
            optimizer.table["rates"] = eval(wrap, {"np": np, "rate": rate})
    take_steps((plain, fused), 3)
    assert (fused.n, fused.log) == (plain.n, plain.log) and ts.explain(fused).fused_fraction == 1
