"""Steps on a GPU, beside torch's, against the targets of docs/gpu.md."""

from collections.abc import Callable, Iterable
from importlib import import_module
from importlib.util import find_spec

import torch

import truestep as ts
from truestep.cli.measure import interleave, workload
from truestep.engine.survey import native_checks

# Steps between two waits for the device: in training too, the host prepares one while another runs.
BURST = 10
ROUNDS = 7
ADAMW_BYTES = 28


class PlainLamb(torch.optim.Optimizer):
    """LAMB as a user would write it."""

    def __init__(self, params: Iterable[torch.Tensor], lr: float = 1e-3) -> None:
        super().__init__(params, {"lr": lr, "betas": (0.9, 0.999), "eps": 1e-6, "decay": 0.01})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for param in group["params"]:
                if param.grad is None:
                    continue
                state = self.state[param]
                if not state:
                    state.update(mean=torch.zeros_like(param), square=torch.zeros_like(param))
                state["mean"].lerp_(param.grad, 1 - beta1)
                state["square"].mul_(beta2).addcmul_(param.grad, param.grad, value=1 - beta2)
                update = state["mean"] / (state["square"].sqrt() + group["eps"])
                update.add_(param, alpha=group["decay"])
                weight_norm, update_norm = param.norm(), update.norm()
                ratio = 1.0 if weight_norm == 0 or update_norm == 0 else weight_norm / update_norm
                param.sub_(update * ratio, alpha=group["lr"])


def replayed(optimizer: torch.optim.Optimizer) -> Callable[[], object]:
    optimizer.step()
    optimizer.step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        optimizer.step()
    return graph.replay


def measure(name: str, device: str) -> dict[str, float]:
    """Seconds a step. The copy moves as many bytes as AdamW does."""
    params = list(workload(name, device=device))
    matrices = [param for param in params if param.ndim == 2]
    narrow = list(workload(name, torch.bfloat16, device))
    ours = {
        "split masters": ts.optim.AdamW(narrow, master_weights="split", state_dtype="int8"),
        "AdamW": ts.optim.AdamW(params),
        "NAdam": ts.optim.NAdam(params),
        "Lamb": ts.optim.Lamb(params),
        "Adafactor": ts.optim.Adafactor(params),
        "Prodigy": ts.optim.Prodigy(params),
        "8-bit AdamW": ts.optim.AdamW(params, state_dtype="int8"),
        "AdamW, foreach": ts.optim.AdamW(params, foreach=True),
        "Muon": ts.optim.Muon(matrices),
        "torch AdamW under ts.fuse": ts.fuse(torch.optim.AdamW(params), strict=True),
        "torch Adafactor under ts.fuse": ts.fuse(torch.optim.Adafactor(params), strict=True),
        "torch AdamW, fused, under ts.fuse": ts.fuse(torch.optim.AdamW(params, fused=True), True),
        "plain LAMB, fused": ts.fuse(PlainLamb(params), strict=True),
    }
    theirs = {
        "torch AdamW, fused": torch.optim.AdamW(params, fused=True),
        "torch NAdam, foreach": torch.optim.NAdam(params, foreach=True),
        "torch AdamW, foreach": torch.optim.AdamW(params, foreach=True),
        "torch Adafactor, foreach": torch.optim.Adafactor(params, foreach=True),
        "torch Muon": torch.optim.Muon(matrices),
        "plain LAMB": PlainLamb(params),
    }
    if device == "cuda" and find_spec("bitsandbytes"):
        theirs["bitsandbytes"] = import_module("bitsandbytes").optim.AdamW8bit(params)
    steps: dict[str, Callable[[], object]] = {k: each.step for k, each in (ours | theirs).items()}
    if device == "cuda":
        ours["AdamW, replayed"] = ts.optim.AdamW(params, capturable=True)
        steps["AdamW, replayed"] = replayed(ours["AdamW, replayed"])
        steps["torch AdamW, compiled"] = torch.compile(torch.optim.AdamW(params).step)
    elements = sum(param.numel() for param in params)
    source, target = torch.zeros(2, elements * ADAMW_BYTES // 8, device=device)
    steps["copy"] = lambda: target.copy_(source)

    def burst(step: Callable[[], object]) -> Callable[[], object]:
        return lambda: [step() for _ in range(BURST)]

    bursts = {label: burst(step) for label, step in steps.items()}
    times = interleave(bursts, ROUNDS, warm_up=1, device=device)
    for label, optimizer in ours.items():
        report = ts.explain(optimizer)
        on_kernels = report.fused_fraction == 1 or "foreach" in label
        assert on_kernels, f"{label} did not run on kernels:\n{report}"
    return {label: seconds / BURST for label, seconds in times.items()}


COMPARISONS = [
    ("AdamW", "torch AdamW, fused", 1.0),
    ("AdamW", "copy", 0.8),
    ("AdamW, replayed", "copy", None),
    ("NAdam", "torch NAdam, foreach", 2.5),
    ("plain LAMB, fused", "plain LAMB", 5.0),
    ("Lamb", "plain LAMB", None),
    ("AdamW", "torch AdamW, compiled", None),
    ("torch AdamW under ts.fuse", "torch AdamW, fused", None),
    ("torch AdamW, fused, under ts.fuse", "torch AdamW, fused", None),
    ("torch Adafactor under ts.fuse", "torch Adafactor, foreach", None),
    ("AdamW, foreach", "torch AdamW, foreach", 0.9),
    ("Adafactor", "torch Adafactor, foreach", None),
    ("Prodigy", "torch AdamW, fused", None),
    ("Muon", "torch Muon", None),
    ("8-bit AdamW", "torch AdamW, fused", None),
    ("8-bit AdamW", "bitsandbytes", None),
    ("split masters", "torch AdamW, fused", None),
]


def print_rows(name: str, times: dict[str, float]) -> None:
    for ours, peer, target in COMPARISONS:
        if ours in times and peer in times:
            speed = times[peer] / times[ours]
            verdict = ""
            if target and name == "large":
                verdict = f"{target}: {'met' if speed >= target else 'missed'}"
            figures = f"{times[ours] * 1e3:.3f} | {peer} | {times[peer] * 1e3:.3f} | {speed:.2f}"
            print(f"| {name} | {ours} | {figures} | {verdict} |", flush=True)


def main() -> None:
    if not torch.cuda.is_available():
        print("There is no GPU here, so nothing was measured.")
        return
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    if native_checks() is None:
        print("The checks of each step run in Python here; with llvmlite they take far less.\n")
    print("| Workload | Ours | ms | Peer | ms | Times as fast | Target |")
    print("|---|---|---|---|---|---|---|")
    for name in ("large", "many"):
        print_rows(name, measure(name, "cuda"))


if __name__ == "__main__":
    main()
