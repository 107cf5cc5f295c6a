"""Rows, columns and views in a fused step, against the plain one."""

import copy
from functools import partial

import came_pytorch
import pytest
import torch
import torch.nn.functional as F
from transformers.optimization import Adafactor

import truestep as ts
from tests.fuse.twins import (
    assert_alike,
    assert_falls_back,
    assert_fuses,
    everything,
    params_of,
    per_parameter,
    take_steps,
    twins,
    weights,
)
from tests.sameness import set_gradients

MATRICES = [(5, 7), (6, 6), (5, 7), (3, 18), (5, 7)]
KERNELS = [(3, 3, 2, 2), (4, 2, 3), (2, 5)]
AWKWARD = [(1, 5), (5, 1), (1, 1), (4, 1, 4), (3, 3, 3, 3), (2, 2, 1, 1), (7,), (1,), ()]
EMPTY = [(0, 3), (3, 0), (2, 3)]


def of_shapes(shapes):
    return lambda: [torch.nn.Parameter(p + 0.1) for p in weights(shapes=shapes)]


def stepping_by(expression):
    def update(self, p, state):
        p.sub_(direction(p, p.grad), alpha=0.1)

    direction = eval(f"lambda p, g: {expression}", {"torch": torch, "F": F})
    return per_parameter(update)


ON_MATRICES = [
    "g - g.mean(1, keepdim=True) * g.amax(0) / g.norm(dim=-1)[:, None].sum(0)",
    "torch.outer(g.sum(1), p.std(0)) + g.square().mean(1, True) @ p.min(0, True).values",
    "(g.T * (g @ p.mean(0)).tanh()).t() + (p.sum(1) @ g).expand_as(g)",
]
ON_KERNELS = [
    "(g.view(len(g), -1) / p.flatten(1).norm(dim=1).unsqueeze(1)).view_as(g)",
    "g * g.flatten()[::4].dot(p.view(-1)[::4]) * g.mean(tuple(range(1, g.ndim)), True)",
]
MORE = [
    "F.normalize(g, dim=0) * F.cosine_similarity(g, p, dim=-1)[..., None]",
    "g * torch.std_mean(g.sum(-1), correction=0)[0] - g.aminmax(dim=0, keepdim=True).min",
    "g * (g > 0).sum(-1, keepdim=True) * (p > 0.5).any(0) * g.var(-1, False, True)",
    "g.permute(*range(g.ndim)[::-1]).amax(0, True).transpose(0, -1).sum() * g",
    "torch.ones_like(g).sum(0) * torch.full(g.shape[-1:], 0.5).mul(g).mul(g.mean(-1).numel())",
    "torch.linalg.norm(g, 1, dim=-1, keepdim=True).expand(g.shape) * g.max(dim=0)[0][None]",
    "g.sum(-1).unsqueeze_(-1).mul_(2) * torch.linalg.vector_norm(p, 3, (0, -1), True)",
    "g.mean(-1)[..., None] * g.sum(axis=0, keepdims=True)",
    "g.mean(0).repeat(len(g), *[1] * (g.ndim - 1)) / torch.linalg.matrix_norm(p, keepdim=True)",
    "g * g.reshape(-1)[::100].sum() + g.flatten()[::1].view(g.shape)[:, :]",
]


@pytest.mark.parametrize("expression", ON_MATRICES)
def test_rows_and_columns(expression):
    _, fused = assert_fuses(stepping_by(expression), 2, make_weights=of_shapes(MATRICES))
    assert not ts.explain(fused).notes


@pytest.mark.parametrize("expression", ON_KERNELS)
def test_views_of_kernels(expression):
    assert_fuses(stepping_by(expression), 2, make_weights=of_shapes(KERNELS))


@pytest.mark.slow
@pytest.mark.parametrize("expression", [*ON_KERNELS, *MORE])
def test_on_awkward_shapes(expression):
    shapes = [*MATRICES, *KERNELS, *AWKWARD[:6]]
    assert_fuses(stepping_by(expression), 2, make_weights=of_shapes(shapes))


def test_a_view_that_splits_a_dimension_is_still_elementwise():
    kind = stepping_by("(g.view(-1, 2) * p.view(-1, 2) / g.view(2, -1).norm()).view_as(g)")
    assert_fuses(kind, 2, make_weights=of_shapes([(3, 4), (10,)]))


