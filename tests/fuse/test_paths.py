"""The paths through a step must agree on all that comes before they part."""

import pytest
import torch

from tests.fuse.twins import assert_alike, everything, params_of, twins, weights
from truestep.fuse import assignments, merging


def decays_unless_the_last_one_rose(group):
    """One path uses a number before its branch, and the other does not."""
    rose = False
    for p in group["params"]:
        rises = p.grad.sum() > 0
        if not rose:
            p.mul_(0.5)
        rose = bool(rises)
        if rose:
            p.neg_()


def weights_a_total_by_the_last_one(group):
    """Both paths to the total use a number before their branch, but not the same."""
    weight, terms = 1.0, []
    for p in group["params"]:
        term = p.square().sum() * weight
        weight = 1.0
        if p.grad.sum() > 0:
            weight = 3.0
        terms.append(term)
    group["total"] = torch.stack(terms).sum().item()


@pytest.mark.parametrize("step", [decays_unless_the_last_one_rose, weights_a_total_by_the_last_one])
def test_paths_that_differ_before_they_part_are_never_merged(step, monkeypatch):
    class Kind(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            step(self.param_groups[0])

    def merge(graph, structure, shape, paths, *options):
        merged.append({tuple(trace.scalars) for trace in paths})
        return merging.merge(graph, structure, shape, paths, *options)

    merged = []
    monkeypatch.setattr(assignments, "merge", merge)
    pair = twins(Kind, lambda: weights(shapes=[(3, 5)] * 4), record_in_full=True)
    for optimizer in pair:
        for p, sign in zip(params_of(optimizer), (1, -1, -1, 1)):
            p.grad = torch.full_like(p, sign)
        optimizer.step()
    assert_alike(everything(pair[1]), everything(pair[0]))
    # Neither step uses a number after its branch.
    assert merged and all(len(numbers) == 1 for numbers in merged)
