"""Sums, extremes and norms over all parameters, and the Python that follows them."""

import textwrap

import prodigyopt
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
from truestep.fuse import planner

# Each leaves a `total` over the parameters that have a gradient, `live`.
TOTALS = {
    "numbers": "total = 0.0\nfor p in live: total += p.grad.square().sum().item()",
    "numbers from an int": "total = 1\nfor p in live: total = float(p.norm()) + total",
    "twice in a turn": """
        total = 0.5
        for p in live:
            total += p.grad.norm().item()
            total -= 0.1 * p.norm().item()
            total += 1e-3
    """,
    "by kind": """
        total = 0.0
        for p in live:
            if p.ndim > 1: total += p.grad.norm().item()
            else: total += p.grad.abs().sum().item()
    """,
    "a product": "total = 1.0\nfor p in live: total *= 1 + p.grad.mean().item() / 9",
    "tensors from a float": "total = 0.0\nfor p in live: total += p.grad.square().sum()",
    "in place": "total = torch.zeros(()).double()\nfor p in live: total.add_(p.norm(), alpha=lr)",
    "in float32": "total = torch.tensor(0.0)\nfor p in live: total.add_(p.norm())",
    "in bfloat16": "total = torch.ones(()).bfloat16()\nfor p in live: total += p.norm().bfloat16()",
    "by foreach": "total = torch.ones(())\nfor p in ps: torch._foreach_add_([total], [p.norm()])",
    "from None": """
        total = None
        for p in live: total = p.grad.norm() if total is None else total + p.grad.norm()
    """,
    "in a tensor that lasts": "for p in live: self.cell.add_(p.grad.norm())\ntotal = self.cell",
    "in an attribute": "for p in live: self.n += p.grad.norm().item()\ntotal = self.n",
    "in the group": """
        group["sum"] = 0.9 * group.get("sum", 0)
        for p in live: group["sum"] += p.grad.norm().item()
        total = group["sum"]
    """,
    "in a slot": """
        slot = self.deep.a.b[0]["c"]
        for p in live: slot += p.grad.norm().item()
        total = slot.value
    """,
    "a mean": """
        total, count = 0.0, 0
        for p in live:
            total += p.grad.abs().sum()
            count += p.numel()
        total /= count
    """,
    "max of numbers": "total = 0\nfor p in live: total = max(total, p.grad.abs().max().item())",
    "min of floats": "total = 9.0\nfor p in live: total = min(p.grad.norm().item(), total)",
    "max of tensors": "total = 0.0\nfor p in live: total = max(total, p.grad.abs().max())",
    "maximum": "total = self.cell\nfor p in live: total = torch.maximum(total, p.norm().float())",
    "or": """
        total = torch.tensor(False)
        for p in live: total |= (p.grad > 0.25).any()
        total = 2 if total else 1
    """,
    "sum()": "total = sum(p.grad.square().sum() for p in live)",
    "sum() of numbers": "total = sum([p.grad.norm().item() ** 2 for p in live], 1)",
    "max()": "total = max(p.grad.abs().max() for p in live)",
    "min() of numbers": "total = min(p.grad.norm().item() for p in live)",
    "fsum": "total = math.fsum(p.grad.norm().item() for p in live)",
    "numpy": "total = np.median([p.grad.norm().item() for p in live])",
    "in order": "total = np.array([p.grad.norm().item() for p in reversed(live)])[2]",
    "sorted": "total = sorted(p.grad.norm().item() for p in live)[1]",
    "a stack": "total = torch.stack([p.grad.norm() for p in live]).norm()",
    "foreach norms": "total = torch.stack(torch._foreach_norm(live)).pow(2).mean()",
    "a tensor of numbers": "total = torch.tensor([p.grad.norm().item() for p in live]).median()",
    "a joined vector": "total = torch.cat([p.grad.flatten() for p in live]).norm()",
    "its mean": "total = torch.cat([p.grad.reshape(-1) for p in live]).abs().mean()",
    "like the first": "total = ps[0].new_zeros(())\nfor p in live: total += p.norm().to(total)",
    "through data": "total = torch.zeros(())\nfor p in live: total.data += p.norm()",
    "counted from nothing": """
        counts = collections.Counter()
        for p in live: counts["elements"] += p.numel()
        total = counts["elements"]
    """,
    "its largest": "total = torch.nn.utils.parameters_to_vector(live).abs().max()",
    "clip_grad_norm_": "total = torch.nn.utils.clip_grad_norm_(live, 0.3)",
    "after branches": """
        total = 0.0
        for p in live:
            size = p.norm().item()
            if size > 1.23: size = 1 / size
            total += size
    """,
    "of a total": """
        mean, total = sum(p.sum() for p in live) / len(live), 0
        for p in live: total += (p.sum() - mean).square()
    """,
    "of what the step has written": """
        total = 0
        for p in live:
            m = self.state[p].setdefault("m", torch.zeros_like(p)).lerp_(p.grad, 0.3)
            total += m.norm().item()
    """,
    "of finite numbers": """
        total = 0.0
        for p in live:
            if p.grad.isfinite().all(): total += p.grad.norm().item()
    """,
}
USE = """
group["last"] = total if not torch.is_tensor(total) else total.clone()
print(f"{float(total):.3f}")
for p in live: p.sub_(p.grad / (1 + abs(total)), alpha=lr * math.cos(total))
if total > 0.01 and self.t == 3: return float(total)
"""


