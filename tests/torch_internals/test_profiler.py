import torch

from truestep.torch_internals.profiler import named_range


def test_a_range_exists_only_while_the_profiler_records():
    idle = named_range("before")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        with named_range("during"):
            pass
        assert named_range("during") is not idle
    assert "during" in [event.name for event in profile.events()]
    assert named_range("after") is idle
