import copy
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.distributed.algorithms import Join, JoinHook

from truestep.torch_internals.join import around_joins, following_rounds, group_of, joinables_of


def test_the_blocks_and_rounds_of_a_join_are_announced(monkeypatch):
    events = []

    class Hook(JoinHook):
        def post_hook(self, is_last_joiner):
            events.append("hook")

    @contextmanager
    def context(join):
        assert joinables_of(join) == [model] and group_of(join) is dist.group.WORLD
        with following_rounds(join, Hook(), events.append) as goes_on:
            events.append("goes on" if goes_on else "stops")
            yield

    for name in ("__enter__", "__exit__"):  # so that they are put back
        monkeypatch.setattr(Join, name, getattr(Join, name))
    around_joins(context)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        for options in ({}, {"enable": False}, {"throw_on_early_termination": True}):
            with model.join(**options):
                for _ in range(2):
                    model(torch.ones(2)).sum().backward()
                copy.deepcopy(model)
            model(torch.ones(2)).sum().backward()
    finally:
        dist.destroy_process_group()
    assert events == ["goes on", True, True, False, "hook", "stops"]
