"""These tests run on a GPU where there is one. Elsewhere, all that can run do so in imitation."""

import gc
from dataclasses import replace

import pytest
import torch

from tests.backends.targets import TRITON
from truestep.backends.foreach import launch
from truestep.engine import alike
from truestep.program import CELL

ELSEWHERE = torch.device("meta")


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
        gc.collect()  # An earlier test's graph must not be destroyed during this capture.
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
    pytest.importorskip("triton", "3.6")
    if TRITON.device == "cuda":
        return Gpu()
    from tests.gpu.simulation import Capturing

    monkeypatch.setenv("TRUESTEP_BACKEND", "triton")
    monkeypatch.setattr("truestep.backends.triton.uploads.driver", Capturing)
    known = launch.known_to_host  # Plain torch must not read the tensors that stand for a GPU's.
    monkeypatch.setattr(launch, "known_to_host", lambda b: known(replace(b, device=ELSEWHERE)))
    return Imitation()


@pytest.fixture
def host_counters(gpu, monkeypatch):
    """Beside a GPU's tensors, counters are on another device unless the step is capturable."""
    fit_to = alike.fit_to

    def apart(*arguments):
        fit = fit_to(*arguments)
        cells = (slot.name for slot in fit.program.slots if slot.axes is CELL)
        return fit._replace(host_slots=frozenset(cells))

    if gpu.device != "cuda":
        monkeypatch.setattr(alike, "fit_to", apart)


@pytest.fixture
def hardware(gpu):
    if gpu.device != "cuda":
        pytest.skip("needs a GPU")
