import torch

from tests.move.models import ready
from truestep.average.schedule import Clock, Schedule


def test_a_clock_on_a_device_takes_a_skip_flag_from_the_host():
    clock = Clock(Schedule.of(0.9, warmup=0, start=0, every=2))
    clock.keep_on(torch.device(ready("lazy")))
    for skipped in (False, True, False, False):
        clock.advance(torch.tensor(skipped))
    assert clock.read() == (3, 2)
