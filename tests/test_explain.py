import pytest
import torch

import truestep as ts
from tests.sameness import parameters, train


def test_the_report_names_each_tensor_its_back_end_and_the_reason():
    model = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Linear(5, 10, bias=False))
    groups = [{"params": model[0].parameters(), "foreach": True}, {"params": model[1].parameters()}]
    optimizer = train(ts.optim.Lamb(groups), 1, idle=False)
    report = ts.explain(optimizer, model)
    assert (report.backend, report.fused_fraction) == ("cpu", 50 / 70)
    assert [line.split() for line in str(report).splitlines()[1:4]] == [
        ["0.weight", "(5,", "3)", "15", "foreach", "2", "foreach=True"],
        ["0.bias", "(5,)", "5", "foreach", "2", "foreach=True"],
        ["1.weight", "(10,", "5)", "50", "cpu", "2"],
    ]
    assert ts.explain(optimizer).tensors[2].name == "param_groups[1]['params'][0]"
    assert "sum_squares" in report.program and "define void @pass1" in report.code


def test_alike_tensors_of_a_large_model_share_a_line():
    optimizer = train(ts.optim.SGD(parameters(shapes=[(2,), (3,)] * 50)), 1, idle=False)
    assert str(ts.explain(optimizer)).count("and 49 more") == 2


def test_before_the_first_step_nothing_has_run():
    report = ts.explain(ts.optim.SGD(parameters()))
    assert (report.backend, report.fused_fraction, report.tensors) == (None, 0, ())


def test_a_foreign_optimizer_is_refused_with_advice():
    with pytest.raises(ts.TruestepError, match=r"pass it to ts\.fuse"):
        ts.explain(torch.optim.SGD(parameters()))
