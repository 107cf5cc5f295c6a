"""Muon beside torch's, and on two ranks beside its own unsharded step."""

import os
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import truestep as ts
from benchmarks import ms, table
from truestep.cli.measure import WORKLOADS, interleave
from truestep.torch_internals.libraries import cpu_multiplies_bfloat16

RANKS = 2
# GPT-2's twelve blocks have the same four matrices.
BLOCK = [shape for shape in WORKLOADS["large"][2:14] if len(shape) == 2]


def matrices(shapes: list[tuple[int, ...]], mesh: object = None) -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(0)

    def draw(shape: tuple[int, ...]) -> torch.Tensor:
        values = torch.empty(shape).uniform_(-0.05, 0.05, generator=generator)
        return distribute_tensor(values, mesh, [Shard(0)], src_data_rank=None) if mesh else values

    params = [torch.nn.Parameter(draw(shape)) for shape in shapes]
    for param in params:
        param.grad = draw(param.shape)
    return params


def beside_torch(
    title: str, shapes: list[tuple[int, ...]], rounds: int, steps: int = 5
) -> list[str]:
    ours = ts.optim.Muon(matrices(shapes), ns_steps=steps)
    theirs = torch.optim.Muon(matrices(shapes), ns_steps=steps)
    ours.step()
    times = interleave({"ours": ours.step, "torch": theirs.step}, rounds, warm_up=int(rounds > 1))
    assert ts.explain(ours).fused_fraction == 1
    return [title, ms(times["ours"]), ms(times["torch"]), f"{times['ours'] / times['torch']:.3f}"]


def on_ranks(title: str, shapes: list[tuple[int, ...]], rounds: int) -> list[str]:
    """Both ranks take the unsharded step at once, as they would under DDP."""
    steps = {
        "whole": ts.optim.Muon(matrices(shapes)).step,
        "shard": ts.shard(ts.optim.Muon(matrices(shapes))).step,
        "fsdp": ts.optim.Muon(matrices(shapes, init_device_mesh("cpu", (RANKS,)))).step,
    }
    times = interleave(steps, rounds, warm_up=1, before=lambda _: dist.barrier())
    ratios = [f"{times[kind] / times['whole']:.2f}" for kind in ("shard", "fsdp")]
    return [title, ms(times["whole"]), *ratios]


def on_each_rank(rank: int, folder: str) -> None:
    torch.set_num_threads(max(1, torch.get_num_threads() // RANKS))
    store = dist.FileStore(f"{folder}/store", RANKS)
    timeout = timedelta(minutes=5)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=timeout)
    rows = [on_ranks("lora", WORKLOADS["lora"], 21), on_ranks("Two blocks of GPT-2", BLOCK * 2, 3)]
    dist.destroy_process_group()
    if rank == 0:
        header = ["", "unsharded, ms", "`ts.shard` over that", "FSDP2's DTensors over that"]
        table(f"Muon on {RANKS} ranks.", header, rows)


def main() -> None:
    is_native = cpu_multiplies_bfloat16()
    rows = [beside_torch("lora", WORKLOADS["lora"], 7)]
    if is_native:
        rows.append(beside_torch("A block of GPT-2", BLOCK, 7))
    else:  # Here torch's bfloat16 products can take minutes for a block.
        rows.append(beside_torch("GPT-2's square matrix", [(768, 768)], 1))
    title = f"Muon, on a CPU {'with' if is_native else 'without'} bfloat16 instructions."
    table(title, ["", "ms", "torch's, ms", "over torch's"], rows)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if Path("/proc").exists() else "lo0")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(on_each_rank, (folder,), nprocs=RANKS)


if __name__ == "__main__":
    main()
