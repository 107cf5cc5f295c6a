"""A sharded AdamW step on two ranks, beside torch's ZeroRedundancyOptimizer."""

import os
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer

import truestep as ts
from truestep.cli.measure import interleave, workload

RANKS = 2
ROUNDS = {"large": 11, "many": 21}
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
            print(f"| {' | '.join(header)} |", "|---" * len(header) + "|", *rows, "", sep="\n")


def main() -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if Path("/proc").exists() else "lo0")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(on_each_rank, (folder,), nprocs=RANKS)


if __name__ == "__main__":
    main()