def body_of(text, then=USE):
    return "live = [p for p in ps if p.grad is not None]\n" + textwrap.dedent(text).strip() + then


def assert_quick(reports):
    for report in reports:
        assert is_quick(report), str(report)


def mostly_slow(names, *quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


@pytest.mark.parametrize(
    "name",
    mostly_slow(
        TOTALS,
        "twice in a turn",
        "in bfloat16",
        "a mean",
        "max()",
        "in order",
        "a joined vector",
        "after branches",
    ),
)
def test_a_total_takes_the_quick_recording_and_a_full_one_agrees(name, monkeypatch):
    monkeypatch.setattr(planner, "CHECK_INTERVAL", 0)
    body = body_of(TOTALS[name])
    assert_quick(compare(body, seed=5, steps=12))  # the check comes once in as many as parameters
    assert all(each.fused_fraction == 1 for each in compare(body, 5, 2, record_in_full=True))


# No sample can stand for these, and the kernels need the real numbers one by one.
COUPLINGS = {
    "a running total": """
        total = 1
        for p in live: total += p.norm().item(); descend(p, 1 / total)
    """,
    "the largest by a branch": """
        total = 0
        for p in live:
            if p.norm() > total: total = p.norm()
    """,
    "a count of branches": "total = 0\nfor p in live: total += 1 if p.sum() > 0 else 0",
    "a running norm": "total = 0.0\nfor p in live: total = math.hypot(total, p.norm())",
    "the last": "for p in live: total = self.table['last'] = p.grad.norm()",
    "a rounded number": "total = 1\nfor p in live: descend(p, round(p.grad.norm().item(), 2))",
    "the first as the total": """
        total = None
        for p in live: total = p.norm() if total is None else total.add_(p.norm())
    """,
    "a later write to the largest": """
        sizes = [p.norm() for p in live]
        total = max(sizes)
        for size in sizes: size.mul_(2)
    """,
    "the order of the state": """
        total = 1
        for p in live:
            if p.sum() > 0: self.state.pop(p, None)
        for p in live: self.state[p]["seen"] = True
    """,
    "a largest that is no tensor": "total = 99.0\nfor p in live: total = max(total, p.norm())",
}


@pytest.mark.parametrize(
    "name", mostly_slow(COUPLINGS, "a running total", "the last", "a later write to the largest")
)
def test_any_other_use_of_the_numbers_is_measured_or_left_to_the_original(name):
    body = body_of(COUPLINGS[name])
    for report in compare(body, steps=2, strict=True):
        assert report.fused_fraction == 1
    assert "recorded on all parameters" in str(report)
    assert compare(body, steps=2)[1].fused_fraction == 0


GUARDS = {
    "returns": "if any(not p.grad.isfinite().all() for p in ps): return 'skipped'",
    "sets a flag": "for p in ps:\n    if p.grad.isnan().any(): self.n += 1; p.grad.zero_()",
    "prints": "for p in ps:\n    if math.isnan(p.grad.norm()): print(p.shape); p.grad.zero_()",
}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", GUARDS)
def test_a_guard_costs_only_the_step_at_which_it_acts(name, strict, capsys):
    body = GUARDS[name] + "\nfor p in ps: descend(p, lr)"
    pair = build(body)[0], ts.fuse(build(body)[0], strict=strict)
    for step in range(3):
        seen = []
        for optimizer in pair:
            set_gradients(optimizer.all, step)
            optimizer.all[3].grad[0, 0] *= torch.nan if step == 1 else 1  # not in the sample
            with our_warnings():
                result = optimizer.step()
            seen.append([everything(optimizer), optimizer.n, result, capsys.readouterr().out])
        assert_alike(seen[1], seen[0])
        assert is_quick(ts.explain(pair[1])) == (step != 1)


def test_a_guard_that_raises_does_so_with_nothing_changed():
    body = "for p in ps:\n    if not p.grad.isfinite().all(): raise FloatingPointError('bad')"
    optimizer = ts.fuse(build(body + "\n    descend(p, lr)")[0], strict=True)
    set_gradients(optimizer.all, 0)
    optimizer.step()
    assert is_quick(ts.explain(optimizer))
    optimizer.all[3].grad[0, 0] = torch.inf
    before = everything(optimizer)
    with pytest.raises(FloatingPointError, match="bad"):
        optimizer.step()
    assert_alike(everything(optimizer), before, 0)


def test_the_step_never_goes_on_with_a_total_that_its_guard_would_have_stopped():
    body = """
        if not all(p.grad.isfinite().all() for p in ps): return
        total = sum(p.grad.norm().item() for p in ps)
        while total > 1: total, lr = total / 2, lr / 2
        for p in ps: descend(p, lr)
    """
    optimizer = ts.fuse(build(body)[0], strict=True)
    set_gradients(optimizer.all, 0)
    optimizer.all[3].grad[0, 0] = torch.inf
    before = everything(optimizer)
    optimizer.step()
    assert_alike(everything(optimizer), before, 0)


def prodigy(params, **options):
    groups = [{"params": params[:5]}, {"params": params[5:], "weight_decay": 0.1}]
    return prodigyopt.Prodigy(groups, d0=1e-3, **options)


@pytest.mark.parametrize("options", [{}, {"slice_p": 3, "decouple": False, "betas": (0, 0.9)}])
def test_prodigy(options):
    _, fused = assert_fuses(lambda params: prodigy(params, **options), 4, idle=True, error=1e-11)
    assert is_quick(ts.explain(fused)) and type(fused.param_groups[1]["d_denom"]) is float


def test_prodigy_returns_early_on_zero_gradients_and_takes_a_closure():
    pair = twins(prodigy, strict=True)
    for optimizer in pair:

        def closure(optimizer=optimizer):
            for p in params_of(optimizer):
                p.grad = torch.zeros_like(p)
            return 0.5

        assert optimizer.step(closure) == 0.5
    assert_alike(everything(pair[1]), everything(pair[0]))
    assert pair[1].param_groups[0]["k"] == 0
    take_steps(pair, 2, error=1e-11)


def test_a_total_is_of_the_clipped_gradients():
    plain, fused = prodigy(weights()), ts.fuse(prodigy(weights()), True, clip_grad_norm=0.5)
    for step in range(3):
        for optimizer in (plain, fused):
            set_gradients(params_of(optimizer), step)
        torch.nn.utils.clip_grad_norm_(params_of(plain), 0.5)
        plain.step(), fused.step()
    for key in ("data", "state", "groups"):
        assert_alike(everything(fused)[key], everything(plain)[key], 1e-10)


def test_prodigy_with_8_bit_state_finds_the_step_size_of_the_plain_one():
    def run(**options):
        torch.manual_seed(0)
        params = [torch.nn.Parameter(torch.randn(64, 80)) for _ in range(3)]
        optimizer = prodigyopt.Prodigy(params)
        optimizer = ts.fuse(optimizer, True, **options) if options else optimizer
        for _ in range(12):
            for p in params:
                p.grad = p.detach() - 1
            optimizer.step()
        return optimizer

    plain, small = run(), run(state_dtype="int8")
    assert plain.param_groups[0]["d"] > 1e-4
    assert small.param_groups[0]["d"] == pytest.approx(plain.param_groups[0]["d"], rel=0.05)
    sizes = [
        sum(
            x.nbytes
            for x in dict.values(each.state[each.param_groups[0]["params"][0]])
            if torch.is_tensor(x)
        )
        for each in (plain, small)
    ]
    assert sizes[1] < 0.65 * sizes[0] and is_quick(ts.explain(small))
