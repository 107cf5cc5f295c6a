import pytest
import torch

import truestep as ts
from tests.integrations.accelerate_runs import Run, train_stop_and_resume
from tests.integrations.contracts import loss_of
from tests.integrations.kinds import KINDS, kinds


@kinds("built-in", "fused-third-party")
@pytest.mark.parametrize("precision", ["no", "bf16", "fp16"])
def test_train_stop_and_resume(tmp_path, name, precision):
    train_stop_and_resume(tmp_path, KINDS[name], precision)


def test_a_prepared_optimizer_is_measured_but_not_fused():
    run = Run(torch.optim.NAdam)
    with pytest.raises(ts.TruestepError, match="before you hand it over"):
        ts.fuse(run.optimizer)
    loss_of(run.model, 0).backward()
    assert ts.grad_norm(run.optimizer) == ts.grad_norm(run.inner) > 0
