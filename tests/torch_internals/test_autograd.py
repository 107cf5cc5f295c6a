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


def test_saved_tensors_are_found_until_their_node_has_run():
    x, factor = torch.ones(2, requires_grad=True), torch.ones(2)
    loss = (x * factor)[[0]].sum()
    places = list(autograd.saved_in_graph(loss))

    def addresses():
        return [t.data_ptr() for place in places for t in autograd.tensors_saved(place)]

    assert factor.data_ptr() in addresses()
    loss.backward()
    assert not addresses()
