"""A sharded AdamW step: on two ranks beside ZeroRedundancyOptimizer, and on many imitated ones."""

import os
import tempfile
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.testing._internal.distributed.fake_pg import FakeStore

import truestep as ts
from truestep.backends.cpu import threads
from truestep.cli.measure import WORKLOADS, interleave, workload
from truestep.ranks import gathering

RANKS = 2
ROUNDS = {"large": 11, "many": 101}
IMITATED = (8, 64, 1024)
HOST = ["Ranks", "Host's time a step, ms", "All-gathers", "Copies", "Buffer, MB"]
SPEED = [f"AdamW step on {RANKS} ranks", "`ts.shard`, ms", "ZeroRedundancyOptimizer, ms"]
SPEED += ["With `parameters_as_bucket_view`, ms", "Ratio", "Ratio to the bucket form"]
SIZE = ["Bytes of the busiest rank", "Held, formula", "Held, measured"]
SIZE += ["ZeroRedundancyOptimizer holds", "Sent a step, formula", "Sent, measured"]


def state_bytes(optimizer: torch.optim.Optimizer) -> int:
    return sum(t.untyped_storage().nbytes() for s in optimizer.state.values() for t in s.values())


def bytes_written() -> int | None:
    """By this process so far, sockets included, as the kernel counts them."""
    path = Path("/proc/self/io")
    return int(path.read_text().split()[3]) if path.exists() else None


def largest(number: int) -> int:
    value = torch.tensor(number)
    dist.all_reduce(value, dist.ReduceOp.MAX)
    return int(value)


def measure(name: str) -> tuple[str, str]:
    # The bucket form moves its parameters into one buffer, so it gets a model of its own.
    model, bucketed = workload(name), workload(name)
    options = {"optimizer_class": torch.optim.AdamW, "fused": True}
    ours = ts.shard(ts.optim.AdamW(model.parameters()))
    plain = ZeroRedundancyOptimizer(model.parameters(), **options)
    bucket = ZeroRedundancyOptimizer(
        bucketed.parameters(), parameters_as_bucket_view=True, **options
    )
    contenders = {"ours": ours.step, "plain": plain.step, "bucket": bucket.step}
    times = interleave(contenders, ROUNDS[name], warm_up=2)
    assert ts.explain(ours).fused_fraction == 1
    milliseconds = " | ".join(f"{seconds * 1e3:.1f}" for seconds in times.values())
    ratios = " | ".join(f"{times['ours'] / times[peer]:.2f}" for peer in ("plain", "bucket"))

    before = bytes_written()
    ours.step()
    after = bytes_written()
    sent = "" if before is None or after is None else f"{largest(after - before):,}"
    weights, tensors = sum(p.nbytes for p in model), len(model)
    held = f"{2 * weights // RANKS + 4 * tensors:,} | {largest(state_bytes(ours)):,}"
    theirs = f"{largest(state_bytes(plain.optim)):,}"
    return (
        f"| {name} | {milliseconds} | {ratios} |",
        f"| {name} | {held} | {theirs} | {weights * (RANKS - 1) // RANKS:,} | {sent} |",
    )


def on_each_rank(rank: int, folder: str) -> None:
    torch.set_num_threads(max(1, torch.get_num_threads() // RANKS))
    store = dist.FileStore(f"{folder}/store", RANKS)
    timeout = timedelta(minutes=5)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=timeout)
    speeds, sizes = zip(*map(measure, ROUNDS))
    dist.destroy_process_group()
    if rank == 0:
        for header, rows in [(SPEED, speeds), (SIZE, sizes)]:
            show(header, rows)


def show(header: list[str], rows: list[str]) -> None:
    print(f"| {' | '.join(header)} |", "|---" * len(header) + "|", *rows, "", sep="\n")


def host_time(ranks: int) -> str:
    """One of many ranks of torch's fake process group, without the work that a device would do.

    The kernel and the all-gathers do nothing, and each copy moves one element.
    """
    params = [torch.empty(shape) for shape in WORKLOADS["large"]]
    for p in params:
        p.grad = torch.empty_like(p)
    numbers = list(torch.zeros(2000).split(1))
    copy_all, copies, gathers = gathering.copy_all, [], []

    def copy_numbers(targets: list[torch.Tensor], _: object) -> None:
        copies.append(len(targets))
        copy_all(numbers[: len(targets)], numbers[-len(targets) :])

    def step() -> None:
        copies.clear()
        gathers.clear()
        optimizer.step()

    dist.init_process_group("fake", store=FakeStore(), rank=ranks // 2, world_size=ranks)
    with (
        mock.patch.object(threads, "run", lambda *_: None),
        mock.patch.object(gathering, "copy_all", copy_numbers),
        mock.patch.object(gathering, "all_gather", lambda table, *_: gathers.append(table.nbytes)),
    ):
        optimizer = ts.shard(ts.optim.AdamW(params))
        seconds = interleave({"step": step}, 101)["step"]
    dist.destroy_process_group()
    counts = f"{len(gathers)} | {sum(copies)} | {max(gathers) / 1e6:.0f}"
    return f"| {ranks:,} | {seconds * 1e3:.2f} | {counts} |"


def main() -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if Path("/proc").exists() else "lo0")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(on_each_rank, (folder,), nprocs=RANKS)
    show(HOST, list(map(host_time, IMITATED)))


if __name__ == "__main__":
    main()
