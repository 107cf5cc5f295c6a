"""These tests run on a GPU where there is one. Elsewhere, all that can run do so in imitation."""

import pytest
import torch

from tests.backends.targets import TRITON


class Gpu:
    device = TRITON.device

    def warm_up(self, step):
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()
            step()
        torch.cuda.current_stream().wait_stream(stream)

    def capture(self, step):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        return graph


class Imitation(Gpu):
    def warm_up(self, step):
        step()
        step()

    def capture(self, step):
        from tests.gpu.simulation import Graph

        graph = Graph()
        with graph.capture():
            step()
        return graph


@pytest.fixture
def gpu(monkeypatch):
    pytest.importorskip("triton")
    if TRITON.device == "cuda":
        return Gpu()
    from tests.gpu.simulation import Capturing

    monkeypatch.setenv("TRUESTEP_BACKEND", "triton")
    monkeypatch.setattr("truestep.backends.triton.uploads.driver", Capturing)
    return Imitation()


@pytest.fixture
def hardware(gpu):
    if gpu.device != "cuda":
        pytest.skip("needs a GPU")
