"""Views and reductions along dimensions: each traced shape and value is torch's, or is refused."""

import contextlib
import random

import pytest
import torch

from truestep.program import CELL, REDUCTIONS, verify
from truestep.program.evaluate import compute
from truestep.trace import Every, Graph, ParameterShape, ShapeUse, Untraceable

SHAPES = [(4, 6), (5, 5), (1, 7), (7, 1), (1, 1), (3, 4, 5), (2, 1, 3, 3)]

TRACEABLE = {
    "row mean": lambda x: x.mean(-1, keepdim=True),
    "column sum": lambda x: x.sum(dim=-2),
    "leading": lambda x: x / x.abs().amax(tuple(range(1, x.ndim)), keepdim=True),
    "max": lambda x: x.max(0).values + torch.min(x, dim=0)[0],
    "all with keepdim": lambda x: x.sum(dim=None, keepdim=True),
    "norms": lambda x: x.norm(dim=-1) + torch.linalg.vector_norm(x, 1, -1) + x.norm(3, -1),
    "linalg": lambda x: torch.linalg.norm(x, dim=0, keepdim=True),
    "variance": lambda x: x.var(-1, unbiased=False) + x.std(-1, correction=0),
    "counts": lambda x: (x > 0).any(0) + (x > 0).count_nonzero(0) * (x > -1).all(dim=0),
    "rows": lambda x: x.view(len(x), -1).square().mean(1),
    "there and back": lambda x: (x.reshape(x.size(0), -1).sum(1, True) * x.flatten(1)).view_as(x),
    "one for each row": lambda x: x * x.flatten(1).sum(1).view(-1, *[1] * (x.dim() - 1)),
    "unsqueezed": lambda x: x.mean(-1).unsqueeze(-1) * x.mean(-2)[..., None, :],
    "product": lambda x: x.mean(-1, keepdim=True) @ x.mean(-2, keepdim=True) - x,
    "outer": lambda x: torch.outer(x.flatten(1).sum(1), x.flatten(1).sum(0)).view(x.shape) + x,
    "transposed": lambda x: (x.mT / x.sum(-1)[..., None, :]).transpose(-1, -2) + x,
    "permuted": lambda x: x.permute(*reversed(range(x.ndim))).sum(0) + 1,
    "moved": lambda x: x.movedim(0, -1).mean(-1) * x.sum(0),
    "squeezed": lambda x: x.sum(0, keepdim=True).squeeze(),
    "expanded": lambda x: x.mean(0).expand_as(x).sum() + x.mean(0).expand(x.shape).mean(0),
    "uniform": lambda x: torch.ones_like(x).sum(-1) * x.sum(-1).numel(),
    "sample": lambda x: x.flatten()[::3] * 2,
    "mean of a sample": lambda x: x - x.view(-1)[::4].mean(),
    "dot": lambda x: torch.dot(x.flatten()[::2], x.ravel()[::2].abs()),
}

UNTRACEABLE = {
    "transposed square": lambda x: x + x.T,
    "rows taken for columns": lambda x: x / x.sum(1),
    "a row with itself": lambda x: torch.outer(x.sum(1), x.sum(1)),
    "split": lambda x: x.view(2, 3, 6),
    "regrouped": lambda x: x.view(4, 9),
    "flattened transpose": lambda x: x.T.flatten() + x.flatten(),
    "every other row": lambda x: x[::2],
    "two samples": lambda x: x.flatten()[::35] + x.flatten()[::34],
    "offset": lambda x: x.flatten()[1::2],
    "index": lambda x: x[0],
    "places": lambda x: x.max(1).indices.float(),
    "spectral norm": lambda x: torch.linalg.norm(x, 2),
    "bits": lambda x: x.view(torch.int64),
}


def traced(function, shape):
    graph = Graph(parameter=ParameterShape(shape))
    return function(graph.tensor("x", torch.float64))


