"""Random steps with identity, positions, counters and effects that begin at a random step."""

import random
import re

import pytest

import truestep as ts
from tests.fuse.scripts import compare, is_quick

CHOICES = {
    "late": ["self.t > {k}", "self.t == {k}", "self.t % {k} == 0", "False", "False", "False"],
    "k": ["2", "3", "4"],
    "list": [
        *("ps", "ps", "ps", "live", "live", "reversed(ps)", "list(ps)", "each(self)", "self.all"),
        *("(q for q in ps if {kind:q})", "filter(lambda q: {kind:q}, ps)", "tuple(live) + ()"),
        *("(ps[1:] if {late} else ps)", "(ps[::2] if {late} else ps)", "ps[::-1]", "[*live]"),
        *("(sorted(ps, key=torch.numel) if {late} else ps)", "itertools.chain(live, live)"),
        *("(itertools.islice(ps, 4) if {late} else ps)", "list(by)", "dict.fromkeys(live)"),
        "[q for q in self.state if torch.is_tensor(q)]",
    ],
    "loop": [
        *["for p in {list}:"] * 4,
        *("for i, p in enumerate({list}):", "for i in range(len(ps)):\n\tp = ps[i]"),
        *("for p, g in zip(live, [q.grad for q in live]):", "for p, i in zip(ps, range(len(ps))):"),
    ],
    "kind": ["p.ndim == 2", "p.ndim < 2", "p.grad is not None", "p.numel() > 4", "True"],
    "test": [
        *("{kind}", "{kind}", "{late} and {apart}", "{late} and {apart}", "{late} and {kind}"),
        "{late} and p.sum() > 0.123",
    ],
    "apart": [
        *("p in self.marked", "id(p) in self.ids", "p is self.chosen", "i == 2", "i % 2", "n == 3"),
        *("flag", "not flag", "other", "len(done) == 2", "done", "p is ps[-1]", "self.n % 3"),
        *("previous == p.ndim", "any(p is q for q in self.marked)", "self.rates[i] > 1"),
        *("len(self.table) % 2", "self.cell > 2", "TOTAL % 2", "self.array.sum() % 2 > 0"),
        *("self.state[ps[0]].get('count', 0) % 2", "len(self.log) % 2", "p.ndim in kinds"),
        *("p in by", "len(by) % 2", "by.get(ps[0])", "len(self.state) % 2", "len(kinds) > 1"),
    ],
    "rate": [
        *("lr", "lr", "lr * (2 if {test} else 1)", "lr / (1 + n)", "lr / len(ps)", "lr / self.t"),
        *("lr * (1 + flag + 2 * other)", "lr / (1 + len(done) * ({late}))", "lr * (1 + p.ndim)"),
    ],
    "turn": [
        *["descend(p, {rate})"] * 6,
        *("if {test}: {local}", "if {test}: {local}", "if {late}: {local}", "if {test}: {own}"),
        *("if p.sum() > 0.123: {local}", "if p.sum() > 0.123: {local}\n\tdescend(p, {rate})"),
        *("if {late}: {effect}", "if {late} and {test}: {effect}", "{own}", "if {test}: continue"),
        "if {late} and {test}: break",
    ],
    "local": [
        *("n += 1", "n = min(n + 1, 2)", "flag = True", "flag = not flag", "other = flag"),
        *("other = True", "previous = p.ndim", "done.append(p)", "lr *= 0.9", "flag |= {kind}"),
        *("kinds.add(p.ndim)", "n = p.ndim", "by[p] = n", "by.pop(p, 0)", "by.setdefault(p, lr)"),
    ],
    "own": [
        *("self.state[p]['count'] = self.state[p].get('count', 0) + 1", "self.state.pop(p, None)"),
        *("self.state[p].setdefault('rates', []).append(lr)", "self.state[p]['n'] = n"),
    ],
    "effect": [
        *(
            "self.n += 1",
            "self.n = 7",
            "self.log.append(lr)",
            "self.long.append(self.long[-1] + 1)",
        ),
        *(
            "self.recent.append(self.t)",
            "self.table[len(self.table)] = lr",
            "self.table['lr'] = lr",
        ),
        *("self.array[1] += 1", "self.cell += 1", "self.deep.a.b[0]['c'] += 1", "self.tick()"),
        *("self.module[0].p *= 0.9", "TOTAL += 1", "SEEN.append(self.t)", "type(self).calls += 1"),
        *("print('step', self.t, n)", "self.rates.reverse()", "group['lr'] *= 0.9"),
        *("self.log.clear()", "self.state['all'] = self.state.get('all', 0) + 1"),
    ],
    "whole": [
        *("ps", "done", "by", "by.keys()", "by.values()", "by.items()", "self.state", "live"),
        *("self.state.values()", "self.state.items()", "dict(self.state)", "copy.copy(by)"),
    ],
    "summary": [
        "[q.ndim for q in self.state if torch.is_tensor(q)][-4:].count(2)",
        *("len({whole})", "len(list({whole}))", "sum(1 for _ in {whole})", "bool({whole})"),
        *("len([*{whole}])", "len(collections.deque({whole}))", "len(dict(enumerate({whole})))"),
        *("len(list(zip({whole}, itertools.count())))", "len(tuple(map(type, {whole})))"),
    ],
    "between": [
        *("self.n += {summary}", "self.log.append({summary})", "n = {summary}"),
        *("{effect}", "{effect}", "if {late}: {effect}", "if flag: {effect}", "self.n += n"),
        *(
            "if {late}: descend(ps[{k} % len(ps)], lr)",
            "if {late}: descend(p, lr)",
            "self.n += len(done)",
        ),
        *("if live: torch._foreach_sub_(live, [q.grad for q in live], alpha=lr)", "n = 0"),
        *("for q in done: descend(q, lr)", "flag = any({kind:q} for q in ps)"),
        *("if {late}: descend(next(q for q in ps if q.ndim), lr)", "n = max(q.ndim for q in ps)"),
        *("if {late}: flag = all(q.sum() > -3.1 for q in ps)", "self.log.append(sorted(kinds))"),
    ],
}
START = """
live = [q for q in ps if q.grad is not None]
n, i, flag, other, previous, done, kinds, p = 0, 0, False, False, None, [], set(), ps[0]
by = dict()
"""


