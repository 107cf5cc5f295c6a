"""One rank of a DeepSpeed run, which saves a checkpoint for each of `CONFIGS`.

Usage: python zero_run.py FOLDER RANK SIZE
"""

import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

CONFIGS = {
    "no ZeRO": {},
    "stage 1": {"zero_optimization": {"stage": 1}},
    "round robin": {"zero_optimization": {"stage": 2, "round_robin_gradients": True}},
    "aligned": {"zero_optimization": {"stage": 2, "parameter_alignment": True}},
    "elastic": {"zero_optimization": {"stage": 2, "elastic_checkpoint": True}},
    "bfloat16": {"zero_optimization": {"stage": 2}, "bf16": {"enabled": True}},
    "stage 3": {"zero_optimization": {"stage": 3}},
}


def build(seed, dtype=torch.float32):
    """It has a tie, a frozen layer, equal shapes, and a group that is too small for all ranks."""
    torch.manual_seed(seed)
    layers = [nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 13)]
    model = nn.Sequential(nn.Embedding(13, 5), *layers, nn.PReLU()).to(dtype)
    model[5].weight = model[0].weight
    model[3].requires_grad_(False)
    *most, last = (p for p in model.parameters() if p.requires_grad)
    groups = [{"params": most}, {"params": [last], "weight_decay": 0.0}]
    return {"model": model, "optimizer": torch.optim.AdamW(groups, lr=0.02)}


def loss_of(model, step):
    tokens = torch.randint(13, (8,), generator=torch.Generator().manual_seed(step))
    return nn.functional.cross_entropy(model(tokens).float(), tokens.roll(1))


def main(folder, rank, size):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", DS_ACCELERATOR="cpu", MASTER_ADDR="127.0.0.1")
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_SIZE=size)
    store = dist.FileStore(f"{folder}/store", int(size))
    dist.init_process_group(
        "gloo", store=store, rank=int(rank), world_size=int(size), timeout=timedelta(seconds=120)
    )
    import deepspeed
    import deepspeed.comm.torch
    from deepspeed.utils import safe_get_full_fp32_param

    deepspeed.comm.torch.build_shm_op = lambda: None  # gloo will do, and needs no compiler.
    for name, config in CONFIGS.items():
        run = build(0)
        config = config | {"train_micro_batch_size_per_gpu": 8, "gradient_clipping": 0.0}
        engine, *_ = deepspeed.initialize(**run, config=config)
        for step in range(3):
            engine.backward(loss_of(engine, step))
            engine.step()
        engine.save_checkpoint(f"{folder}/{name}", client_state={"epoch": 4})
        if name == "bfloat16":  # What DeepSpeed itself makes of its ranks' slices.
            expected = {
                own: safe_get_full_fp32_param(p)
                for own, p in run["model"].named_parameters()
                if p.requires_grad
            }
            torch.save(expected, f"{folder}/expected {rank}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
