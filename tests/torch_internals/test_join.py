import copy

import torch
import torch.distributed as dist
from torch.distributed.algorithms import Join, JoinHook

from truestep.torch_internals.join import follow_rounds, join_being_made, joinables_of


def test_the_rounds_of_a_join_are_announced(monkeypatch):
    events = []

    class Follower:
        join_device, join_process_group = torch.device("cpu"), None

        def join_hook(self):
            join = join_being_made()
            assert joinables_of(join) == [model, self]
            follow_rounds(join, lambda: events.append("start"), events.append)
            return JoinHook()

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model, follower = (
            torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2)),
            Follower(),
        )
        follower.join_process_group = dist.group.WORLD
        for options in ({}, {"enable": False}, {"throw_on_early_termination": True}):
            with Join([model, follower], **options):
                for _ in range(2):
                    model(torch.ones(2)).sum().backward()
                copy.deepcopy(model)
    finally:
        dist.destroy_process_group()
    assert events == ["start", True, True, False] and join_being_made() is None
