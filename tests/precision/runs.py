"""Parameters on both sides of the size from which state is encoded, and runs on them."""

import torch

from tests.sameness import parameters, set_gradients
from truestep.precision import encoded

SHAPES = [(70, 97), (33,), (61, 90), (70, 97)]


def weights(dtype=torch.float32):
    """The third is transposed in memory."""
    params = parameters(dtype, SHAPES)
    params[2] = params[2].t().contiguous().t()
    return [torch.nn.Parameter(param) for param in params]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def run(optimizer, steps, first=0):
    for step in range(first, first + steps):
        set_gradients(params_of(optimizer), step)
        optimizer.step()
    return optimizer


def movement(optimizer):
    start = weights(params_of(optimizer)[0].dtype)
    pairs = zip(params_of(optimizer), start)
    return torch.cat([(now.double() - then.double()).detach().flatten() for now, then in pairs])


def distance(found, exact):
    return ((found - exact).norm() / exact.norm()).item()


def encodings(optimizer, index=0):
    """The dtype of the codes of each 8-bit entry."""
    entries = optimizer.state[params_of(optimizer)[index]]
    return {key: entries[codes].dtype for key, (codes, _) in encoded(entries).items()}
