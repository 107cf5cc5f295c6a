import os
import sys

import pytest


@pytest.fixture(autouse=True)
def _fresh_frameworks():
    """accelerate and Lightning keep their settings in singletons and in the environment."""
    environment = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(environment)
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()