@pytest.mark.parametrize(
    ("expression", "reason"),
    [
        ("g + g.T", "pairs elements from different places"),
        ("g * g.sum(1)", "pairs elements from different places"),
        ("g @ p", "multiplies or factorises matrices"),
        ("g.T.reshape(-1).view_as(g)", "flattens a transposed tensor"),
        ("g * g.view(-1, 2).amax(1).sum()", "views the shape"),
        ("g * g[::2].sum()", "indexes or slices"),
        ("g * g.max(1).indices.sum()", "places of elements"),
    ],
)
def test_what_moves_elements_falls_back(expression, reason):
    kind = stepping_by(expression)
    assert_falls_back(lambda _: kind(of_shapes([(4, 4)] * 3)()), reason, steps=2)


def writes_through_a_sample(self, p, state):
    p.view(-1)[::2].mul_(0.5)


def reads_a_sample_after_a_write(self, p, state):
    sample = p.view(-1)[::2]
    p.sub_(p.grad)
    p.mul_(sample.sum().tanh())


def keeps_a_sample(self, p, state):
    p.sub_(p.grad * state.setdefault("live", p.data.view(-1)[::2]).mean())


def keeps_an_expanded_row(self, p, state):
    row = state.setdefault("row", p.mean(-1, keepdim=True)).mul_(0.5)
    p.sub_(state.setdefault("wide", row.expand_as(p)))


@pytest.mark.parametrize(
    "update",
    [writes_through_a_sample, reads_a_sample_after_a_write, keeps_a_sample, keeps_an_expanded_row],
)
def test_a_view_of_some_elements_never_goes_stale(update):
    pair = twins(per_parameter(update), of_shapes(MATRICES))
    with pytest.warns(ts.TruestepWarning, match="runs unfused"):
        take_steps(pair, 3)


def test_a_tensor_from_outside_is_reshaped_in_place_once():
    kind = per_parameter(lambda self, p, state: p.mul_(self.param_groups[0]["w"].squeeze_()))

    def factory(params):
        return kind([{"params": params, "w": torch.full((1, 1), 0.5)}])

    assert_falls_back(factory, "uses squeeze_", steps=1)


def swaps_its_statistics(self, p, state):
    """The same key holds the rows' means at one step, and the columns' at the next."""
    if not state:
        state.update(step=0, a=torch.zeros(p.size(1)).to(p), b=p.new_ones(len(p)))
    columns, rows = (state["b"], state["a"]) if state["step"] % 2 else (state["a"], state["b"])
    columns.lerp_(p.grad.mean(0), 0.3)
    rows.lerp_(p.grad.abs().mean(1), 0.3)
    p.sub_(rows[:, None] * columns)
    state.update(step=state["step"] + 1, a=state["b"], b=state["a"])


def keeps_a_slice(self, p, state, step=6):
    """On a 6 by 6 matrix the slice is as long as a row."""
    if not state:
        state.update(s=torch.zeros_like(p.flatten()[::step]), flat=p.flatten().clone())
    state["s"].mul_(0.9).add_(p.grad.flatten()[::step])
    state["flat"].lerp_(p.grad.reshape(-1), 0.5)
    p.sub_(state["flat"].view_as(p) * state["s"].abs().sum())


@pytest.mark.parametrize("update", [swaps_its_statistics, keeps_a_slice])
def test_state_whose_sizes_do_not_say_what_it_lies_along(update):
    kind, make_weights = per_parameter(update), of_shapes([(6, 6), (5, 7), (6, 6), (2, 4)])
    plain, fused = assert_fuses(kind, 3, make_weights=make_weights)
    resumed = ts.fuse(kind(params_of(fused)), strict=True)
    resumed.load_state_dict(copy.deepcopy(fused.state_dict()))
    plain.load_state_dict(plain.state_dict())
    take_steps((plain, resumed), 2, first=3)


PUBLIC = {
    "transformers": partial(Adafactor, beta1=0.9, weight_decay=0.1),
    "torch": partial(torch.optim.Adafactor, weight_decay=0.1),
    "torch, foreach": partial(torch.optim.Adafactor, foreach=True),
    "came": partial(came_pytorch.CAME, lr=0.01, weight_decay=0.1),
}


