"""Each back end on each device that it has here, behind one call."""

import os
from importlib.metadata import version
from importlib.util import find_spec
from typing import NamedTuple

import pytest
import torch
from packaging.version import Version

from truestep.engine import GENERATED, Engine, Job

FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


class Target(NamedTuple):
    backend: str
    device: str

    @property
    def generated(self):
        return self.backend in GENERATED

    def put(self, tensor):
        return tensor.to(self.device, copy=True)

    def run(self, *jobs, engine=None):
        """Run the jobs on this back end and no other. Returns what was run."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRUESTEP_BACKEND", self.backend)
            ready = (engine or Engine()).prepare(jobs, lambda tensor: "a tensor")
        assert {
            (o.backend, o.reason) for o in ready.outcomes()() if o.backend != self.backend
        } == set()
        ready.run()
        return ready

    def apply(self, program, columns, arguments=None, **options):
        """One job on copies of CPU tensors. Returns the columns after it, and its results."""
        there = {name: [self.put(t) for t in column] for name, column in columns.items()}
        ready = self.run(Job(program, there, arguments or {}, **options))
        after = {name: [t.cpu() for t in column] for name, column in there.items()}
        return after, ready.results(0).cpu() if program.results else None


TRITON = Target("triton", "cpu" if INTERPRETED else "cuda")

TARGETS = [Target("foreach", "cpu"), Target("loop", "cpu")]
if find_spec("llvmlite"):
    TARGETS.append(Target("cpu", "cpu"))
if find_spec("triton") and Version(version("triton")) >= Version("3.6"):
    TARGETS.append(TRITON)
if torch.cuda.is_available():
    TARGETS += [Target("foreach", "cuda"), Target("loop", "cuda")]


def slow_without_a_gpu(*values):
    """A test's case that `make gpu` runs. In the interpreter it is left to `make kernels`."""
    return pytest.param(*values, marks=[pytest.mark.slow] if INTERPRETED else [])


def draw(shape, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    shape = (shape,) if isinstance(shape, int) else shape
    return torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype)


def assert_same(found, expected, what=""):
    """Bit for bit, but any NaN is as good as another."""
    assert found.dtype == expected.dtype and found.shape == expected.shape, what
    found, expected = found.cpu(), expected.cpu()
    same = (found == expected) & (found.signbit() == expected.signbit())
    wrong = ~(same | (found.isnan() & expected.isnan()))
    assert not wrong.any(), (
        f"{what} at {wrong.nonzero()[:4].tolist()}: {found[wrong][:4]} != {expected[wrong][:4]}"
    )
