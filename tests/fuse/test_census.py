"""A part of the census: a class for each thing that steps are known to do."""

import pytest

import truestep as ts
from benchmarks import census

FUSED = {
    "pytorch_optimizer.AdaBelief": "counts in its group, and works on lists",
    "pytorch_optimizer.AdaNorm": "joins a number from each parameter",
    "pytorch_optimizer.Amos": "lets the shape decide",
    "pytorch_optimizer.Lamb": "stacks its norms",
    "pytorch_optimizer.MADGRAD": "keeps state outside of state[p]",
    "pytorch_optimizer.PNM": "swaps the roles of two buffers",
    "pytorch_optimizer.Prodigy": "adds to totals, and branches on them",
    "pytorch_optimizer.SM3": "keeps a maximum along each dimension",
    "pytorch_optimizer.ScheduleFreeAdamW": "writes the gradient, and has train()",
    "torch_optimizer.A2GradUni": "keeps a float from the data, and takes its root",
    "torch_optimizer.AggMo": "keeps tensors in a container",
    "torch_optimizer.DiffGrad": "rebinds a tensor of its state",
    "torch_optimizer.Lookahead": "wraps an optimizer",
    "torch_optimizer.RAdam": "keeps a cache in its group",
    "torch_optimizer.SWATS": "may change its group on a branch",
}
UNFUSED = ["pytorch_optimizer.SAM"]


@pytest.mark.parametrize("name", [*FUSED, *UNFUSED])
def test_it_is_the_same_as_unfused(name):
    report = ts.verify(census.factory(census.classes()[name]), steps=6)
    assert report.ok, report
    assert report.fused_steps == (6 if name in FUSED else 0), report


def test_the_command_prints_a_table(capsys, monkeypatch):
    monkeypatch.setattr(census.torch, "set_num_threads", lambda count: None)
    assert census.main(["torch.optim.SGD", "--steps", "3"]) == 0
    assert "| `torch.optim.SGD` | fused | fused | fused | elementwise |" in capsys.readouterr().out


def test_a_new_row_replaces_the_old_one_and_is_counted(tmp_path):
    rows = ["| `a.A` | original | why |", "| `a.AB` | fused in 2 steps | why |"]
    (page := tmp_path / "census.md").write_text("\n".join(["0 are fused in all", *rows]))
    census.rewrite(page, [new := "| `a.A` | fused | elementwise |"])
    assert page.read_text().splitlines() == ["1 are fused in all", new, rows[1]]
