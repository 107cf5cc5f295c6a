"""`truestep bench` without an optimizer: some of truestep's steps, each against torch's."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.swa_utils import get_ema_multi_avg_fn

import truestep as ts
from truestep.cli import display
from truestep.cli.measure import interleave

Race = tuple[Optimizer, list[Callable[[], object]]]
"""Our optimizer, and torch's ways to do what its step does. The fastest of them counts."""


def _adamw(model: nn.Module) -> Race:
    theirs = torch.optim.AdamW(model.parameters(), fused=True)
    return ts.optim.AdamW(model.parameters()), [theirs.step]


def _adamw_in_8_bits(model: nn.Module) -> Race:
    return ts.optim.AdamW(model.parameters(), state_dtype="int8"), _adamw(model)[1]


def _prodigy(model: nn.Module) -> Race:
    return ts.optim.Prodigy(model.parameters()), _adamw(model)[1]


def _loop_and_foreach(cls: Any, model: nn.Module) -> list[Callable[[], object]]:
    return [cls(model.parameters(), foreach=foreach).step for foreach in (False, True)]


def _adafactor(model: nn.Module) -> Race:
    return ts.optim.Adafactor(model.parameters()), _loop_and_foreach(torch.optim.Adafactor, model)


def _muon(model: nn.Module) -> Race | None:
    """Matrix products take seconds on a CPU, so this takes only the last tenth of the matrices."""
    matrices = [param for param in model.parameters() if param.ndim == 2]
    if not (last := matrices[len(matrices) * 9 // 10 :]):
        return None
    return ts.optim.Muon(last), [torch.optim.Muon(last).step]


def _nadam(model: nn.Module) -> Race:
    return ts.optim.NAdam(model.parameters()), _loop_and_foreach(torch.optim.NAdam, model)


def _fused_rmsprop(model: nn.Module) -> Race:
    ours = ts.fuse(torch.optim.RMSprop(model.parameters()))
    return ours, _loop_and_foreach(torch.optim.RMSprop, model)


def _fused_adafactor(model: nn.Module) -> Race:
    ours = ts.fuse(torch.optim.Adafactor(model.parameters()))
    return ours, _loop_and_foreach(torch.optim.Adafactor, model)


def _whole_update(model: nn.Module) -> Race:
    params = list(model.parameters())
    ours = ts.optim.AdamW(params, clip_grad_norm=1.0)
    ts.EMA(model).attach(ours)
    theirs, averages = torch.optim.AdamW(params, fused=True), [p.detach().clone() for p in params]
    average = partial(get_ema_multi_avg_fn(), averages, params, None)
    clip = partial(nn.utils.clip_grad_norm_, params, 1.0, foreach=True)
    return ours, [lambda: (clip(), theirs.step(), average())]


_RACES: dict[str, tuple[str, Callable[[nn.Module], Race | None]]] = {
    "ts.optim.AdamW": ("fused AdamW", _adamw),
    "ts.optim.AdamW, 8-bit state": ("fused AdamW", _adamw_in_8_bits),
    "ts.optim.Adafactor": ("Adafactor, loop or foreach", _adafactor),
    "ts.optim.Prodigy": ("fused AdamW (it has no Prodigy)", _prodigy),
    "ts.optim.Muon, on a tenth of the matrices": ("Muon", _muon),
    "ts.optim.NAdam": ("NAdam, loop or foreach", _nadam),
    "ts.fuse(torch.optim.RMSprop)": ("RMSprop, loop or foreach", _fused_rmsprop),
    "ts.fuse(torch.optim.Adafactor)": ("Adafactor, loop or foreach", _fused_adafactor),
    "clipping, AdamW and EMA": ("its three calls", _whole_update),
}


def run(model: nn.Module, rounds: int) -> Iterator[dict[str, Any]]:
    return filter(None, (_race(label, model, rounds) for label in _RACES))


def _race(label: str, model: nn.Module, rounds: int) -> dict[str, Any] | None:
    peer, prepare = _RACES[label]
    if (race := prepare(model)) is None:
        return None
    ours, theirs = race
    steps = {"ours": ours.step} | {f"torch {index}": step for index, step in enumerate(theirs)}
    times = interleave(steps, rounds, warm_up=2, device=next(model.parameters()).device)
    report = ts.explain(ours)
    return {
        "step": label,
        "against": peer,
        "truestep_seconds": times.pop("ours"),
        "torch_seconds": min(times.values()),
        "backend": report.backend,
        "reasons": report.reasons,
    }


def print_results(results: list[dict[str, Any]]) -> None:
    header = ["step", "ms", "against torch's", "torch ms", "speed-up", "back end"]
    rows = [
        [
            r["step"],
            f"{r['truestep_seconds'] * 1000:.2f}",
            r["against"],
            f"{r['torch_seconds'] * 1000:.2f}",
            f"{r['torch_seconds'] / r['truestep_seconds']:.1f}x",
            r["backend"],
        ]
        for r in results
    ]
    display.print_table(header, rows, right=["ms", "torch ms", "speed-up"])
    for reason in dict.fromkeys(reason for r in results for reason in r["reasons"]):
        print(f"No kernel ran, because {display.text(reason)}")
