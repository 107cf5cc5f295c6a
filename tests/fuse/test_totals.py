"""Sums, extremes and norms over all parameters, and the Python that follows them."""

import textwrap

import pytest

from tests.fuse.scripts import compare, is_quick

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


@pytest.mark.parametrize("name", TOTALS)
def test_a_total_takes_the_quick_recording(name):
    assert_quick(compare(body_of(TOTALS[name]), seed=5, steps=3))
