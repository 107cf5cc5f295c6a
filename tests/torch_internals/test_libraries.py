import os
import sys

import pytest

from truestep.torch_internals import libraries

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other builds link other libraries")


def test_torchs_openmp_is_found():
    assert libraries.openmp_parallel() is not None


def test_a_missing_function_is_none():
    assert libraries.native_function("no_such_function") is None


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_is_noticed():
    assert not libraries.was_forked()
    if (child := os.fork()) == 0:
        os._exit(libraries.was_forked())
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
