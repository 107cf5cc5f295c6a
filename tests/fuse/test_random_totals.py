"""Random steps with totals over parameters, some of which are looked at too early or left short."""

import random

import pytest

from tests.fuse.scripts import compare, is_quick
from tests.fuse.test_random_python import CHOICES as PYTHON
from tests.fuse.test_random_python import START, expand

CHOICES = PYTHON | {
    "size": ["p.norm()", "p.abs().max()", "p.square().mean()", "(p * lr).abs().sum()"],
    "term": ["{size}", "{size}", "{size}.item()", "float({size}) * lr", "p.numel()", "1", "0.25"],
    "number": ["{size}.item()", "{size}.item()", "p.numel()", "1"],
    "add": [
        *("a += {number}", "a = {number} + a", "a += {number}", "b = b + {term}"),
        "b -= {term} / 99",
        *("most = max(most, {size}.item())", "most = min({number}, most)"),
        "c.add_({size}, alpha=lr)",
        *("c += {term}", "self.n += {number}", "self.cell.add_({size})", "sizes.append({size})"),
        *("self.table['sum'] = self.table.get('sum', 0) + {number}", "numbers.append({number})"),
        "top = torch.maximum(top, {size})",
    ],
    "total": [
        *("a", "a", "b", "c", "most", "top", "self.n", "self.cell", "sum(sizes)", "sum(numbers)"),
        *("max(sizes, default=0)", "min(numbers, default=0)", "np.std([0.5, *numbers])"),
        *("(torch.stack(sizes).norm() if sizes else 0)", "(sorted(numbers) + [1])[0]"),
        "sum({size:q} for q in {list})",
        "(np.array(numbers)[len(numbers) // 3] if numbers else 0)",
    ],
    "rate": ["lr", "lr / (1 + abs(float({total})))", "lr * math.cos({total})"],
    "turn": [
        *["{add}"] * 9,
        *("if {kind}: {add}", "if {kind}: {add}", "if {test}: {add}", "if {late}: {add}"),
        *("if p.sum() > 0.123: {add}", "if p.sum() > -99: {add}", "if p.sum() > 99: {effect}"),
        *("if p.sum() > 0.123: descend(p, lr)", "if {late}: descend(p, {rate})", "descend(p, lr)"),
        *("if {late} and {test}: a = 0", "if {late}: b = a", "if {late} and {test}: break"),
        *("if {test}: continue", "if {test}: {local}", "if p.sum() > 99: raise ValueError"),
        *("if {late} and p.sum() > 0.123: return 1", "if {late}: most = {size}.item()"),
        *("if {late}: self.state[p]['a'] = a", "if {late} and sizes: sizes[-1].mul_(2)"),
    ],
    "between": [
        *("self.log.append(float({total}))", "group['total'] = {total} * 1", "{effect}"),
        "a = b = 1",
        *("if {total} > 3.21: {effect}", "if {late} and {total} > 3.21: return float({total})"),
        *("print(f'{float({total}):.4f}')", "c.sqrt_()"),
        "self.deep.a.b[0]['c'].value = {total} + 1",
    ],
}
TOTALS = """
a, b, most, sizes, numbers = 0.0, 0, 0.5, [], []
c, top = torch.zeros((), dtype=torch.float64), torch.ones((), dtype=torch.float64)
"""


def random_body(seed):
    draw, lines = random.Random(seed), []
    for _ in range(draw.randint(1, 2)):
        lines += ["{loop}", *["\t{turn}"] * draw.randint(1, 3), *["{between}"] * draw.randint(0, 2)]
    text = "\n".join([*lines, "for p in ps: descend(p, {rate})"])
    ending = "\nself.log += [float(x) for x in (a, b, c, most, top)]"
    return START + TOTALS + expand(text, draw, CHOICES).expandtabs(4) + ending


def quick_steps(seed):
    """With `strict`, a step that is not quick is measured, and so none is refused."""
    print(body := random_body(seed))
    reports = compare(body, seed, steps=4, strict=seed % 3 > 0)
    return sum(map(is_quick, reports))


def test_a_few():
    assert sum(map(quick_steps, range(1, 6))) > 3


@pytest.mark.slow
@pytest.mark.parametrize("first", range(100, 1100, 50))
def test_many(first):
    assert sum(map(quick_steps, range(first, first + 50))) > 40
