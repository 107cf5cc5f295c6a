"""How far AdamW with narrow state strays from float32's, on the same gradients.

The real gradients are those of distilgpt2 on Python's reference manual, so the model is downloaded.
bitsandbytes and torchao are measured where they are installed, as by `make bench-8-bit`.
"""

from collections.abc import Iterator
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import truestep as ts
from benchmarks import table
from benchmarks.narrow import peers
from truestep.precision import decode

MODEL, STEPS, LENGTH = "distilbert/distilgpt2", 50, 64
EMBEDDING, EMBEDDED = "transformer.wte.weight", 1024  # only that many tokens' rows are stepped
MATRICES = ["transformer.h.1.attn.c_proj.weight", "transformer.h.4.mlp.c_fc.weight"]


def recorded() -> dict[str, list[Tensor]]:
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    text = " ".join(" ".join(topics.values()).split())
    tokens = AutoTokenizer.from_pretrained(MODEL)(
        text, verbose=False, return_tensors="pt"
    ).input_ids
    wanted = [model.get_parameter(name) for name in (EMBEDDING, *MATRICES)]
    found: dict[str, list[Tensor]] = {"distilgpt2's matrices": [], "distilgpt2's embedding": []}
    for step in range(STEPS):
        batch = tokens[:, step * 1000 :][:, :LENGTH]
        embedding, *matrices = torch.autograd.grad(model(batch, labels=batch).loss, wanted)
        found["distilgpt2's matrices"].append(torch.cat([m[:128].flatten() for m in matrices]))
        found["distilgpt2's embedding"].append(embedding[:EMBEDDED].clone())
    return found


def rows(width: int, steps: int, shrinks_at: int | None = None) -> Iterator[Tensor]:
    """Noise in 256 rows, whose scales are drawn from four decades."""
    generator = torch.Generator().manual_seed(0)
    scales = 10 ** (-4 * torch.rand(256, 1, generator=generator))
    for step in range(steps):
        scales = scales / 100 if step == shrinks_at else scales
        yield torch.randn(256, width, generator=generator) * scales


def second_moment(state: dict[str, Any]) -> Tensor:
    if "exp_avg_sq_codes_v1" in state:
        return decode(state["exp_avg_sq_codes_v1"], state["exp_avg_sq_scales_v1"])
    if "state2" in state:  # bitsandbytes
        values = state["qmap2"][state["state2"].long()].view(-1, 256) * state["absmax2"][:, None]
        return values.view(state["state2"].shape)
    moment: Tensor = state["exp_avg_sq"]
    return moment.dequantize() if type(moment) is not Tensor else moment.float()


def follow(make: Any, gradients: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """The weights' movement, the longest update of an element, and the last second moment."""
    param = torch.nn.Parameter(torch.zeros_like(gradients[0]))
    optimizer, longest = make([param], lr=1e-3, weight_decay=0.0), torch.zeros(())
    for param.grad in gradients:
        before = param.detach().clone()
        optimizer.step()
        longest = longest.maximum((param.detach() - before).abs().max())
    return param.detach(), longest, second_moment(optimizer.state[param])


@torch.compiler.set_stance("force_eager")
def compare(gradients: list[Tensor], contenders: dict[str, Any]) -> list[str]:
    exact, longest, moment = follow(torch.optim.AdamW, gradients)
    cells = []
    for make in contenders.values():
        found, own_longest, own_moment = follow(make, gradients)
        error = (own_moment / moment - 1)[moment > 0].square().mean().sqrt()
        cells.append(
            f"{(found - exact).norm() / exact.norm():.1%}, {own_longest / longest:.1f}, {error:.0%}"
        )
    return cells


def main() -> None:
    contenders = {d: partial(ts.optim.AdamW, state_dtype=d) for d in ("int8", "bfloat16")} | peers()
    cases = recorded() | {
        "Rows of 1,001": list(rows(1001, STEPS)),
        "Rows of 97": list(rows(97, STEPS)),
        "Rows of 97, 300 steps": list(rows(97, 300)),
        "Rows of 97, 1,000 steps, a hundredth after 100": list(rows(97, 1000, 100)),
    }
    table(
        "The movement's error, the longest update over float32's, and the second moment's error.",
        ["gradients", *contenders],
        ([label, *compare(gradients, contenders)] for label, gradients in cases.items()),
    )


if __name__ == "__main__":
    main()