def evaluate(value, x):
    """Each node in the parameter's dimensions; then the last, arranged as its traced shape says."""
    graph, found = value.graph, []
    for node in graph.nodes:
        inputs = [found[i] for i in node.inputs]
        if node.op == "load":
            result = x
        elif node.op == "constant":
            result = torch.tensor(float.fromhex(node.attribute), dtype=node.dtype)
        elif node.op == "numel":
            shape = node.attribute.shape(x.shape) if node.attribute else x.shape
            result = torch.tensor(torch.Size(shape).numel(), dtype=node.dtype)
        elif node.op == "sample":
            result = inputs[0].expand(x.shape).flatten()[:: node.attribute]
        elif node.op in REDUCTIONS:
            over, to = node.span
            source = inputs[0].double().expand(over.shape(x.shape))
            source = source.square() if node.op == "sum_squares" else source
            dims = [d for d in range(source.ndim) if not to.has(d)]
            reduce = {"max": torch.amax, "min": torch.amin}.get(node.op, torch.sum)
            result = reduce(source, dims, keepdim=not to.is_scalar)
        else:
            result = compute(node, inputs)
        found.append(result)
    dims = graph.dims_of(value)
    result = found[value.node]
    if any(isinstance(dim, Every) for dim in dims):
        result = result.expand(value.shape.numel())
    elif order := sum(dims, ()):
        result = result.expand(graph.parameter.axes_of(dims).shape(x.shape))
        result = result.permute(*order, *(d for d in range(x.ndim) if d not in order))
    return result.reshape(value.shape).to(value.dtype)


@pytest.mark.parametrize("name", TRACEABLE)
def test_values_and_shapes_are_torchs(name):
    generator = torch.Generator().manual_seed(0)
    for shape in SHAPES:
        x = torch.randn(shape, dtype=torch.float64, generator=generator)
        got = evaluate(traced(TRACEABLE[name], shape), x)
        torch.testing.assert_close(got, TRACEABLE[name](x), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("name", UNTRACEABLE)
def test_what_moves_elements_is_refused(name):
    with pytest.raises(Untraceable):
        traced(UNTRACEABLE[name], (6, 6))


@pytest.mark.parametrize(
    ("function", "use"),
    [
        (lambda x: x / x.norm() * x.numel(), ShapeUse.NONE),
        (TRACEABLE["product"], ShapeUse.DIMENSIONS),
        (TRACEABLE["sample"], ShapeUse.DIMENSIONS),
        (TRACEABLE["rows"], ShapeUse.SHAPE),
    ],
)
def test_a_trace_knows_how_much_of_the_shape_it_depends_on(function, use):
    assert traced(function, (4, 6)).graph.parameter.use is use


def random_move(choose, values):
    """A function of the list of values so far. It may be one that torch refuses."""
    a, b = (choose.randrange(max(0, len(values) - 3), len(values)) for _ in range(2))
    ndim, keep, step = values[a].ndim, choose.random() < 0.5, choose.choice([2, 3, 50])
    d, e = (choose.randrange(-ndim, ndim) if ndim else 0 for _ in range(2))
    return choose.choice(
        [
            lambda v: v[a].sum(d, keep),
            lambda v: v[a].mean((d, e), keep),
            lambda v: v[a].amax(d, keep),
            lambda v: v[a].norm(dim=d, keepdim=keep),
            lambda v: v[a].transpose(d, e),
            lambda v: v[a].flatten(d, e),
            lambda v: v[a].unsqueeze(d),
            lambda v: v[a].squeeze(d) if keep else v[a].squeeze(),
            lambda v: v[a].reshape(v[a].size(d), -1),
            lambda v: v[a].reshape_as(v[b]),
            lambda v: v[a].expand_as(v[b]),
            lambda v: v[a].expand(v[b].shape),
            lambda v: v[a].flatten()[::step],
            lambda v: v[a] @ v[b] if v[a].ndim > 1 and v[a].size(-1) == 1 else v[a] - v[b],
            lambda v: v[a] * v[b] + v[a].numel(),
            lambda v: v[a] - v[0],
            lambda v: torch.ones_like(v[a]),
        ]
    )


def test_random_chains_give_torchs_value_or_are_refused():
    traced_moves = 0
    for seed in range(150):
        choose = random.Random(seed)
        shape = [choose.choice([1, 1, 2, 3, 3]) for _ in range(choose.randint(1, 4))]
        x = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
        tensors, values = [x], [traced(lambda x: x, shape)]
        for _ in range(10):
            move = random_move(choose, tensors)
            try:
                expected = move(tensors)
            except (RuntimeError, IndexError):
                continue
            with contextlib.suppress(Untraceable):
                values.append(move(values))
                tensors.append(expected)
        for value, expected in zip(values[-3:], tensors[-3:]):
            found = evaluate(value, x)
            assert found.shape == expected.shape and torch.allclose(found, expected), seed
        verify(program_of(values[-1]))
        traced_moves += len(values) - 1
    assert traced_moves > 1000


def program_of(value):
    graph = value.graph
    target = graph.tensor("result", torch.float64, CELL, graph.dims_of(value) or None)
    return graph.finish({"result": graph.stored(value, target)})
