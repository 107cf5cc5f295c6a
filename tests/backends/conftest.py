import pytest

from tests.backends.targets import TARGETS


@pytest.fixture(params=TARGETS, ids=lambda target: f"{target.backend}-on-{target.device}")
def target(request):
    return request.param
