import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from truestep.torch_internals import autograd


def test_a_scaled_loss_shows_the_scale():
    scaler = torch.amp.GradScaler("cpu")
    assert autograd.scale_of(scaler) is None
    loss = scaler.scale((torch.ones(2, requires_grad=True) * torch.ones(2)).sum()) / 2
    (factor,) = autograd.factors_near([loss])
    assert factor is autograd.scale_of(scaler)


def test_only_a_recomputation_counts_as_one():
    seen = []

    def layer(x):
        with torch.no_grad():
            seen.append(autograd.is_recomputing())
        return x.sin()

    x = torch.ones(2, requires_grad=True)
    x.register_hook(lambda _: seen.append(autograd.is_recomputing()))
    checkpoint(layer, x, use_reentrant=False).sum().backward()
    assert seen == [False, True, False]


@pytest.mark.skipif(not autograd.SHOWS_SAVED_TENSORS, reason="this torch does not show them")
def test_saved_tensors_are_found_until_their_node_has_run():
    x, factor = torch.ones(2, requires_grad=True), torch.ones(2)
    loss = (x * factor)[[0]].sum()
    places = list(autograd.saved_in_graph(loss))

    def addresses():
        return [t.data_ptr() for place in places for t in autograd.tensors_saved(place)]

    assert factor.data_ptr() in addresses()
    loss.backward()
    assert not addresses()


def test_a_context_surrounds_each_outermost_backward_of_its_thread():
    seen, x = [], torch.ones(2, requires_grad=True)

    @contextmanager
    def context(losses, create_graph):
        yield
        seen.append((len(losses), create_graph, x.grad.tolist()))

    with autograd.around_backward(context):
        checkpoint(torch.neg, x, use_reentrant=True).sum().backward()
        torch.autograd.grad(x.sum(), x)
        with ThreadPoolExecutor(1) as other:
            other.submit(x.sum().backward).result()
        with warnings.catch_warnings(record=True):  # of the reference cycle
            torch.autograd.backward([x.sum(), x.sum()], create_graph=True)
    x.sum().backward()
    assert seen == [(1, False, [-1, -1]), (2, True, [2, 2])]
