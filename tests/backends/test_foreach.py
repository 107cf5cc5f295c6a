import pytest
import torch

import truestep as ts
from tests.backends.targets import draw
from truestep.backends.foreach import slices

# Out of order, with equal sizes apart, an empty tensor, and two that are larger than a slice.
SHAPES = [(3, 4), (150,), (), (12,), (0,), (5,), (2, 6), (70,), (5,), (30,), (31,)]


def trained(kind, device, dtype, **options):
    params = [draw(shape, dtype, seed).to(device) for seed, shape in enumerate(SHAPES)]
    optimizer = kind(params, lr=0.1, clip_grad_norm=1.0, **options)
    for step in range(3):
        for row, param in enumerate(params):
            param.grad = draw(param.shape, dtype, 100 * step + row + 50).to(device)
        params[step].grad = None  # So that the counters differ within a slice.
        optimizer.step()
    return [param.cpu() for param in params], ts.explain(optimizer).backend


@pytest.mark.parametrize("kind", [ts.optim.Lamb, ts.optim.Lars])
@pytest.mark.parametrize(("device", "dtype"), [("cpu", torch.float64), ("lazy", torch.float32)])
def test_each_tensor_keeps_its_own_norms_and_counter(kind, device, dtype, monkeypatch):
    if device == "lazy":  # That module needs transformers, which `make gpu` does not.
        pytest.importorskip("tests.move.models").ready(device)
    monkeypatch.setattr(slices, "CPU_SLICE", 64)
    found, backend = trained(kind, device, dtype, foreach=True)
    expected, _ = trained(kind, "cpu", dtype, foreach=False, fused=False)
    assert backend == "foreach"
    tolerance = 1e-12 if dtype == torch.float64 else 1e-5
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
