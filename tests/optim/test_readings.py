"""A group's hyperparameters are not read anew at every step, yet every edit takes effect."""

import math

import pytest
import torch

import truestep as ts
from tests.sameness import assert_same, contents, parameters, set_gradients


def test_every_edit_of_a_group_takes_effect():
    edits = [
        lambda group: group.update(lr=0.05),
        lambda group: group.update(weight_decay=0.5),
        lambda group: group.update(weight_decay=0.25, eps=0.125),
        lambda group: group.update(lr=0.0),
        lambda group: group.update(lr=1),
        lambda group: group.update(maximize=True, note="kept"),
        lambda group: group.update(betas=[0.5, 0.75]),
        lambda group: group["betas"].reverse(),
    ]
    runs = [kind(parameters(torch.float64)) for kind in (ts.optim.Adam, torch.optim.Adam)]
    for number, edit in enumerate([len, *edits]):
        for optimizer in runs:
            edit(optimizer.param_groups[0])
            set_gradients(optimizer.param_groups[0]["params"], number)
            optimizer.step()
        assert_same(*map(contents, runs))


@pytest.mark.parametrize("value", [-1.0, math.nan])
def test_a_bad_number_is_refused_at_every_step(value):
    optimizer = ts.optim.Adam(params := parameters(torch.float64))
    set_gradients(params, 0)
    optimizer.step()
    optimizer.param_groups[0]["eps"] = value
    for _ in range(2):
        with pytest.raises(ValueError, match="Invalid epsilon"):
            optimizer.step()
