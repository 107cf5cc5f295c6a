import os
import sys

import pytest


def reset_accelerate():
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


@pytest.fixture(autouse=True)
def _fresh_frameworks():
    """accelerate and Lightning keep their settings in singletons and in the environment."""
    environment = dict(os.environ)
    reset_accelerate()
    yield
    os.environ.clear()
    os.environ.update(environment)
    reset_accelerate()
