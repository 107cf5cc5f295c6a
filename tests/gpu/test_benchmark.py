import pytest

from benchmarks import gpu
from truestep.cli.measure import WORKLOADS


def test_the_benchmark_compares_each_pair_and_judges_the_targets(monkeypatch, capsys):
    pytest.importorskip("llvmlite")
    monkeypatch.setattr(gpu, "BURST", 1)
    monkeypatch.setattr(gpu, "ROUNDS", 1)
    monkeypatch.setitem(WORKLOADS, "tiny", [(64, 70), (5,)])
    times = gpu.measure("tiny", "cpu")
    times |= {"NAdam": 1.0, "torch NAdam, foreach": 2.4, "AdamW": 1.0, "copy": 0.9}
    gpu.print_rows("large", times)
    rows = capsys.readouterr().out.splitlines()
    assert len(rows) == 14
    assert rows[1].endswith("| 0.90 | 0.8: met |") and rows[2].endswith("| 2.40 | 2.5: missed |")
