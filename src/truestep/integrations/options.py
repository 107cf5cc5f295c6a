"""The arguments of an EMA, held until the framework provides the model."""

from collections.abc import Sequence
from typing import Literal, TypedDict

import torch
from torch import nn

from truestep.average import EMA, Decay


class EMAKeywords(TypedDict, total=False):
    """The keywords of `ts.EMA`."""

    warmup: float
    start: int
    every: int
    trainable_only: bool
    buffers: Literal["copy", "average"]
    device: torch.device | str | int | None
    capturable: bool


class EMAOptions:
    def __init__(self, decay: Decay | Sequence[Decay], index: int, options: EMAKeywords) -> None:
        self._decay, self._options = decay, options
        self.index = index
        # A mistake is reported where the callback is written, and not once training has started.
        EMA(nn.LayerNorm(1, device="cpu"), decay, **options).state_dict(index)

    def build(self, model: nn.Module) -> EMA:
        """An adapter is averaged without its base model, which would double the memory."""
        has_adapter = any("peft_config" in vars(module) for module in model.modules())
        options: EMAKeywords = {"trainable_only": has_adapter, **self._options}
        return EMA(model, self._decay, **options)