def expand(text, draw, choices=CHOICES):
    def choose(match):
        kind, _, name = match[1].partition(":")
        chosen = expand(draw.choice(choices[kind]), draw, choices)
        return re.sub(r"\bp\b", name, chosen) if name else chosen

    return re.sub(r"{([\w:]+)}", choose, text)


def random_body(seed):
    draw, lines = random.Random(seed), []
    for _ in range(draw.randint(1, 2)):
        lines += ["{loop}", *["\t{turn}"] * draw.randint(1, 4), *["{between}"] * draw.randint(0, 2)]
    return START + expand("\n".join([*lines, "for p in ps: descend(p, {rate})"]), draw).expandtabs(
        4
    )


def quick_steps(seed):
    print(body := random_body(seed))
    quick = sum(map(is_quick, compare(body, seed)))
    try:
        compare(body, seed, strict=True)
    except ts.TruestepError as error:
        # Only a branch on the data can be too much.
        assert ".sum() > " in body, error
    return quick


def test_a_few():
    assert 40 < sum(map(quick_steps, range(1, 31))) < 170


@pytest.mark.slow
@pytest.mark.parametrize("first", range(100, 3100, 150))
def test_many(first):
    assert sum(map(quick_steps, range(first, first + 150))) > 200


def test_a_flag_that_data_flips_reaches_the_next_parameter_before_its_own_branch():
    quick_steps(560)  # Its two paths begin alike, but for the rate that the flag sets.
