"""Steps from source text, which run plain and fused in a world that they may change at will."""

import collections
import contextlib
import copy
import functools
import io
import itertools
import math
import random
import textwrap
import types

import numpy as np
import torch

import truestep as ts
from tests.fuse.twins import assert_alike, everything, our_warnings, weights
from tests.sameness import set_gradients

SHAPES = [(2, 3), (4,), (2, 3), (2, 3), (4,), (), (2, 3), (4,), (2, 3), (4,), (2, 3)]
WORLD = """
TOTAL, SEEN = 0, []

def descend(p, rate):
    if p.grad is not None:
        p.sub_(p.grad, alpha=rate)

def each(optimizer):
    for group in optimizer.param_groups:
        yield from group["params"]

def ticker():
    count = 0
    def tick():
        nonlocal count
        count += 1
        return count
    return tick

class Slotted:
    __slots__ = ("value",)
    def __init__(self, value=0):
        self.value = value
    def __iadd__(self, amount):
        self.value += amount
        return self

class Scripted(torch.optim.Optimizer):
    calls = 0

    def __init__(self, params, split):
        groups = [{"params": params[:split]}, {"params": params[split:], "lr": 0.03}]
        super().__init__(groups[: 1 + (split < len(params))], {"lr": 0.1})
        self.t, self.all, self.chosen, self.n = 0, list(params), params[3], 0
        self.marked, self.ids = {params[3], params[4]}, {id(params[6])}
        self.rates = [1 + (place == 3) for place in range(len(params))]
        self.log, self.long, self.recent = [], [0.5] * 2000, collections.deque(maxlen=3)
        self.table, self.array, self.cell = {}, np.zeros((2, 3)), torch.zeros(())
        self.deep = types.SimpleNamespace(a=types.SimpleNamespace(b=[{"c": Slotted()}]))
        self.tick, self.module = ticker(), torch.nn.Sequential(torch.nn.Dropout(0.5))

    @torch.no_grad()
    def step(self):
        global TOTAL
        self.t += 1
        for group in self.param_groups:
            ps, lr = group["params"], group["lr"]
"""
MODULES = (collections, contextlib, copy, functools, itertools, math, torch, types)


def build(body, seed=0):
    """An optimizer whose step runs `body` for each group, and its module. It has no source file."""
    namespace = {module.__name__: module for module in MODULES} | {"np": np}
    exec(WORLD + textwrap.indent(textwrap.dedent(body).strip(), " " * 12), namespace)
    draw = random.Random(seed)
    shapes = draw.sample(SHAPES, len(SHAPES)) if seed else SHAPES
    split = draw.choice([len(shapes), 7]) if seed else len(shapes)
    return namespace["Scripted"](weights(shapes=shapes), split), namespace


def world(optimizer, namespace):
    o = optimizer
    own = [o.t, o.n, o.rates, o.log, o.long[1990:], o.recent, o.table, o.array.tolist(), o.cell]
    far = [o.deep.a.b[0]["c"].value, o.tick.__closure__[0].cell_contents, o.module[0].p]
    shared = [namespace["TOTAL"], namespace["SEEN"], namespace["Scripted"].calls]
    return everything(o), copy.deepcopy([own, far, shared])


def compare(body, seed=0, steps=6, **options):
    """Step it plain and fused, and require the same of everything. Returns each step's report."""
    plain, fused, reports = build(body, seed), build(body, seed), []
    ts.fuse(fused[0], **options)
    for step in range(steps):
        seen = []
        for optimizer, namespace in (plain, fused):
            set_gradients(optimizer.all, step)
            if seed % 2:
                optimizer.all[(seed + step) % len(SHAPES)].grad = None
            with our_warnings(), contextlib.redirect_stdout(io.StringIO()) as printed:
                result = optimizer.step()
            seen.append([world(optimizer, namespace), printed.getvalue(), result])
        assert_alike(seen[1], seen[0], 1e-11, (step,))
        reports.append(ts.explain(fused[0]))
    return reports


def is_quick(report):
    return report.fused_fraction == 1 and not report.notes