@pytest.mark.parametrize("name", ["transformers", "came"])
def test_factored_optimizers(name):
    _, fused = assert_fuses(PUBLIC[name], 3, make_weights=of_shapes([(6, 6), (5, 7), (9,)]))
    assert not ts.explain(fused).notes


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLIC)
def test_factored_optimizers_are_verified(name):
    report = ts.verify(PUBLIC[name], steps=12)
    assert report.ok and report.fused_steps == 12, report


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLIC)
def test_factored_optimizers_on_awkward_tensors(name):
    def make_weights():
        params = of_shapes([*AWKWARD, (3, 4, 2, 5), (300, 500), (9, 4)])()
        params[-3].data = params[-3].data.contiguous(memory_format=torch.channels_last)
        params[-1].data = params[-1].data.T.contiguous().T
        return params

    assert_fuses(PUBLIC[name], 4, idle=True, error=1e-11, make_weights=make_weights)


def test_what_follows_a_branch_is_done_once_while_its_numbers_are_equal():
    def update(self, p, state):
        rate = self.rates[bool(p.norm() > 1)]
        p.sub_((p.grad * rate).square().add(1e-3).mean(1, keepdim=True))

    kind = per_parameter(update)
    pair = twins(kind, lambda: weights(shapes=[(5, 7)] * 3), strict=True)
    for step, rates in enumerate([(0.5, 0.5), (0.25, 0.25), (0.5, 0.25)]):
        kind.rates = rates
        take_steps(pair, 1, first=step)
        assert ts.explain(pair[1]).program.count("= sum(") == (1 if step < 2 else 2)


@pytest.mark.slow
def test_tensors_without_elements():
    def update(self, p, state):
        state["rows"] = state.get("rows", 1) + p.grad.sum(1) + p.mean(0).sum()
        p.sub_(state["rows"][:, None] * p.grad.norm(dim=0))

    assert_fuses(per_parameter(update), 3, make_weights=lambda: weights(shapes=EMPTY))


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLIC)
def test_each_16_bit_step_is_within_an_ulp(name):
    """The sizes are whole vectors, for torch's `rsqrt` rounds twice on the elements left over."""
    make_weights = partial(weights, torch.bfloat16, [(8, 8), (4, 32), (64,), (2, 4, 8)])
    plain, fused = twins(PUBLIC[name], make_weights, strict=True)
    for step in range(3):
        for optimizer in (plain, fused):
            set_gradients(params_of(optimizer), step)
            optimizer.step()
        for ours, theirs in zip(params_of(fused), params_of(plain)):
            pairs = zip(
                [ours, *fused.state[ours].values()], [theirs, *plain.state[theirs].values()]
            )
            for found, expected in pairs:
                if torch.is_tensor(expected):
                    torch.testing.assert_close(found, expected, rtol=2**-7, atol=0)
                    found.data.copy_(expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["transformers", "came"])
def test_with_clipping_and_an_average(name):
    runs = []
    for is_fused in (False, True):
        model = torch.nn.ParameterList(of_shapes([*MATRICES, (9,)])())
        optimizer, ema = PUBLIC[name](model.parameters()), ts.EMA(model, decay=0.5)
        ema.attach(ts.fuse(optimizer, True, clip_grad_norm=0.3) if is_fused else optimizer)
        for step in range(3):
            set_gradients(list(model), step)
            if not is_fused:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
            optimizer.step()
        runs.append([dict(ema.state_dict()), everything(optimizer) | {"grad": None}])
    assert_alike(runs[1], runs[0])


def test_a_norm_that_torch_refuses_is_refused():
    kind = per_parameter(lambda self, p, state: p.sub_(p.grad.norm(dim=[1, 2, 3], keepdim=True)))
    for optimizer in twins(kind, lambda: weights(shapes=[(2, 3, 4, 5)])):
        with pytest.raises(RuntimeError, match="2-tuple"):
            take_steps([optimizer], 1)


def test_a_transposed_square_matrix_in_the_state_is_named():
    def update(self, p, state):
        p.sub_(state.setdefault("m", torch.zeros_like(p.t())).add_(p.grad.t()).t())

    with pytest.warns(ts.TruestepWarning, match="keeps a transposed square matrix"):
        take_steps(twins(per_parameter(update), lambda: weights(shapes=[(3, 3)])), 2)
