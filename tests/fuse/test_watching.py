"""Which steps a sample of the parameters can stand for, and what those cost that it cannot."""

import collections
import tracemalloc

import pytest
import torch

import truestep as ts
from tests.fuse.scripts import WORLD, build, compare, is_quick
from tests.fuse.twins import (
    assert_alike,
    assert_fuses,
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
    "a repeated value": "for p, rate in zip(ps, itertools.repeat(lr)): descend(p, rate)",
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


# Each step, its reason, and which of its lines that names.
REASONS = [
    ("self.state.clear()", "state as a whole", 1),
    ("[p.ndim for p in ps].pop()", "each parameter as a whole", 1),
    ("max(ps, key=torch.numel)", "each parameter as a whole", 1),
    ("for p in ps:\n    for q in ps: pass", "nests, resumes or shares a loop", 2),
    ("for p in ps: descend(p, lr * (p.__hash__() in self.ids))", "the identity of a tensor", 1),
    ("for i, p in enumerate(ps): self.state[p]['i'] = i", "by their position", 1),
    (
        """
        rest, k = iter(ps), 1.0
        while k < 12:
            descend(rest.__next__(), lr * (k == 4)); k += 1""",
        "carrying a value",
        3,
    ),
    ("locals()", "calls locals()", 1),
    ("for i, p in enumerate(each(self)): pass", "a generator over the parameters to enumerate", 1),
    ("by = collections.defaultdict(list)\nfor p in ps: by[p.ndim].append(p)", "one key", 2),
    ("for p in ps: self.log.append(p.ndim)", "changes something that the parameters share", 1),
    ("import time\nfor p in ps: time.time()", "reads the clock", 2),
    ("self.sizes = [p.ndim for p in ps]\nself.other = []", "stores or returns a collection", 1),
    ("top = 99.0\nfor p in ps: top = max(top, p.norm())\nfloat(top)", "Python's max or min", 2),
    (
        "for p in ps:\n    if p.norm() > 0: descend(p, lr)\n    if p.sum() > 0: self.n += 1",
        "changes what all of them share",
        3,
    ),
]


def assert_reason(body, reason, line, **options):
    text = str(compare(body, steps=1, **options)[0])
    assert reason in text and f"(<string>:{WORLD.count(chr(10)) + line})" in text, text


@pytest.mark.parametrize(("body", "reason", "line"), REASONS)
def test_the_reason_is_what_the_step_does(body, reason, line):
    assert_reason(body, reason, line)


@pytest.mark.parametrize(
    ("action", "strict"), [("return", False), ("print(1)", False), ("self.n += 1", True)]
)
def test_a_guard_is_not_blamed_for_what_stands_beside_it(action, strict):
    body = f"""
        sizes = collections.Counter()
        for p in ps:
            if not p.grad.isfinite().all(): {action}
            sizes[p.ndim] += p.numel()
            descend(p, lr)"""
    assert_reason(body, "adds more than one key", 4, strict=strict)


def test_a_meter_that_is_made_inside_the_loop():
    class Meter:
        def __init__(self):
            self.total, self.n, self.top = 0.0, 0, 0.0

        def add(self, x, n):
            self.total += x * n
            self.n += n
            self.top = max(self.top, x)

    class Metered(torch.optim.SGD):
        def step(self):
            for group in self.param_groups:
                for p in group["params"]:
                    meter = self.meters["matrix" if p.ndim > 1 else "vector"]
                    meter.add(p.grad.abs().mean().item(), p.numel())

    params = weights(shapes=[(2, 3)] * 3 + [(3,)] * 3)
    optimizer = Metered([{"params": params[:3]}, {"params": params[3:]}])
    optimizer.meters = collections.defaultdict(Meter)
    set_gradients(params, 0)
    with our_warnings():
        ts.fuse(optimizer).step()
    assert "a total starts inside the loop" in ts.explain(optimizer).reasons[0]


def test_an_object_in_the_state_is_named_by_its_key_and_no_line():
    pair = collections.namedtuple("Pair", "m")
    factory = per_parameter(lambda self, p, state: state.setdefault("pair", pair(p.clone())))
    optimizer = ts.fuse(factory(params := weights()))
    set_gradients(params, 0)
    for _ in range(2):
        with our_warnings():
            optimizer.step()
        reason = ts.explain(optimizer).reasons[0]
        assert reason.startswith("it keeps a Pair as state.pair") and ".py:" not in reason


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (
            "for p in ps:\n    if p.sum() > 0: lr = group['lr'] / 2\n    descend(p, lr)",
            "depends on another's data",
        ),
        (
            """
            for p in ps: self.state[p]["rate"] = lr if p.sum() > 0 else lr / 2
            lr = self.state[ps[0]]["rate"]
            for p in ps: descend(p, lr)""",
            "reads what one parameter's turn has left",
        ),
    ],
)
def test_what_one_parameters_branch_leaves_for_others(body, reason):
    assert all(reason in report.reasons[0] for report in compare(body))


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


def test_clearing_the_state_is_not_blamed_on_its_order():
    class Clears(torch.optim.SGD):
        def step(self):
            self.state.clear()

    optimizer = ts.fuse(Clears(params := weights()), strict=True)
    optimizer.state.update({p: {"count": 1} for p in reversed(params)})
    set_gradients(params, 0)
    optimizer.step()
    assert not optimizer.state
    assert "the optimizer's state as a whole" in ts.explain(optimizer).notes[0]
