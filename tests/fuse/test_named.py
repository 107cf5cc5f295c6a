import pickle

import pytest
import torch

import truestep as ts


def params():
    return [torch.nn.Parameter(torch.ones(3))]


class Clipping(torch.optim.SGD):
    def __init__(self, params, clip_grad_norm=None, **options):
        super().__init__(params, **options)
        self.own_threshold = clip_grad_norm


class Derived(Clipping):
    def __init__(self, params, **options):
        super().__init__(params, **options)


@pytest.mark.parametrize("name", ["torch.optim.SGD", "torch.optim:SGD", torch.optim.SGD])
def test_options_go_to_the_class_or_to_fuse(name):
    (weight,) = params()
    optimizer = ts.Fused([weight], name, lr=0.5, clip_grad_norm=1.0, strict=True)
    weight.grad = torch.tensor([3.0, 0.0, 4.0])
    optimizer.step()
    torch.testing.assert_close(weight.detach(), torch.tensor([0.7, 1.0, 0.6]))
    assert ts.explain(optimizer).fused_fraction == 1
    assert isinstance(pickle.loads(pickle.dumps(optimizer)), torch.optim.SGD)


@pytest.mark.parametrize("kind", [Clipping, Derived])
def test_a_name_that_both_have_is_the_classs(kind):
    optimizer = ts.Fused(weights := params(), kind, clip_grad_norm=2.0)
    weights[0].grad = torch.ones(3)
    optimizer.step()
    assert (optimizer.own_threshold, optimizer.grad_norm) == (2.0, None)


@pytest.mark.parametrize("name", ["AdamW", "torch.optim.Absent", "torch.optim", "", "a b"])
def test_a_bad_name_is_quoted_with_a_good_one(name):
    with pytest.raises(ValueError, match=rf"{name!r}.*torch.optim.AdamW"):
        ts.Fused(params(), name)


def test_an_unknown_option_is_the_classs_error():
    with pytest.raises(TypeError, match="speed"):
        ts.Fused(params(), "torch.optim.SGD", speed=1)
